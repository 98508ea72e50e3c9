"""Training on chats with images, compared with inference under the adapter and with finite differences."""

import base64
import functools
import gc
import io
import json

import numpy as np
import pytest
from PIL import Image
from support import tiny_vision
from support.finetuning import compute_cross_entropy
from support.tiny_vision import MODELS, make_image

import ropewalk
from ropewalk.engine.loader import ModelLoader
from ropewalk.errors import InputError
from ropewalk.finetune.config import TrainingConfig
from ropewalk.finetune.data.dataset import DatasetLoader
from ropewalk.finetune.data.store import SampleView
from ropewalk.finetune.graph_runner import GraphRunner
from ropewalk.finetune.lora import LoRAModel
from ropewalk.formats.lora import write_adapter

ALL_TARGETS = "text,projector,tower"
# In these templates a finished assistant message starts with the generation prompt and closes with an end token, so
# scoring a whole chat scores its completions.
TEMPLATES = {
    name: source.replace("model\n", "assistant\n").replace("<end_of_utterance>", "<|endoftext|>")
    for name, source in tiny_vision.TEMPLATES.items()
}
IMAGES = [make_image(60, 56, seed) for seed in range(3)]


def make_message(role, *parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": role, "content": content}


def make_record(*prompt_parts, completion="xyz"):
    return {"messages": [make_message("user", *prompt_parts), make_message("assistant", completion)]}


TWO_TURNS = [
    make_message("user", "See", IMAGES[0], "this"),
    make_message("assistant", "zy"),
    *make_record(IMAGES[1], IMAGES[2], "?")["messages"],
]
CHATS = [{"messages": TWO_TURNS}, make_record("No picture", completion="x"), make_record(IMAGES[0], "Again?")]


@pytest.fixture(scope="module")
def get_model_path(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision.write_gguf_and_mmproj(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def train_adapter(get_model_path, tmp_path):
    defaults = {"out": tmp_path / "adapter.gguf", "exact": True, "rank": 2, "steps": 1, "image_max_tokens": 16}
    return lambda data, name="gemma3", **options: ropewalk.train(
        get_model_path(name), data=data, chat_template=TEMPLATES[name], **defaults | options
    )


@pytest.fixture(scope="module")
def tokenize_data(get_model_path):
    """A function that returns the token ids and the image hashes of each example."""
    model_loader = ModelLoader(get_model_path("qwen2-vl"), None, None, True)
    return lambda data: [
        (example.token_ids.tolist(), [placeholder.image.content_hash for placeholder in example.placeholders])
        for (example,) in load_samples(model_loader, data)
    ]


def load_samples(model_loader, data, **options):
    notes = []
    samples = DatasetLoader(model_loader, **options).load_samples(data, notes.append)
    assert len(notes) == 1  # only the counts
    return SampleView(samples)


def compute_inference_losses(model, chats):
    """Return the loss of each completion token: one token per letter, and the end token."""
    losses = []
    for messages in (chat["messages"] for chat in chats):
        logprobs = model.score(messages)
        for index in range(1, len(messages), 2):
            start = len(model.score(messages[:index]))
            losses += list(-logprobs[start : start + len(messages[index]["content"][0]["text"]) + 1])
    return losses


@pytest.mark.parametrize("name", MODELS)
def test_loss_matches_inference_and_gradient_matches_finite_differences(name, get_model_path, tmp_path):
    model_loader = ModelLoader(get_model_path(name), None, None, True)
    options = {"image_max_tokens": 48 if name == "smolvlm" else None, "chat_template": TEMPLATES[name]}
    chats = CHATS if name != "smolvlm" else [*CHATS, make_record(make_image(64, 30), "Tiles?")]
    samples = load_samples(model_loader, chats, **options)
    lora_model = LoRAModel(model_loader, TrainingConfig(targets=ALL_TARGETS).targets, rank=2, alpha=4.0)
    generator = np.random.default_rng(0)
    parameters = lora_model.initialize_parameters(0)
    parameters += generator.normal(0, 0.01, len(parameters)).astype(np.float32)
    loss, gradient = compute_cross_entropy(lora_model, parameters, samples)

    write_adapter(tmp_path / "lora.gguf", model_loader.checkpoint, lora_model.get_pairs(parameters), 4.0)
    with ropewalk.load(get_model_path(name), lora=tmp_path / "lora.gguf", exact=True, **options) as model:
        assert loss == pytest.approx(sum(compute_inference_losses(model, chats)), rel=1e-5)

    for prefix in ("blk.", "mm.", "v.blk.0.attn_k", "v.blk.0.ffn", "v.blk.1."):
        direction = gradient * generator.uniform(0, 1, len(parameters)).astype(np.float32)
        for tensor_name, matrices in lora_model.get_pairs(direction).items():
            for matrix in matrices:
                matrix *= tensor_name.startswith(prefix)
        step = direction * 0.03 / (direction @ gradient)  # raises the loss by 0.03, to first order
        forward_loss, backward_loss = (
            compute_cross_entropy(lora_model, parameters + offset, samples)[0] for offset in (step, -step)
        )
        assert (forward_loss - backward_loss) / 2 == pytest.approx(0.03, rel=0.01), prefix


@pytest.mark.parametrize("targets", ["text", "projector"])
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
def test_frozen_encoder_runs_once_per_image(name, targets, train_adapter, get_model_path, monkeypatch, tmp_path):
    graph_keys = []
    run_graph = GraphRunner.run_graph
    monkeypatch.setattr(
        GraphRunner, "run_graph", lambda self, key, *args: graph_keys.append(key) or run_graph(self, key, *args)
    )
    result = train_adapter(CHATS[:1] * 3, name, targets=targets, steps=3, val_split=0.3, learning_rate=0.01)
    assert graph_keys.count("vision_features") == len(IMAGES)
    assert result.validation[3] < result.validation[0]
    with ropewalk.load(get_model_path(name), lora=result.out, exact=True, chat_template=TEMPLATES[name]) as model:
        assert result.validation[3] == pytest.approx(np.mean(compute_inference_losses(model, CHATS[:1])), rel=1e-5)
    assert list(tmp_path.iterdir()) == [result.out]


def test_projector_training_accepts_batch_without_images(train_adapter):
    assert len(train_adapter(CHATS[1:], targets="projector", batch_size=1, steps=2).losses) == 2


def test_image_record_formats_produce_identical_examples(tokenize_data, tmp_path):
    directory = tmp_path / "dataset"
    directory.mkdir()
    for image, name in zip(IMAGES, "ab", strict=False):
        image.save(directory / f"{name}.png")
    one_image = tokenize_data([make_record(IMAGES[0], "Who?")])
    two_images = tokenize_data([make_record(IMAGES[0], "or", IMAGES[1])])

    def tokenize_file(record, name="data.jsonl"):
        (directory / name).write_text(record if isinstance(record, str) else json.dumps(record))
        return tokenize_data(directory / name)

    def make_llava_record(prompt, **fields):
        return {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": "xyz"}], **fields}

    assert tokenize_file(make_record(None, "Who?") | {"images": ["a.png"]}) == one_image
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Who?"}]
    assert tokenize_file(make_llava_record(parts)) == one_image
    assert tokenize_file(make_llava_record("<image>\nWho?", image="a.png")) == one_image
    assert tokenize_file(make_llava_record("Who?", images=["a.png"])) == one_image
    assert tokenize_file("image,question,answer\na.png,Who?,xyz", "data.csv") == one_image
    assert tokenize_file(make_llava_record("<image>or<image>", image=["a.png", str(directory / "b.png")])) == two_images
    embedded_image = {"bytes": (directory / "a.png").read_bytes(), "path": None}
    assert tokenize_data([make_llava_record("Who?", image=embedded_image)]) == one_image
    ((token_ids, image_hashes),) = tokenize_file(make_llava_record("<image><|image_pad|>", images=[]))
    assert not image_hashes
    assert not {tiny_vision.TOKEN_IDS["<image>"], tiny_vision.TOKEN_IDS["<|image_pad|>"]} & set(token_ids)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "?", "completion": "x", "image": "absent.png"}, r"absent\.png cannot be read"),
        ({"prompt": "?", "completion": "x", "image": "truncated.png"}, r"truncated\.png cannot be read"),
        ({"prompt": "?", "completion": "x", "image": "data.jsonl"}, "is not a JPEG"),
        ({"prompt": "?", "completion": "x", "image": 7}, "must be a path"),
        ({"prompt": "<image><image>", "completion": "x", "image": "a.png"}, "lists 1 images.* 2 image placeholders"),
        (make_record(None, "?"), "must be a path"),
        ({"messages": [make_message("user", "Draw"), make_message("assistant", None)]}, "has an image"),
    ],
)
def test_invalid_image_error_names_line_before_first_step(record, message, train_adapter, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "a.png").read_bytes()[:-999])
    valid_record = {"prompt": "?", "completion": "x", "image": "a.png"}
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, [valid_record, record])))
    with pytest.raises(InputError, match=rf"data\.jsonl, line 2: .*{message}"):
        train_adapter(tmp_path / "data.jsonl", on_step=pytest.fail)


def test_train_rejects_inconsistent_vision_options(train_adapter, get_model_path, tmp_path):
    text_model_path = tiny_vision.write_gguf("gemma3", tmp_path / "text-only.gguf")
    with pytest.raises(InputError, match=r"data\[0\]: .*no vision weights"):
        ropewalk.train(text_model_path, data=CHATS, out=tmp_path / "out.gguf")
    with pytest.raises(InputError, match="targets has tower, but no training example"):
        train_adapter(CHATS[1:2], targets="text,tower")
    with pytest.raises(InputError, match=r"lower image_max_tokens \(--image-max-tokens\)"):
        train_adapter(CHATS[2:], max_length=16)
    with pytest.raises(InputError, match="would overwrite"):
        train_adapter(CHATS, out=get_model_path("gemma3").with_name("mmproj-model-F32.gguf"))


def test_training_retains_no_pixels_and_resumes_only_with_unchanged_images(train_adapter, tmp_path):
    images = [make_image(61, 57, seed) for seed in range(3)]
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    options = {"data": [make_record(path, "?") for path in paths], "targets": ALL_TARGETS, "steps": 3, "batch_size": 2}

    def interrupt_training(result):
        if result.losses:
            live_images = [obj for obj in gc.get_objects() if type(obj) is Image.Image and obj.size == (61, 57)]
            assert len(live_images) == len(images)
            raise KeyboardInterrupt

    expected = train_adapter(**options, out=tmp_path / "uninterrupted.gguf")
    with pytest.raises(KeyboardInterrupt):
        train_adapter(**options, on_step=interrupt_training)
    modified_image = images[0].copy()
    modified_image.putpixel((0, 0), (1, 2, 3))
    modified_image.save(paths[0])
    with pytest.raises(InputError, match="another set of images"):
        train_adapter(**options, resume=True)
    images[0].save(paths[0])
    assert train_adapter(**options, resume=True).out.read_bytes() == expected.out.read_bytes()
    with pytest.raises(InputError, match=r"data\[0\]: .* has changed since"):
        train_adapter(**options, on_step=lambda _: modified_image.save(paths[0]))


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_data_url_in_content_part_trains_like_its_image(objective, train_adapter, tmp_path):
    IMAGES[0].save(buffer := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    def build_record(part):
        prompt = [{"role": "user", "content": [part, {"type": "text", "text": "Who?"}]}]
        chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("xyz", "zz"))
        pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        return pair if objective == "dpo" else {"messages": prompt + chosen}

    (tmp_path / "data.jsonl").write_text(json.dumps(build_record({"type": "image_url", "image_url": {"url": url}})))
    expected = train_adapter([build_record({"type": "image", "image": IMAGES[0]})], objective=objective).metrics
    assert train_adapter(tmp_path / "data.jsonl", objective=objective).metrics == expected
    assert expected[0]["gradient_norm"] > 0
