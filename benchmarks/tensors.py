"""Times the tensor library beside PyTorch and NumPy, in alternating runs, and prints a Markdown table.

All run in one process.
Each library runs as a training loop would run it: ropewalk through `T.compile`, PyTorch eagerly. Both allocate new
outputs on every call. Each result is the median over rounds, and the ratio is taken within a round.
"""

import argparse
import time
from statistics import median

import numpy as np
import torch
from tables import print_header, print_row
from torch.nn import functional

from ropewalk import nn, optim
from ropewalk import tensor as T
from ropewalk.backends.cpu.host import get_usable_core_count
from ropewalk.models import LanguageModel

_ROUND_SECONDS = 0.25
_SETTLE_SECONDS = 0.15  # before each measurement, so that the other library's threads go to sleep
_rng = np.random.default_rng(0)


def make_random_array(*shape):
    return _rng.standard_normal(shape, np.float32)


def build_gradient_calls(ropewalk_function, torch_function, dy, *inputs):
    """Return two functions that compute the output and every input's gradient, after checking that they agree."""

    def compute_weighted_sum(dy, *inputs):
        y = ropewalk_function(*inputs)
        return (y * dy).sum(), y

    @T.compile
    def run_ropewalk(*arrays):
        (_, y), gradients = T.value_and_grad(compute_weighted_sum, range(1, len(arrays)))(*arrays)
        return y, *gradients

    arrays = [T.array(value) for value in (dy, *inputs)]
    output_gradient = torch.tensor(dy)
    tensors = [torch.tensor(value, requires_grad=True) for value in inputs]

    def run_torch():
        y = torch_function(*tensors)
        return y, *torch.autograd.grad(y, tensors, output_gradient)

    for actual, expected in zip(run_ropewalk(*arrays), run_torch(), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.detach(), rtol=1e-3, atol=1e-2)
    return lambda: run_ropewalk(*arrays), run_torch


def build_rms_norm_case(rows, hidden_size):
    def run_torch(x, weight):
        return functional.rms_norm(x, (hidden_size,), weight, 1e-6)

    return build_gradient_calls(
        T.rms_norm,
        run_torch,
        make_random_array(rows, hidden_size),
        make_random_array(rows, hidden_size),
        make_random_array(hidden_size),
    )


def build_rope_case(tokens, head_count, size):
    """PyTorch is given its cosines and sines precomputed; ropewalk computes them from the positions in each call."""
    angles = np.tile(np.arange(tokens)[:, None, None] * 1e4 ** (-np.arange(0, size, 2) / size), 2)
    cosines, sines = (torch.tensor(function(angles), dtype=torch.float32) for function in (np.cos, np.sin))
    positions = T.arange(tokens)

    def run_torch(x):
        low, high = x.chunk(2, dim=-1)
        return x * cosines + torch.cat([-high, low], dim=-1) * sines

    dy = make_random_array(tokens, head_count, size)
    x = make_random_array(tokens, head_count, size)
    return build_gradient_calls(lambda x: T.rope(x, positions, T.Rope()), run_torch, dy, x)


def build_matmul_case(rows, depth, columns, transposed=False):
    a = make_random_array(rows, depth)
    b = make_random_array(columns, depth) if transposed else make_random_array(depth, columns)

    def multiply_matrices(a, b):
        return a @ (b.T if transposed else b)

    compiled = T.compile(multiply_matrices)
    arrays = (T.array(a), T.array(b))
    np.testing.assert_allclose(compiled(*arrays).numpy(), multiply_matrices(a, b), atol=1e-2)
    return lambda: compiled(*arrays), lambda: multiply_matrices(a, b)


def build_training_calls(model, torch_model, compute_logits, inputs, labels):
    """Return two functions that each take a step of AdamW on cross-entropy, and read the loss."""
    trainer = optim.Trainer(model, "cross_entropy", optim.AdamW())
    optimizer = torch.optim.AdamW(torch_model.parameters())
    x = torch.tensor(inputs)
    y = torch.tensor(labels).ravel()

    def run_torch():
        optimizer.zero_grad()
        loss = functional.cross_entropy(compute_logits(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: trainer.train(inputs, labels).loss, run_torch


def build_classifier_case(batch_size, inputs, hidden):
    model = nn.Sequential(nn.Linear(inputs, hidden), T.relu, nn.Linear(hidden, 10))
    torch_model = torch.nn.Sequential(torch.nn.Linear(inputs, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 10))
    return build_training_calls(
        model, torch_model, torch_model, make_random_array(batch_size, inputs), _rng.integers(10, size=batch_size)
    )


def build_transformer_case(batch_size, length, layer_count, hidden_size):
    """Gemma 3's architecture, with heads of 32 and a vocabulary of bytes. PyTorch's is the one in transformers."""
    import transformers

    sizes = {
        "block_count": layer_count,
        "context_length": length,
        "embedding_length": hidden_size,
        "feed_forward_length": 4 * hidden_size,
    }
    sizes |= {"attention.head_count": hidden_size // 32, "attention.key_length": 32}
    model = LanguageModel({"general.architecture": "gemma3"} | {f"gemma3.{key}": sizes[key] for key in sizes}, 256)
    config = transformers.Gemma3TextConfig(
        vocab_size=256,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=hidden_size // 32,
        num_key_value_heads=hidden_size // 32,
        head_dim=32,
        layer_types=["full_attention"] * layer_count,
    )
    torch_model = transformers.Gemma3ForCausalLM(config)
    tokens = _rng.integers(256, size=(2, batch_size, length))
    return build_training_calls(model, torch_model, lambda x: torch_model(x, use_cache=False).logits, *tokens)


CASES = [
    ("Classifier, a training step", "PyTorch", build_classifier_case, [(32, 64, 128), (256, 784, 512)]),
    ("Transformer, a training step", "PyTorch", build_transformer_case, [(8, 64, 2, 64), (8, 256, 4, 256)]),
    ("RMSNorm, forward and backward", "PyTorch", build_rms_norm_case, [(32, 256), (512, 1024), (4096, 4096)]),
    ("RoPE, forward and backward", "PyTorch", build_rope_case, [(32, 4, 64), (512, 8, 64), (4096, 32, 128)]),
    ("a @ b", "NumPy", build_matmul_case, [(64, 64, 64), (256, 256, 256), (1000, 777, 1234), (2048, 2048, 2048)]),
    (
        "a @ b.T",
        "NumPy",
        lambda *sizes: build_matmul_case(*sizes, transposed=True),
        [(256, 256, 256), (2048, 2048, 2048)],
    ),
]


def measure_seconds_per_call(call):
    time.sleep(_SETTLE_SECONDS)
    call()
    call_count = 0
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < _ROUND_SECONDS:
        call()
        call_count += 1
    return elapsed / call_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the cases whose name contains this text")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(get_usable_core_count())
    print(
        f"PyTorch {torch.__version__}; NumPy {np.__version__}; threads: {get_usable_core_count()}; turns: {args.turns}"
    )
    print_header(["Work", "Sizes", "Peer"], ["ropewalk, ms", "Peer, ms", "Ratio"])
    for name, baseline_name, build_case, shapes in CASES:
        for sizes in shapes if args.only in name else ():
            functions = build_case(*sizes)
            rounds = [[measure_seconds_per_call(call) for call in functions] for _ in range(args.turns)]
            times = (f"{1000 * median(samples):.3g}" for samples in zip(*rounds, strict=True))
            ratio = median(baseline_seconds / ropewalk_seconds for ropewalk_seconds, baseline_seconds in rounds)
            print_row(name, " × ".join(map(str, sizes)), baseline_name, *times, f"{ratio:.2f}x")


if __name__ == "__main__":
    main()
