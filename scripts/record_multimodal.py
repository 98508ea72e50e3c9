"""Records transformers' results for the cases in tests/support/multimodal_cases.py.

    python scripts/record_multimodal.py [NAME ...]

It needs the `reference` extra. transformers' video processors need torchvision, so frames go through its image
processors, and its processors' own methods expand the markers.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from record_architectures import record_layout
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.video_utils import VideoMetadata

from support import tiny_vision  # isort: skip  `record_architectures` adds its directory to the path.
from support.multimodal_cases import CASES, LOGIT_STEP, MultimodalCase  # isort: skip


def build_video_metadata() -> VideoMetadata:
    frame_count = len(tiny_vision.VIDEO)
    return VideoMetadata(total_num_frames=frame_count, fps=tiny_vision.FPS, frames_indices=list(range(frame_count)))


def process_qwen_media(case: MultimodalCase) -> tuple[dict, str, str]:
    """Return the model's inputs for the video and the image of `build_messages("video")`, and their prompt texts."""
    process_images = transformers.Qwen2VLImageProcessorPil(**case.processor)
    inputs = dict(process_images(tiny_vision.IMAGES[1:], return_tensors="pt"))
    frames = process_images([*tiny_vision.VIDEO, tiny_vision.VIDEO[-1]], return_tensors="pt")
    patches = frames["pixel_values"].reshape(3, 2, -1, 3, 2, 16)[:, :, :, :, 0]  # [pair, frame, patch, channel, pixel]
    inputs["pixel_values_videos"] = patches.permute(0, 2, 3, 1, 4).reshape(-1, 96)
    inputs["video_grid_thw"] = frames["image_grid_thw"][:1] * torch.tensor([3, 1, 1])
    processor = object.__new__(Qwen3VLProcessor)
    vars(processor).update(
        video_processor=SimpleNamespace(merge_size=2, temporal_patch_size=2),
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    video_text = processor.replace_video_token(inputs | {"video_metadata": [build_video_metadata()]}, 0)
    image_pads = "<|image_pad|>" * (inputs["image_grid_thw"].prod().item() // 4)
    return inputs, video_text, case.image_marker.replace("<|image_pad|>", image_pads)


def process_gemma_media(case: MultimodalCase) -> tuple[dict, str, str]:
    """Like `process_qwen_media`. The unified model takes each token's patches as one large patch."""
    overrides = {"patch_size": 12, "pooling_kernel_size": 1} if case.config["model_type"] == "gemma4_unified" else {}
    process_images = transformers.Gemma4ImageProcessorPil(**case.processor | overrides)
    image = process_images(tiny_vision.IMAGES[1:], return_tensors="pt")
    video = process_images(tiny_vision.VIDEO, return_tensors="pt")
    processor = SimpleNamespace(
        boi_token="<|image>", eoi_token="<image|>", image_token="<|image|>", video_token="<|video|>"
    )
    video_inputs = {
        "num_soft_tokens_per_video": video["num_soft_tokens_per_image"],
        "video_metadata": [build_video_metadata()],
    }
    inputs = {
        "pixel_values": image["pixel_values"],
        "image_position_ids": image["image_position_ids"],
        "pixel_values_videos": video["pixel_values"],
        "video_position_ids": video["image_position_ids"],
        "num_frames_per_video": torch.tensor([len(tiny_vision.VIDEO)]),
    }
    video_text = Gemma4Processor.replace_video_token(processor, video_inputs, 0)
    return inputs, video_text, Gemma4Processor.replace_image_token(processor, image, 0)


def build_inputs(case: MultimodalCase, directory: Path) -> dict:
    inputs, video_text, image_text = (process_gemma_media if "gemma" in case.name else process_qwen_media)(case)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    text = tokenizer.apply_chat_template(
        tiny_vision.build_messages("video"), tokenize=False, add_generation_prompt=True
    )
    text = text.replace(case.video_marker, video_text).replace(case.image_marker, image_text)
    token_ids = torch.tensor([tokenizer.encode(text)])
    token_types = (token_ids == case.config["image_token_id"]) + 2 * (token_ids == case.config["video_token_id"])
    return inputs | {"input_ids": token_ids, "mm_token_type_ids": token_types}


def record_case(case: MultimodalCase, directory: Path) -> None:
    model_class = getattr(transformers, case.config["architectures"][0])
    shapes, integer_tensors = record_layout(case, model_class, directory / "initial")
    case.write_hf_model(directory / "model", case.build_weights(shapes | integer_tensors))
    model, loading_info = model_class.from_pretrained(
        directory / "model", dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values()), f"the weights do not fit the model: {loading_info}"
    inputs = build_inputs(case, directory / "model")
    text_rows = np.flatnonzero(inputs["mm_token_type_ids"][0].numpy() == 0)
    if case.config["model_type"] == "gemma4_unified":
        # Its `forward` makes images bidirectional in full-attention layers too, unlike `generate` and llama.cpp.
        token_types = inputs["mm_token_type_ids"]
        embeddings = torch.zeros(*token_types.shape, 1)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, None, None, None, token_types
        )
    with torch.no_grad():
        logits = model(**inputs).logits[0].numpy()
        for name, (a, b) in case.build_lora_pairs(shapes).items():
            model.get_submodule(name).weight += torch.tensor(b @ a)
        adapted_logits = model(**inputs).logits[0].numpy()
    case.reference_path.parent.mkdir(exist_ok=True)
    np.savez_compressed(
        case.reference_path,
        shapes=np.frombuffer(json.dumps(shapes).encode(), np.uint8),
        tokens=torch.where(inputs["mm_token_type_ids"] > 0, -1, inputs["input_ids"])[0].numpy().astype(np.int16),
        logits=logits[text_rows, ::LOGIT_STEP],
        adapted_logits=adapted_logits[text_rows, ::LOGIT_STEP],
        **integer_tensors,
    )
    print(f"Recorded {case.reference_path.name}: {len(logits)} tokens")


def main() -> None:
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            record_case(CASES[name], Path(temporary_directory))


if __name__ == "__main__":
    main()
