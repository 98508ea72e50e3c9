"""Training losses and gradients, compared with PEFT's recorded results and with inference under the adapter."""

import gguf
import numpy as np
import pytest
from support import finetuning, tiny_models
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import RandomMatrix, draw_normal

import ropewalk
from ropewalk.engine.loader import ModelLoader
from ropewalk.finetune import model as trainable_model
from ropewalk.finetune.config import PROJECTIONS
from ropewalk.finetune.data import packing
from ropewalk.finetune.data.example import Example
from ropewalk.finetune.lora import LoRAModel
from ropewalk.formats.quant_types import TYPES


@pytest.fixture
def write_model(tmp_path):
    return lambda name, quant_type="F32", **overrides: tiny_models.write_gguf(
        name, tmp_path / f"{name}-{quant_type}.gguf", quant_type, **overrides
    )


@pytest.fixture
def train_adapter(tmp_path):
    defaults = {"data": finetuning.CHATS, "out": tmp_path / "adapter.gguf", "chat_template": finetuning.TEMPLATE}
    defaults |= {"rank": finetuning.RANK, "alpha": finetuning.ALPHA, "learning_rate": finetuning.LEARNING_RATE}
    return lambda source, **options: ropewalk.train(source, **defaults | options)


def tokenize_records(model, records):
    tokenized = [[model.tokenize(text) for text in finetuning.render_record(record)] for record in records]
    return [
        Example(token_ids=np.int32(prompt + completion), loss_mask=np.arange(len(prompt + completion)) >= len(prompt))
        for prompt, completion in tokenized
    ]


def compute_inference_loss(source, records, **options):
    with ropewalk.load(source, **options) as model:
        examples = tokenize_records(model, records)
        logprobs = [model.score(example.token_ids.tolist())[example.loss_mask[1:]] for example in examples]
    return -np.concatenate(logprobs).mean()


class LossProblem:
    """finetuning.CHATS under an adapter with nonzero B, in exact mode."""

    def __init__(self, name, model_path):
        with ropewalk.load(model_path) as model:
            self.examples = tokenize_records(model, finetuning.CHATS)
        model_loader = ModelLoader(model_path, None, None, True)
        self.model = LoRAModel(model_loader, list(PROJECTIONS), finetuning.RANK, finetuning.ALPHA)
        self.parameters = finetuning.make_initial_parameters(name)

    def compute_loss_and_gradient(self, examples):
        return finetuning.compute_cross_entropy(self.model, self.parameters, [(example,) for example in examples])


def assert_close_in_norm(actual, expected, name=""):
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected), name


@pytest.mark.parametrize("name", finetuning.PEFT_MODELS)
def test_lora_gradients_match_peft(name, write_model):
    problem = LossProblem(name, write_model(name))
    target_count = sum(example.loss_mask.sum() for example in problem.examples)
    gradient = problem.compute_loss_and_gradient(problem.examples)[1] / target_count
    with np.load(finetuning.PEFT_REFERENCE_PATH) as reference:
        for tensor_name in finetuning.make_initial_lora_pairs(name):
            for matrix_name, values in zip("ab", problem.model.get_pairs(gradient)[tensor_name], strict=True):
                key = f"{name}/{tensor_name}/{matrix_name}"
                assert_close_in_norm(values, reference[key], key)


@pytest.mark.parametrize("max_pack_tokens", [512, 1], ids=["one pack", "one pack per example"])
@pytest.mark.parametrize("name", finetuning.PEFT_MODELS)
def test_loss_curve_matches_peft(name, max_pack_tokens, write_model, train_adapter, monkeypatch):
    monkeypatch.setattr(LoRAModel, "initialize_parameters", lambda *_: finetuning.make_initial_parameters(name))
    monkeypatch.setattr(packing, "MAX_PACK_TOKENS", max_pack_tokens)
    with np.load(finetuning.PEFT_REFERENCE_PATH) as reference:
        result = train_adapter(write_model(name), steps=finetuning.STEPS, exact=True)
        np.testing.assert_allclose(result.losses, reference[f"{name}/losses"], rtol=1e-4)


def test_packed_examples_do_not_attend_to_each_other(write_model):
    problem = LossProblem("llama", write_model("llama"))
    assert len(packing.pack_samples([(example,) for example in problem.examples])) == 1
    unpacked = zip(*(problem.compute_loss_and_gradient([example]) for example in problem.examples), strict=True)
    for packed, terms in zip(problem.compute_loss_and_gradient(problem.examples), unpacked, strict=True):
        assert_close_in_norm(packed, sum(terms))


def test_gradient_checkpointing_preserves_gradient(write_model, monkeypatch):
    model_path = write_model("gemma3")
    baseline = LossProblem("gemma3", model_path)
    checkpointed = LossProblem("gemma3", model_path)
    expected = baseline.compute_loss_and_gradient(baseline.examples)[1]
    monkeypatch.setattr(trainable_model, "_MIN_ACTIVATION_BYTES", 0)
    monkeypatch.setattr(trainable_model, "_ACTIVATION_WEIGHT_FRACTION", 0)
    assert_close_in_norm(checkpointed.compute_loss_and_gradient(baseline.examples)[1], expected)


def test_step_loss_is_mean_over_target_tokens_of_all_packs(write_model, train_adapter):
    model_path = write_model("llama")
    records = [*finetuning.CHATS, {"prompt": "Go on.", "completion": "xyz " * 150}, *finetuning.CHATS]
    (loss,) = train_adapter(model_path, data=records, steps=1, exact=True).losses
    assert loss == pytest.approx(compute_inference_loss(model_path, records, exact=True), rel=1e-5)


@pytest.mark.parametrize("name", tiny_models.MODELS[:-1])  # the last is only a deeper Gemma
def test_validation_loss_decreases_and_matches_inference(name, write_model, train_adapter):
    model_path = write_model(name)
    records = finetuning.CHATS[1:2]
    result = train_adapter(model_path, data=records * 4, val_split=0.25, steps=8, exact=True)
    assert result.validation[8] < 0.9 * result.validation[0]
    expected = compute_inference_loss(model_path, records, lora=result.out, exact=True)
    assert result.validation[8] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("quant_type", TYPES)
def test_quantized_training_matches_dequantized_training(quant_type, write_model, train_adapter):
    down_matrix = RandomMatrix(quant_type, 96, 256)
    metadata = {"gemma3.feed_forward_length": 256}
    gate_and_up_tensors = {
        f"blk.{layer}.ffn_{name}.weight": draw_normal(256, 96) / 10 for layer in range(4) for name in ("gate", "up")
    }

    def compute_loss_curve(matrix):
        tensors = gate_and_up_tensors | {f"blk.{layer}.ffn_down.weight": matrix for layer in range(4)}
        model_path = write_model("gemma3", metadata=metadata, tensors=tensors)
        return np.array(train_adapter(model_path, steps=4, targets="up,down").losses)

    quantized = compute_loss_curve((quant_type, down_matrix.tensor.read()))
    dequantized = compute_loss_curve(down_matrix.values)
    assert quantized[-1] < quantized[0]
    assert quantized[0] == pytest.approx(dequantized[0], rel=0.01)
    assert quantized[0] - quantized[-1] == pytest.approx(dequantized[0] - dequantized[-1], rel=0.1)


@pytest.mark.parametrize("name", finetuning.PEFT_MODELS)
def test_default_mode_validation_loss_matches_exact_mode(name, write_model, train_adapter):
    model_path = write_model(name, "Q4_0")
    options = {"data": finetuning.make_addition_records(64), "val_split": 0.25, "steps": 20}
    exact_losses = train_adapter(model_path, exact=True, **options).validation
    default_losses = train_adapter(model_path, exact=False, **options).validation
    assert exact_losses[20] < 0.7 * exact_losses[0]
    assert default_losses[20] == pytest.approx(exact_losses[20], rel=0.02)


def test_lora_scale_matches_scaled_weight_delta(write_model, train_adapter, load_tiny):
    model_path = write_model("llama")
    token_ids = tiny_models.REFERENCE_TOKENS[:20]
    adapter_path = train_adapter(model_path, steps=5).out
    matrices = {tensor.name: tensor.data for tensor in gguf.GGUFReader(adapter_path).tensors}
    weights = tiny_models.build_gguf_tensors("llama")
    deltas = {
        name: matrices[f"{name}.lora_b"] @ matrices[f"{name}.lora_a"]
        for name in finetuning.make_initial_lora_pairs("llama")
    }
    for scale in (1, -2.5):
        merged = {name: weights[name] + scale * finetuning.ALPHA / finetuning.RANK * deltas[name] for name in deltas}
        expected = load_tiny("llama", tensors=merged, exact=True).logits(token_ids)
        actual = load_tiny("llama", lora=adapter_path, lora_scale=scale, exact=True).logits(token_ids)
        assert_close_in_norm(actual, expected)
    zero_scale_logits = load_tiny("llama", lora=adapter_path, lora_scale=0).logits(token_ids)
    assert_bitwise_equal(zero_scale_logits, load_tiny("llama").logits(token_ids))
    for options in ({"lora_scale": 2}, *({"lora": adapter_path, "lora_scale": scale} for scale in (np.nan, "1", True))):
        with pytest.raises(ropewalk.InputError, match="lora_scale"):
            ropewalk.load(model_path, **options)


@pytest.mark.parametrize("overrides", [{}, {"rank": 6, "alpha": 1, "targets": "text"}])
def test_initial_adapter_determines_starting_loss(overrides, write_model, train_adapter, tmp_path):
    model_path = write_model("llama")
    records = [finetuning.CHATS[0]] * 2
    initial_path = train_adapter(model_path, steps=3, targets="q,down", exact=True).out
    options = {"data": records, "val_split": 0.5, "steps": 2, "exact": True, "out": tmp_path / "second.gguf"}
    result = ropewalk.train(model_path, lora=initial_path, **options | overrides)
    base_loss, initial_loss, final_loss = (
        compute_inference_loss(model_path, records, lora=lora, exact=True) for lora in (None, initial_path, result.out)
    )
    assert [result.validation[0], result.validation[2]] == pytest.approx([initial_loss, final_loss], rel=1e-5)
    assert base_loss > initial_loss > final_loss


@pytest.mark.parametrize(
    ("overrides", "message"), [({"rank": 2}, "has rank 3"), ({"targets": "q"}, "would be lost"), ({}, "Cannot write")]
)
def test_train_rejects_options_that_discard_initial_adapter(overrides, message, write_model, train_adapter, tmp_path):
    model_path = write_model("llama")
    initial_path = train_adapter(model_path, steps=1).out
    out = tmp_path / "second.gguf" if overrides else initial_path
    with pytest.raises(ropewalk.InputError, match=message):
        train_adapter(model_path, lora=initial_path, out=out, **overrides)
