"""Records transformers' pixels, image embeddings and logits for the tiny vision models.

Run it after changing tests/support/tiny_vision.py. It needs the `reference` extra.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny_vision as tiny

_PROCESSOR_PREFIXES = {"gemma3": "Gemma3", "smolvlm": "Idefics3"}


def create_image_processor(name: str, **overrides):
    processor_class = getattr(transformers, f"{_PROCESSOR_PREFIXES.get(name, 'Qwen2VL')}ImageProcessorPil")
    return processor_class(**tiny.PROCESSORS[name] | overrides)


def preprocess_image(name: str, image, **overrides) -> np.ndarray:
    """Return pixels of shape [tiles, 3, height, width]."""
    result = create_image_processor(name, **overrides)([image], return_tensors="np")
    if name in _PROCESSOR_PREFIXES:
        return result["pixel_values"].reshape(-1, *result["pixel_values"].shape[-3:])
    _, rows, columns = result["image_grid_thw"][0]
    blocks = result["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[:, :, :, :, :, 0]
    return blocks.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * 14, columns * 14)


def build_model_inputs(name: str, directory: Path, case: str) -> dict:
    gemma_special_tokens = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        directory, extra_special_tokens=gemma_special_tokens
    )
    text = tokenizer.apply_chat_template(
        tiny.build_messages(case), chat_template=tiny.TEMPLATES[name], tokenize=False, add_generation_prompt=True
    )
    if name == "gemma3":
        processor = transformers.Gemma3Processor(create_image_processor(name), tokenizer, image_seq_length=16)
        inputs = dict(processor(images=[tiny.IMAGES], text=[text], return_tensors="pt"))
        assert inputs["token_type_ids"].sum() == 32  # without these, attention within an image is silently causal
        return inputs
    if name == "smolvlm":
        processor = transformers.Idefics3Processor(create_image_processor(name), tokenizer, image_seq_len=16)
        return dict(processor(images=[tiny.IMAGES], text=[text], return_tensors="pt"))

    # Qwen's own processor and video processor need torchvision, so pads are expanded and frames paired here.
    inputs = dict(create_image_processor(name)(tiny.IMAGES[case == "video" :], return_tensors="pt"))
    counts = {"<|image_pad|>": (inputs["image_grid_thw"].prod(1) // 4).tolist()}
    if case == "video":
        frames = create_image_processor(name)([*tiny.VIDEO, tiny.VIDEO[-1]], return_tensors="pt")
        frame_patches = frames["pixel_values"].reshape(3, 2, -1, 3, 2, 196)[
            :, :, :, :, 0
        ]  # [pair, frame, patch, colour, .]
        inputs["pixel_values_videos"] = frame_patches.permute(0, 2, 3, 1, 4).reshape(-1, 1176)
        inputs["video_grid_thw"] = frames["image_grid_thw"][:1] * torch.tensor([3, 1, 1])
        counts["<|video_pad|>"] = [len(inputs["pixel_values_videos"]) // 4]
        if name == "qwen2.5-vl":
            inputs["second_per_grid_ts"] = torch.tensor([2 / tiny.FPS])
    pads = {tiny.TOKEN_IDS[pad]: iter(token_counts) for pad, token_counts in counts.items()}
    ids = torch.tensor(
        [
            [
                token_id
                for token_id in tokenizer.encode(text)
                for _ in range(next(pads[token_id]) if token_id in pads else 1)
            ]
        ]
    )
    token_types = (ids == tiny.TOKEN_IDS["<|image_pad|>"]) + 2 * (
        ids == tiny.TOKEN_IDS["<|video_pad|>"]
    )  # without these, no M-RoPE
    return inputs | {"input_ids": ids, "mm_token_type_ids": token_types}


def record_model(name: str, directory: Path) -> dict[str, np.ndarray]:
    model, loading_info = transformers.AutoModelForImageTextToText.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values()), f"the weights do not fit the model: {loading_info}"
    recorded = {
        f"pixels{i}": preprocess_image(name, image).ravel()[:: tiny.PIXEL_STEP] for i, image in enumerate(tiny.IMAGES)
    }
    recorded["shapes"] = np.array([preprocess_image(name, tiny.make_image(*size)).shape for size in tiny.SIZES])
    if name == "smolvlm":
        for key, overrides in {
            "smaller": {"size": {"longest_edge": 64}},
            "whole": {"do_image_splitting": False},
        }.items():
            recorded[f"pixels-{key}"] = preprocess_image(name, tiny.IMAGES[0], **overrides).ravel()[:: tiny.PIXEL_STEP]

    placeholders = torch.tensor(
        [token_id for token, token_id in tiny.TOKEN_IDS.items() if token.endswith(("_pad|>", "_token>", "<image>"))]
    )
    for case in ("images",) if name in _PROCESSOR_PREFIXES else ("images", "video"):
        inputs = build_model_inputs(name, directory, case)
        with torch.no_grad():
            result = model(**inputs, output_hidden_states=True)
        ids = inputs["input_ids"][0]
        is_placeholder = torch.isin(ids, placeholders)
        recorded[f"{case}/tokens"] = torch.where(is_placeholder, -1, ids).numpy()
        recorded[f"{case}/embeddings"] = result.hidden_states[0][0, is_placeholder, ::5].numpy()
        recorded[f"{case}/logits"] = result.logits[0, :, :: tiny.LOGIT_STEP].numpy()
    return {f"{name}/{key}": values for key, values in recorded.items()}


def main() -> None:
    recorded = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in tiny.MODELS:
            recorded |= record_model(name, tiny.write_hf_model(name, Path(temporary_directory, name)))
    np.savez_compressed(tiny.REFERENCES, **recorded)
    print(f"Recorded {len(tiny.MODELS)} models in {tiny.REFERENCES}")


if __name__ == "__main__":
    main()
