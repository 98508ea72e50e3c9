"""Times vision encoders with random weights in ropewalk, transformers and llama.cpp: `vision.py models`.

All three get the same weights and the same image, and are timed from RGB pixels to embeddings. They alternate, each in
a separate process whose peak memory is reported. The first image of a size, for which ropewalk traces and the others
allocate, is reported separately. About 7 GB of files are written once, to the directory. Needs the `reference` extra.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image
from tables import print_header, print_row

import ropewalk
from ropewalk.tasks.bench import get_peak_memory

ImageEncoder = Callable[[Image.Image], NDArray[np.float32]]

CASES = {"qwen2.5-vl-448": ("qwen2.5-vl", 448), "qwen2.5-vl-896": ("qwen2.5-vl", 896), "siglip": ("siglip", 896)}
_TYPES = ("F16", "Q8_0", "BF16")
_FILE_TYPES = _TYPES[:2]
_TORCH_TYPES = {"F32": "float32", "BF16": "bfloat16"}
_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"]


def _build_config(architecture: str, layer_count: int | None) -> Any:
    """Return the vision config of Qwen2.5-VL 3B or Gemma 3 4B, with the stub text model that llama.cpp requires."""
    import transformers

    text = {"num_hidden_layers": 1, "intermediate_size": 256, "vocab_size": 49280, "bos_token_id": 1, "eos_token_id": 2}
    if architecture == "siglip":
        vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "vision_use_head": False}
        vision |= {"num_hidden_layers": layer_count or 27, "image_size": 896, "patch_size": 14}
        return transformers.Gemma3Config(text_config=text | {"hidden_size": 2560}, vision_config=vision)
    text |= {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
    vision = {"depth": layer_count or 32, "hidden_size": 1280, "out_hidden_size": 2048}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)


def write_files(architecture: str, layer_count: int | None, directory: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        _build_config(architecture, layer_count), dtype=torch.bfloat16
    )
    if architecture == "siglip":  # initialized to zeros by default
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(_MARKERS, special_tokens=True)
    with TemporaryDirectory(dir=directory.parent) as temporary_directory:  # so that the write is atomic
        staging_directory = Path(temporary_directory, directory.name)
        model.save_pretrained(staging_directory)
        tokenizer.save_pretrained(staging_directory)
        for weight_type in _FILE_TYPES:
            ropewalk.convert(staging_directory, staging_directory / f"{weight_type}.gguf", quant=weight_type)
        staging_directory.rename(directory)


def load_ropewalk_encoder(directory: Path, weight_type: str, thread_count: int) -> ImageEncoder:
    from ropewalk.engine.encoder_runner import EncoderRunner
    from ropewalk.engine.loader import ModelLoader
    from ropewalk.engine.multimodal import ImageInput

    loader = ModelLoader(directory / f"{weight_type}.gguf", None, thread_count, exact=False)
    runner = EncoderRunner(loader.backend, loader.load_vision_encoder, enable_cache=False)

    def encode_image(image: Image.Image) -> NDArray[np.float32]:
        content_hash = os.urandom(32)  # unique, so that no cache is hit
        image_input = ImageInput(content_hash, runner.vision_encoder.process_frames([image], None, None))
        list(runner.encode_image(image_input))
        return image_input.embeddings

    return encode_image


def load_transformers_encoder(directory: Path, weight_type: str, thread_count: int) -> ImageEncoder:
    import torch
    import transformers

    torch.set_num_threads(thread_count)
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=_TORCH_TYPES[weight_type])
    gemma_processor = transformers.Gemma3ImageProcessorPil(size={"height": 896, "width": 896})
    processor = gemma_processor if model.config.model_type == "gemma3" else transformers.Qwen2VLImageProcessorPil()

    def encode_image(image: Image.Image) -> NDArray[np.float32]:
        inputs = {key: value for key, value in processor([image], return_tensors="pt").items() if key != "num_crops"}
        with torch.inference_mode():
            return model.get_image_features(**inputs).pooler_output[0].float().numpy()

    return encode_image


def load_llama_cpp_encoder(directory: Path, weight_type: str, thread_count: int) -> ImageEncoder:
    import llama_cpp
    import llama_cpp_runner
    from llama_cpp import mtmd_cpp as mtmd

    mtmd.mtmd_log_set(llama_cpp_runner.SILENT_LOG_CALLBACK, None)
    file = directory / f"{weight_type}.gguf"
    text_model = llama_cpp.llama_model_load_from_file(os.fsencode(file), llama_cpp.llama_model_default_params())
    context_params = mtmd.mtmd_context_params_default()
    context_params.use_gpu = False
    context_params.n_threads = thread_count
    if not (
        mtmd_context := text_model
        and mtmd.mtmd_init_from_file(os.fsencode(directory / f"mmproj-{file.name}"), text_model, context_params)
    ):
        raise RuntimeError(f"llama.cpp cannot load {file} or its projector")

    def encode_image(image: Image.Image) -> NDArray[np.float32]:
        pixels = np.array(image)
        chunks = mtmd.mtmd_input_chunks_init()
        marker = mtmd.mtmd_default_marker()
        bitmap = mtmd.mtmd_bitmap_init(*image.size, pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        prompt = ctypes.byref(mtmd.mtmd_input_text(marker, len(marker), False, True))
        failed = mtmd.mtmd_tokenize(mtmd_context, chunks, prompt, (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
        if failed or mtmd.mtmd_encode_chunk(
            mtmd_context, chunk := mtmd.mtmd_input_chunks_get(chunks, 1)
        ):  # after a marker
            raise RuntimeError("llama.cpp cannot encode the image")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), llama_cpp.llama_model_n_embd(text_model)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(mtmd_context), shape).copy()

    return encode_image


# The first is the reference for accuracy. Leave BF16 out on a CPU without instructions for it: it is very slow.
ENGINES = {
    **{("transformers", weight_type): load_transformers_encoder for weight_type in _TORCH_TYPES},
    **{("llama.cpp", weight_type): load_llama_cpp_encoder for weight_type in _FILE_TYPES},
    **{("ropewalk", weight_type): load_ropewalk_encoder for weight_type in _FILE_TYPES},
}
_encoders: list[ImageEncoder] = []  # one for each worker process


def _load_encoder(engine: tuple[str, str], directory: Path, thread_count: int) -> None:
    _encoders.append(ENGINES[engine](directory, engine[1], thread_count))


def _time_encoding(image_size: int) -> tuple[float, int, NDArray[np.float32]]:
    """Return the seconds, the process's peak memory in bytes, and the embeddings."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (image_size, image_size, 3), np.uint8))
    start_time = time.perf_counter()
    embeddings = _encoders[0](image)
    return time.perf_counter() - start_time, get_peak_memory(), embeddings


def _start_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compare_engines(case: str, directory: Path, thread_count: int, round_count: int, types: list[str]) -> None:
    engines = [(name, weights) for name, weights in ENGINES if weights in types or weights not in _TYPES]
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(_start_worker()) for engine in engines}
        for engine, worker in workers.items():
            worker.submit(_load_encoder, engine, directory, thread_count).result()
        results = [
            {engine: worker.submit(_time_encoding, CASES[case][1]).result() for engine, worker in workers.items()}
            for _ in range(round_count)
        ]
    median_seconds = {
        engine: statistics.median(result[engine][0] for result in results[1:] or results) for engine in engines
    }
    best_baseline_seconds = min(seconds for (name, _), seconds in median_seconds.items() if name != "ropewalk")
    expected = next(iter(results[0].values()))[2]
    for engine, (_, peak_bytes, embeddings) in results[-1].items():
        error = np.linalg.norm(embeddings - expected) / np.linalg.norm(expected)
        times = (
            f"{results[0][engine][0]:.2f}",
            f"{median_seconds[engine]:.2f}",
            f"{best_baseline_seconds / median_seconds[engine]:.2f}x",
        )
        print_row(case, *engine, *times, f"{peak_bytes / 2**20:,.0f}", f"{error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--layers", type=int, help="use fewer encoder layers, for a quick trial")
    parser.add_argument("--rounds", type=int, default=4, help="images for each engine; 0 only writes the files")
    parser.add_argument("--types", nargs="+", choices=_TYPES, default=_TYPES)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()

    args.directory.mkdir(parents=True, exist_ok=True)
    directories = {case: args.directory / f"{CASES[case][0]}-{args.layers or 'all'}-layers" for case in args.cases}
    for case, directory in directories.items():
        if not directory.exists():
            with _start_worker() as worker:  # so that its memory is released
                worker.submit(write_files, CASES[case][0], args.layers, directory).result()
    if args.rounds:
        print_header(["Encoder", "Engine", "Weights"], ["First, s", "Later, s", "To best peer", "Peak MiB", "Error"])
        for case, directory in directories.items():
            compare_engines(case, directory, args.threads, args.rounds, args.types)


if __name__ == "__main__":
    main()
