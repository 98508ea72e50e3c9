"""The examples in CONTRIBUTING.md, applied to a copy of the source. Each check runs in a process that imports it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import tiny_models
from support.arrays import assert_gradients

import ropewalk
from ropewalk import tensor as T

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def patched_tree(tmp_path_factory):
    copy = tmp_path_factory.mktemp("contributing")
    shutil.copytree(ROOT / "src", copy / "src")
    for name, hunk in re.findall(
        r"^\+\+\+ (\S+)\n((?:(?!\+\+\+)[-+ ].*\n)+)", (ROOT / "CONTRIBUTING.md").read_text(), re.M
    ):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != other) for other in "+-")
        source = (copy / name).read_text() if old else ""
        assert source.count(old) == 1, name
        (copy / name).write_text(source.replace(old, new))
    return copy


def check_architecture(directory):
    """One layer without positional encoding predicts the same for any order of the earlier tokens."""
    tiny_models.CONFIGS["llama"] |= {"num_hidden_layers": 1}
    source = tiny_models.write_hf_model("llama", directory / "nope")
    with ropewalk.load(source, exact=True) as model:
        llama_logits = model.logits([10, 20, 30, 40])
    config_path = source / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"model_type": "nope"}))
    for path in (source, ropewalk.convert(source, directory / "nope.gguf")):
        with ropewalk.load(path, exact=True) as model:
            logits = model.logits([10, 20, 30, 40])
            np.testing.assert_allclose(model.logits([30, 10, 20, 40])[-1], logits[-1], atol=2e-4)
        np.testing.assert_allclose(logits[0], llama_logits[0], atol=2e-4)
        assert not np.allclose(logits[-1], llama_logits[-1], atol=1e-2)


def check_op(_):
    x = np.random.default_rng(0).normal(size=(3, 5))
    np.testing.assert_allclose(T.elu(x).numpy(), np.where(x > 0, x, np.expm1(x)))
    assert_gradients(T.elu, [T.array(x)])


def check_quantization_type(directory):
    tiny_models.CONFIGS["llama"] |= {"hidden_size": 128, "intermediate_size": 256}
    tensors = tiny_models.build_gguf_tensors("llama")
    packed, dequantized = {}, {}
    for name in (name for name, values in tensors.items() if values.ndim == 2 and values.shape[1] % 128 == 0):
        blocks = tensors[name].reshape(len(tensors[name]), -1, 128)
        scales = abs(blocks).mean(axis=-1, keepdims=True).astype("<f2")
        codes = np.clip(np.rint(blocks / scales) + 1, 0, 3).astype(np.uint8)
        data = np.concatenate([scales.view(np.uint8), sum(codes[..., i::4] << 2 * i for i in range(4))], axis=-1)
        packed[name] = "PQ2_0", data.reshape(len(data), -1)
        dequantized[name] = ((codes - np.float32(1)) * scales).reshape(len(data), -1)
    quantized_path, float_path = (
        tiny_models.write_gguf("llama", directory / f"{n}.gguf", tensors=t) for n, t in enumerate((packed, dequantized))
    )
    tokens = tiny_models.REFERENCE_TOKENS[:20]
    with ropewalk.load(float_path, exact=True) as model:
        expected = model.logits(tokens)
    for exact, tolerance in ((True, 2e-4), (False, 0.2)):
        with ropewalk.load(quantized_path, exact=exact) as model:
            np.testing.assert_allclose(model.logits(tokens), expected, atol=tolerance)


@pytest.mark.parametrize("check", [check_architecture, check_op, check_quantization_type])
def test_guide_example_works(check, patched_tree):
    paths = os.pathsep.join(map(str, [patched_tree / "src", ROOT / "tests", Path(__file__).parent]))
    code = f"import pathlib, test_contributing as checks; checks.{check.__name__}(pathlib.Path())"
    subprocess.run([sys.executable, "-c", code], cwd=patched_tree, env=os.environ | {"PYTHONPATH": paths}, check=True)
