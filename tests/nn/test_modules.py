"""Parameter discovery and replacement in modules, and the layers' formulas."""

import numpy as np
import pytest
from support import tiny_models
from support.arrays import assert_close, assert_gradients, make_random_arrays
from support.stored_matrices import RandomMatrix

from ropewalk import InputError, models, nn
from ropewalk import tensor as T
from ropewalk.backends import open_backend


class NestedModel(nn.Module):
    def __init__(self):
        shared = nn.Linear(2, 2, bias=False)
        self.blocks = [shared, (nn.LayerNorm(2), shared)]
        self.named = {"scale": T.ones(())}
        self.steps = T.arange(3)
        self.table = RandomMatrix("F16", 2, 2).store_on(open_backend())

    def __call__(self, x):
        return (self.blocks[1][1](self.blocks[0](x)) * self.named["scale"]).sum()


def test_parameters_lists_float_arrays_and_shared_modules_once():
    assert list(NestedModel().parameters()) == [
        "blocks.0.weight",
        "blocks.1.0.weight",
        "blocks.1.0.bias",
        "named.scale",
    ]


def test_gradient_sums_shared_uses_and_is_zero_for_unused_module():
    model = NestedModel().update({"blocks.0.weight": np.float32([[2, 0], [0, 3]])})
    before = model.parameters()
    gradients = T.grad(lambda model: model(T.array([1.0, 0])))(model)
    assert [array.tolist() for array in gradients.values()] == [[[4, 0], [5, 0]], [0, 0], [0, 0], 4]
    assert all(array is before[name] for name, array in model.parameters().items())


def test_with_parameters_preserves_original_and_weight_tying():
    model = NestedModel()
    copy = model.with_parameters({"named.scale": 5.0})
    assert (model.named["scale"].item(), copy.named["scale"].item()) == (1, 5)
    assert copy.blocks[0] is copy.blocks[1][1] is not model.blocks[0]


@pytest.mark.parametrize(
    ("invalid_parameters", "message"),
    [({"nope": 1.0}, "no parameter"), ({"blocks.1.0.bias": [1.0]}, "shape"), ({"blocks.1.0.bias": np.ones(2)}, "64")],
)
def test_invalid_update_changes_nothing(invalid_parameters, message):
    model = NestedModel()
    with pytest.raises(InputError, match=message):
        model.update({"named.scale": 5.0} | invalid_parameters)
    assert model.named["scale"].item() == 1


def test_freeze_excludes_attributes_from_parameters():
    model = NestedModel()
    assert list(model.freeze("blocks").parameters()) == ["named.scale"]
    assert not model.freeze().parameters()
    assert len(model.unfreeze().parameters()) == 4
    with pytest.raises(InputError, match="no attribute 'block'"):
        model.freeze("block")


def test_seed_determines_initial_weights():
    weights = []
    for seed in (1, 2, 1):
        nn.seed(seed)
        weights.append(nn.Linear(3, 2).weight.tolist())
    assert weights[0] == weights[2] != weights[1]


def test_layer_rejects_non_positive_sizes():
    with pytest.raises(InputError, match="positive integers"):
        nn.Linear(0, 2)


def test_layer_values_and_gradients_match_formulas():
    dtype_option = {"dtype": np.float64}
    ids = np.array([[0, 4], [4, 2]])
    model = nn.Sequential(
        nn.Embedding(5, 3, **dtype_option),
        nn.LayerNorm(3, 0.1, **dtype_option),
        nn.Linear(3, 4, **dtype_option),
        T.tanh,
        nn.RMSNorm(4, 0.2, **dtype_option),
    )

    def compute_expected(table, norm_weight, norm_bias, weight, bias, output_scale):
        x = table[ids] - table[ids].mean(-1, keepdims=True)
        x = np.tanh((x / np.sqrt(x.var(-1, keepdims=True) + 0.1) * norm_weight + norm_bias) @ weight.T + bias)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.2) * output_scale

    names = model.parameters()
    values = make_random_arrays(*[array.shape for array in model.parameters().values()])
    assert_gradients(
        lambda *arrays: model.with_parameters(dict(zip(names, arrays, strict=True)))(ids), values, compute_expected
    )


def make_language_model(name, dtype=np.float32):
    return models.LanguageModel(
        tiny_models.build_gguf_metadata(name), tiny_models.VOCAB_SIZE, tiny_models.build_gguf_tensors(name), dtype
    )


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_batched_language_model_matches_transformers(name):
    tokens, rows, expected = tiny_models.load_reference(name)
    assert abs(make_language_model(name)([tokens[::-1], tokens]).numpy()[1, rows] - expected).max() < 2e-4


def test_language_model_gradients_match_finite_differences():
    model = make_language_model("gemma3", np.float64)
    tokens = np.reshape(tiny_models.REFERENCE_TOKENS[:24], (2, 12))
    compute_loss = T.compile(lambda model: T.cross_entropy(model(tokens), tokens[::-1]).mean())
    weights = model.parameters()
    gradients = T.evaluate(T.grad(compute_loss)(model))
    for (name, weight), direction in zip(
        weights.items(), make_random_arrays(*[w.shape for w in weights.values()]), strict=True
    ):
        forward_loss, backward_loss = (
            compute_loss(model.with_parameters({name: weight.numpy() + step * direction})) for step in (1e-7, -1e-7)
        )
        assert_close(
            (gradients[name].numpy() * direction).sum(), (forward_loss.item() - backward_loss.item()) / 2e-7, 1e-5
        )
