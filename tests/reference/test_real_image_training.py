"""Fine-tunes the real SmolVLM to map shapes to invented names. Run with -s to print the results."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import ropewalk

pytestmark = pytest.mark.reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Keyed by color and corner count.
NAMES = {("red", 3): "Quorl", ("red", 60): "Drabbet", ("blue", 3): "Vennick", ("blue", 60): "Tolsa"}


def generate_chats(repeat_count, seed):
    generator = np.random.default_rng(seed)
    for (color, corner_count), name in [*NAMES.items()] * repeat_count:
        image = Image.new("RGB", (128, 128), "white")
        ImageDraw.Draw(image).regular_polygon(
            (*generator.uniform(48, 80, 2), generator.uniform(28, 46)), corner_count, fill=color
        )
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "Whose badge is this?"}]
        yield [{"role": "user", "content": parts}, {"role": "assistant", "content": name}]


def test_smolvlm_adapter_classifies_held_out_images(tmp_path):
    options = {"quant": "Q8_0", "image_max_tokens": 64}
    data = [{"messages": chat} for chat in generate_chats(6, seed=0)]
    result = ropewalk.train(SMOLVLM, data=data, out=tmp_path / "adapter.gguf", batch_size=4, epochs=8, **options)

    def count_correct_answers(model):
        return sum(
            model.chat([question], max_tokens=8, temperature=0).text.strip() == answer["content"]
            for question, answer in generate_chats(2, seed=1)
        )

    with ropewalk.load(SMOLVLM, **options) as model:
        before = count_correct_answers(model)
        after = count_correct_answers(model.with_adapter(result.out))
    print(f"\nCorrect answers of 8: {before} before training, {after} after")
    print(f"Loss: {result.losses[0]:.2f} to {result.losses[-1]:.3f} in {result.steps} steps")
    assert (before, after) == (0, 8)
