"""Collects a call of every kernel for any target, from graphs that are lowered but never run."""

from functools import partial
from itertools import chain

import numpy as np

from ropewalk import tensor as T
from ropewalk.backends.cpu import dispatch_loop, target_selection
from ropewalk.backends.cpu.backend import CpuBackend
from ropewalk.backends.cpu.kernel_selection import build_stages
from ropewalk.backends.cpu.lowering import lower_graph
from ropewalk.backends.interface import PageShape
from ropewalk.formats.expert_layout import stack_tensors
from ropewalk.formats.quant_types import TYPES
from support.stored_matrices import RandomMatrix

TOKENS = T.SymbolicDim("tokens", 512)
WRITABLE_TYPES = ["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


class KernelCallCollector(CpuBackend):
    """A back end for `target` that appends each kernel call to `calls` instead of running it."""

    def __init__(self, target):
        super().__init__(threads=1)
        self.target = target
        self.calls = []

    def _run_call(self, call):
        call.label += " exact" * self.exact
        self.calls.append(call)

    def add_graph(self, *outputs):
        for call in chain(*build_stages(lower_graph(self.target, outputs, self.exact), 1)):
            self._run_call(call)

    def make_matrix(self, type_name, for_top_k=False):
        return RandomMatrix(type_name, 64, 256).store_on(self, for_top_k)

    def add_linear(self, type_name):
        self.add_graph(T.linear(T.placeholder((TOKENS, 256)), self.make_matrix(type_name)))

    def add_linear_gradient(self, type_name):
        matrix = self.make_matrix(type_name)
        self.add_graph(T.grad(lambda x: T.linear(x, matrix).sum())(T.placeholder((9, 256))))

    def add_lookup(self, type_name):
        self.add_graph(T.lookup(self.make_matrix(type_name), T.placeholder((TOKENS,), np.int32)))

    def add_fused_layer(self):
        """Add fused matmuls with a LoRA adapter, and a top-k output matmul."""
        x = T.rms_norm(T.placeholder((TOKENS, 256)))
        top_k = T.placeholder((TOKENS,), np.int32)
        adapter = T.placeholder((8, 256)), T.placeholder((8, 64))
        gate = T.linear(x, self.make_matrix("Q4_K"), low_rank=adapter)
        self.add_graph(T.gelu_tanh(gate) * T.linear(x, self.make_matrix("Q5_0")))
        logits = T.linear(x, self.make_matrix("Q8_0", for_top_k=True), top_k=top_k)
        self.add_graph(T.select_top_k(logits, top_k, 128))

    def add_experts(self, type_name):
        """Add a routed matmul with a bias and an adapter, and its gradients."""
        matrix = RandomMatrix(type_name, 3 * 40, 256).tensor
        stacked = stack_tensors([matrix.slice_rows(40 * expert, 40 * expert + 40) for expert in range(3)])
        matrices = T.wrap_storage(self.store_matrix(stacked), stacked.shape)
        expert_ids = T.placeholder((9, 2), np.int32)

        def compute_loss(x, *adapter):
            return T.sum_experts(T.expert_linear(x, matrices, expert_ids, bias=T.ones((3, 40)), low_rank=adapter)).sum()

        inputs = map(T.placeholder, [(9, 256), (3, 4, 256), (3, 4, 40)])
        loss, gradients = T.value_and_grad(compute_loss, (0, 1, 2))(*inputs)
        self.add_graph(loss, *gradients)

    def add_paged_attention(self, group_size=4, head_size=72):
        pages = T.wrap_storage(self.reserve_pages(PageShape(1, 1, head_size), 1))
        page_table = T.placeholder((4,), np.int32)
        qkv = [T.placeholder((TOKENS, head_count, head_size)) for head_count in (group_size, 1, 1)]
        slots = T.SlotMapping(*(T.placeholder((TOKENS,), np.int32) for _ in range(2)))
        kv_write = T.store_kv(qkv[1], qkv[2], pages, page_table, slots, layer=0)
        self.add_graph(T.attend_paged(qkv[0], kv_write, slots, scale=0.1, sinks=T.placeholder((group_size,))))
        self.add_graph(*T.load_kv(pages, page_table, slots, 0))

    def add_recurrent_ops(self):
        slots = T.wrap_storage(self.reserve_slots(1 << 16, 1))
        state = T.RecurrentState(slots, 0, T.placeholder((2, 5), np.int32), T.placeholder((TOKENS,), np.int32))
        self.add_graph(T.convolve_causal(T.placeholder((TOKENS, 40)), T.placeholder((4, 40)), state))
        heads, gates = T.placeholder((TOKENS, 2, 72)), T.placeholder((TOKENS, 2))
        self.add_graph(T.apply_delta_rule(heads, heads, heads, gates, gates, state))
        gates, positions = T.placeholder((9, 2)), T.arange(9)
        loss = T.value_and_grad(lambda x: T.apply_delta_rule(x, x, x, gates, gates, positions).sum())
        self.add_graph(*loss(T.placeholder((9, 2, 72))))

    def add_sparse_attention(self):
        x, keys, indices = T.placeholder((9, 1, 72)), T.placeholder((9, 72)), T.arange(9)
        slots = T.SlotMapping(indices, indices)
        sizes = {"block_size": 4, "max_block_count": 2}
        key_pages = T.wrap_storage(self.reserve_slots(32 * 72, 1))
        blocks = T.select_paged_blocks(
            x, keys, key_pages, indices, query_slots=slots, key_slots=slots, layer=0, **sizes
        )
        kv_write = T.store_kv(x, x, T.wrap_storage(self.reserve_pages(PageShape(1, 1, 72), 1)), indices, slots, layer=0)
        self.add_graph(T.attend_paged_blocks(x, kv_write, slots, blocks, block_size=4, scale=0.1))
        attend = partial(T.attend_packed_blocks, starts=indices, query_indices=indices, scale=0.1, **sizes)
        self.add_graph(T.grad(lambda y: attend(y, y, y, x, keys).sum())(x))

    def add_array_ops(self, dtype):
        x = T.placeholder((70, 70), dtype)
        indices = T.placeholder((5,), np.int32)
        self.add_graph(x @ x, x.T @ x.T, x.T + x, x.sum(axis=0), T.softmax(x), x.argmax(axis=1))
        for function in (T.exp, T.log, T.erfc, T.tanh, T.sin, T.cos, T.sqrt):
            self.add_graph(function(x))
        self.add_graph(*(x.astype(other).astype(dtype) for other in (np.float16, np.int32, np.bool_)))
        self.add_graph(*T.value_and_grad(lambda x: T.square(T.lookup(x, indices)).sum())(x))
        self.add_graph(T.rope(T.placeholder((5, 2, 64), dtype), indices, T.Rope(mode="neox", dims=64, base=1e4)))
        qkv = [T.placeholder((70, 2, 72), dtype) for _ in range(3)]
        self.add_graph(*T.grad(lambda *qkv: T.attention(*qkv).sum(), argnums=(0, 1, 2))(*qkv))

    def add_all_kernels(self):
        for type_name in TYPES:
            self.add_linear(type_name)
            self.add_lookup(type_name)
        for exact in (True, False):
            self.exact = exact
            for type_name in ("F16", "Q8_0", "Q4_K", "IQ4_NL"):  # These kernels share their decoder with the lookup.
                self.add_linear(type_name)
                self.add_linear_gradient(type_name)
            self.add_fused_layer()
            self.add_experts("Q4_K")
            self.add_paged_attention()
        self.add_recurrent_ops()
        self.add_sparse_attention()
        for dtype in (np.float32, np.float64):
            self.add_array_ops(dtype)
        conversions = [*((type_name, "F32") for type_name in WRITABLE_TYPES), ("Q8_0", "F16"), ("F16", "BF16")]
        for target_name, source_name in conversions:
            self.encode_rows(TYPES[target_name], np.zeros((1, 1024), np.uint8), TYPES[source_name])

    def get_functions(self):
        """Return the (name, function body) of each distinct call so far."""
        functions = {}
        for call in self.calls:
            name = f"{call.kernel.__name__} {call.label}".strip()
            functions[call.description] = name, partial(call.trace_kernel, self.target)
        return functions.values()


def get_runtime_functions(target):
    """Return the (name, function body) of each native function that is not a kernel."""
    return [
        ("self_test", partial(target_selection.emit_self_test, target)),
        ("leader", lambda pool, *_: dispatch_loop.emit_leader(target, pool)),
        ("worker", lambda pool, thread, _: dispatch_loop.emit_worker(target, pool, thread)),
    ]
