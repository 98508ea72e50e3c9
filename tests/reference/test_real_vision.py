"""Tiny multimodal models against llama.cpp, and SmolVLM against transformers. Run with -s to print measurements."""

import ctypes
import itertools
import os

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from support import tiny_vision
from support.comparisons import compute_mean_kl
from support.vision_runner import VisionRunner, compute_relative_error

import ropewalk

pytestmark = pytest.mark.reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run_llama_cpp(path, mmproj, text, images):
    """Return the embeddings of `images` and the last logits of `text`, which has <__media__> for each image."""
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    reference_model = llama_cpp.Llama(str(path), n_ctx=1024, verbose=False)
    context_params = mtmd.mtmd_context_params_default()
    context_params.use_gpu = context_params.warmup = False
    mtmd_context = mtmd.mtmd_init_from_file(os.fsencode(mmproj), reference_model.model, context_params)
    chunks = mtmd.mtmd_input_chunks_init()
    assert mtmd_context, f"llama.cpp cannot load {mmproj}"
    pixels = [np.array(image) for image in images]
    byte_pointer = ctypes.POINTER(ctypes.c_uint8)
    bitmaps = [mtmd.mtmd_bitmap_init(*array.shape[1::-1], array.ctypes.data_as(byte_pointer)) for array in pixels]
    prompt = mtmd.mtmd_input_text(text.encode(), len(text.encode()), False, True)
    bitmap_array = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
    assert not mtmd.mtmd_tokenize(mtmd_context, chunks, ctypes.byref(prompt), bitmap_array, len(bitmaps))
    embeddings = []
    for chunk in (mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))):
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
            assert not mtmd.mtmd_encode_chunk(mtmd_context, chunk)
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), reference_model.n_embd()
            embeddings.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(mtmd_context), shape).copy())
    assert not mtmd.mtmd_helper_eval_chunks(
        mtmd_context, reference_model.ctx, chunks, 0, 0, 512, True, ctypes.byref(ctypes.c_int32())
    )
    logits = np.ctypeslib.as_array(
        llama_cpp.llama_get_logits_ith(reference_model.ctx, -1), (1, reference_model.n_vocab())
    ).copy()
    mtmd.mtmd_input_chunks_free(chunks)
    mtmd.mtmd_free(mtmd_context)
    return np.concatenate(embeddings), logits


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *itertools.product(tiny_vision.MODELS, ["fixture", "F32", "BF16", "Q8_0"]),
        *itertools.product(["gemma3", "qwen2.5-vl"], ["ollama"]),
    ],
)
def test_tiny_vision_models_match_llama_cpp(name, variant, tmp_path):
    # llama.cpp pads Gemma's images instead of stretching them, and omits the line feeds around them.
    separator = "\n\n" * (name == "gemma3")
    # Its Lanczos filter is Pillow's for most sizes, but not for 70x150.
    sizes = {"gemma3": [(48, 48), (130, 130)], "smolvlm": [(190, 130), (64, 96)]}.get(name, [(190, 130), (70, 150)])
    images = [tiny_vision.make_image(*size) for size in sizes]
    if variant == "fixture":
        path = tiny_vision.write_gguf_and_mmproj(name, tmp_path)
    elif variant == "ollama":
        path = ropewalk.convert(tiny_vision.write_ollama(name, tmp_path / "blob"), tmp_path / "m.gguf")
    else:
        path = ropewalk.convert(tiny_vision.write_hf_model(name, tmp_path / name), tmp_path / "m.gguf", quant=variant)
    runner = VisionRunner(path)
    first, second = ({"type": "image", "image": image} for image in images)
    parts = [{"type": "text", "text": "See"}, first, {"type": "text", "text": "and"}, second]
    with ropewalk.load(path, exact=True, chat_template="{{ messages[0].content }}What is it?") as model:
        logits = model.logits([{"role": "user", "content": parts}])[-1:]

    text = f"See{separator}<__media__>{separator}and{separator}<__media__>{separator}What is it?"
    embeddings, expected_logits = run_llama_cpp(path, runner.projector.path, text, images)
    error = compute_relative_error(
        embeddings, np.concatenate([runner.encode_image(runner.process_image(image)) for image in images])
    )
    print(f"\n{name}, {variant}: embeddings differ by {error:.2g}, KL {compute_mean_kl(logits, expected_logits):.2g}")
    rounds_activations = variant in ("BF16", "Q8_0")
    assert error < (0.05 if rounds_activations else 0.005)
    assert compute_mean_kl(logits, expected_logits) < (0.02 if rounds_activations else 1e-4)


def draw_word(word):
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).text((320, 150), word, "black", ImageFont.load_default(110), anchor="mm")
    return image


def draw_circle(color):
    image = Image.new("RGB", (500, 240), "white")
    ImageDraw.Draw(image).circle((250, 120), 90, color)
    return image


@pytest.mark.parametrize(
    ("image", "question", "expected_words"),
    [
        (draw_word("HARBOUR"), "What word is written here?", ["harbour"]),
        (draw_circle("red"), "Name the shape and its color.", ["red", "circle"]),
    ],
    ids=["word", "shape"],
)
def test_smolvlm_matches_transformers(image, question, expected_words, tmp_path):
    import torch
    import transformers

    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLVLM)
    image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = transformers.Idefics3Processor(image_processor, tokenizer, 64)(
        images=[image], text=text, return_tensors="pt"
    )
    reference_model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        expected = reference_model(**inputs).logits[0].numpy()
        answer = tokenizer.decode(reference_model.generate(**inputs, max_new_tokens=16)[0, len(expected) :], True)
    assert all(word in answer.lower() for word in expected_words), answer

    def run_model(source, **options):
        with ropewalk.load(source, image_max_tokens=3 * 64, **options) as model:  # two tiles and the global image
            return model.logits(messages), model.chat(messages, max_tokens=16, temperature=0).text

    logits, actual_answer = run_model(SMOLVLM, exact=True)
    assert (actual_answer, logits.shape) == (answer, expected.shape)
    assert compute_mean_kl(expected, logits) < 1e-6
    quantized_logits, actual_answer = run_model(ropewalk.convert(SMOLVLM, tmp_path / "smolvlm.gguf", quant="Q8_0"))
    print(f"\nExact: {answer!r}, KL {compute_mean_kl(expected, logits):.2g}")
    print(f"Q8_0: {actual_answer!r}, KL {compute_mean_kl(expected, quantized_logits):.2g}")
    assert all(word in actual_answer.lower() for word in expected_words), actual_answer
