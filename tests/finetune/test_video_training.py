"""Training on a video, compared with inference under the adapter."""

import numpy as np
import pytest
from support import tiny_vision

import ropewalk


@pytest.mark.parametrize("targets", ["text", "text,projector,tower"])
def test_video_validation_loss_decreases_and_matches_inference(targets, tmp_path):
    model_path = tiny_vision.write_gguf_and_mmproj("qwen2-vl", tmp_path)
    video = {"type": "video", "video": tiny_vision.VIDEO[:3], "fps": tiny_vision.FPS}
    messages = [
        {"role": "user", "content": [video, {"type": "text", "text": "?"}]},
        {"role": "assistant", "content": "xyz"},
    ]
    options = {"exact": True, "rank": 2, "steps": 2, "val_split": 0.3, "learning_rate": 0.01, "targets": targets}
    result = ropewalk.train(model_path, data=[{"messages": messages}] * 3, out=tmp_path / "adapter.gguf", **options)
    assert result.validation[2] < result.validation[0]
    with ropewalk.load(model_path, lora=result.out, exact=True) as model:
        logprobs = model.score(messages)[len(model.score(messages[:1])) :][:4]  # three letters and the end token
    assert result.validation[2] == pytest.approx(-np.mean(logprobs), rel=1e-5)
