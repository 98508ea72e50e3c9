"""The metadata of a mixture of experts: router settings, validation, and the description of a model."""

from dataclasses import replace

import numpy as np
import pytest
from support.architectures import TOKENS, get_cases

from ropewalk import ModelFileError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.formats import StoredTensor
from ropewalk.models import CheckpointWeights, LanguageModel, ModelConfig, open_checkpoint
from ropewalk.models.moe import load_router
from ropewalk.models.validation import validate_checkpoint
from ropewalk.tasks.describe import describe_model

CASE = get_cases()["qwen3-moe"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(CASE.write_hf_model(tmp_path_factory.mktemp("qwen")))


def override_keys(checkpoint, **keys):
    return replace(checkpoint, metadata=checkpoint.metadata | {f"qwen3moe.{key}": value for key, value in keys.items()})


def test_metadata_selects_sigmoid_router_with_bias(checkpoint):
    bias = np.linspace(-1, 1, 11, dtype=np.float32)
    tensors = checkpoint.tensors | {"blk.1.exp_probs_b.bias": StoredTensor.from_float32_factory((11,), bias.copy)}
    checkpoint = override_keys(replace(checkpoint, tensors=tensors), expert_gating_func=2, expert_weights_scale=2.5)
    router = load_router(ModelConfig(checkpoint), CheckpointWeights(checkpoint, open_backend()), layer_index=1)
    assert (router.scoring, router.k, router.normalize, router.scale) == ("sigmoid", 3, True, 2.5)
    np.testing.assert_array_equal(router.selection_bias.numpy(), bias)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_used_count": 12}, "expert_used_count cannot be 12: it must be 1 to 11"),
        ({"expert_count": 10}, r"ffn_gate_inp.weight has shape \(11, 96\), but the metadata implies \(10, 96\)"),
        ({"expert_feed_forward_length": 32}, r"ffn_gate_exps.weight has shape \(11, 64, 96\)"),
        ({"expert_shared_feed_forward_length": 32}, "ffn_gate_shexp.weight is missing"),
        ({"expert_gating_func": 9}, "expert_gating_func 9 is not supported"),
        ({"expert_group_count": 4}, "expert groups is not supported"),
    ],
)
def test_invalid_expert_metadata_is_rejected(keys, message, checkpoint):
    with pytest.raises(ModelFileError, match=message):
        validate_checkpoint(override_keys(checkpoint, **keys), open_backend())


def test_directory_with_a_missing_expert_is_rejected(tmp_path):
    weights = CASE.build_weights()
    del weights["model.layers.1.mlp.experts.4.up_proj.weight"]
    with pytest.raises(ModelFileError, match=r"experts of model\.layers\.1\.mlp\.experts\.up_proj\.weight are not"):
        open_checkpoint(CASE.write_hf_model(tmp_path, weights))


def test_description_counts_active_parameters(checkpoint):
    description = describe_model(checkpoint.path)
    assert (description.expert_count, description.used_expert_count) == (11, 3)
    assert description.parameter_count - description.active_parameter_count == 2 * (11 - 3) * 3 * 64 * 96


def test_trainable_experts_match_transformers(checkpoint):
    weights = {name: tensor.decode() for name, tensor in checkpoint.tensors.items()}
    model = LanguageModel(checkpoint.metadata, CASE.config["vocab_size"], weights)
    logits = model(T.array([TOKENS[:5]])).numpy()[0]
    np.testing.assert_allclose(logits, CASE.load_reference()["logits"][:5], atol=CASE.tolerance)
