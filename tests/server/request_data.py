"""Messages, schemas, tools and images for the requests of the server tests."""

import io

from support import tiny_models, tiny_vision

MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("first", "second")]
END_THINK_TOKEN_ID = tiny_models.VOCAB_SIZE - 1


def make_png(seed=0):
    file = io.BytesIO()
    tiny_vision.make_image(20, 20, seed).save(file, "PNG")
    return file.getvalue()


def make_image_messages(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]}]
