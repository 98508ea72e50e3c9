"""`Array`, `Op` and operand validation. Every op is in the registry `OPS`, with its gradient beside its definition."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ropewalk.backends import graph
from ropewalk.backends.graph import FusionClass, Node, Shape, SymbolicDim
from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError

__all__ = ["Array", "array"]

type Operand = Array | float | NDArray[Any]
type Axes = int | Sequence[int] | None

BOOL = np.dtype(np.bool_)
FLOAT16 = np.dtype(np.float16)  # a storage type: it can only be cast, moved and rotated
FLOAT32 = np.dtype(np.float32)
FLOAT_DTYPES = (FLOAT32, np.dtype(np.float64))
DTYPES = (*FLOAT_DTYPES, FLOAT16, INDEX_DTYPE, BOOL)
_MAX_ELEMENTS = 2**40

OPS: dict[str, Op] = {}


class Op(graph.Op):
    """A registered op. Calling it applies it to operands that broadcast together; keywords are its parameters.

    The operands are promoted to one of `input_dtypes`. The result has that dtype, unless `output_dtype` is given.
    """

    def __init__(
        self,
        name: str,
        fusion_class: FusionClass = FusionClass.OPAQUE,
        definition: Callable[..., Array] | None = None,
        input_dtypes: Sequence[np.dtype] = FLOAT_DTYPES,
        output_dtype: np.dtype | None = None,
    ) -> None:
        super().__init__(name, fusion_class, definition)
        self._input_dtypes = input_dtypes
        self._output_dtype = output_dtype
        self.gradient_rule: Callable[..., Any] | None = None
        self.__doc__ = definition and definition.__doc__
        assert OPS.setdefault(name, self) is self, f"op name {name!r} must be unique: it is part of kernel cache keys"

    def __call__(self, *operands: Operand, **params: Hashable) -> Array:
        inputs = promote_operands(self.name, operands, self._input_dtypes)
        shape = broadcast_shapes(*[operand.shape for operand in inputs])
        return self.make_node(inputs, shape, self._output_dtype or inputs[0].dtype, **params)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_op, (self.name,)

    def make_node(self, inputs: Sequence[Array], shape: Shape, dtype: np.dtype, /, **params: Hashable) -> Array:
        """Return a node of this op, without promotion or validation."""
        return Array(self, tuple(inputs), shape, dtype, tuple(params.items()))

    def register_gradient(self, rule: Callable[..., Any]) -> None:
        """Set the gradient rule: `rule(dy, y, *inputs, **params)` returns one gradient, or one (or None) per input.

        Broadcast axes are summed afterwards. A composite without a rule is differentiated through its definition.
        """
        self.gradient_rule = rule


def _get_op(name: str) -> Op:
    return OPS[name]


def define_composite(fusion_class: FusionClass) -> Callable[[Callable[..., Array]], Op]:
    """Return a decorator that turns a function of other ops into a composite op of the same name."""
    return lambda definition: Op(definition.__name__.lstrip("_"), fusion_class, definition)


CONSTANT = Op("constant")


def make_constant(data: NDArray[Any]) -> Array:
    """Wrap `data` without copying. It must be C-contiguous and must not be modified afterwards."""
    return Array(CONSTANT, (), data.shape, data.dtype, (), data)


def array(values: Array | ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Return a constant with a copy of `values`. Python floats become float32, and all integers int32.

    Raises InputError if `values` is ragged, has an unsupported dtype, or has integers outside int32.
    """
    if isinstance(values, Array):
        return values if dtype is None else values.astype(dtype)
    if isinstance(values, list | tuple) and _contains_arrays(values):  # NumPy would evaluate them, losing the gradients
        if dtype is None:
            return tensor.stack(promote_operands("array", values, DTYPES))
        return tensor.stack([array(value, dtype) for value in values])
    try:
        data = np.array(values, dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"values cannot be converted to an array: {error}") from error
    if dtype is None and data.dtype == np.float64 and not hasattr(values, "dtype"):
        data = data.astype(np.float32)
    elif data.dtype.kind in "iu" and data.dtype != INDEX_DTYPE:
        if data.size and not -(2**31) <= data.min() <= data.max() < 2**31:
            raise InputError(f"Integers from {data.min()} to {data.max()} do not fit an array's int32.")
        data = data.astype(INDEX_DTYPE)
    normalize_dtype(data.dtype)
    return make_constant(data)


def _contains_arrays(values: Sequence[Any]) -> bool:
    types = set(map(type, values))
    is_nested = not types.isdisjoint((list, tuple))
    return Array in types or (
        is_nested and any(_contains_arrays(value) for value in values if isinstance(value, list | tuple))
    )


def normalize_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype` as one of DTYPES, with int64 mapped to int32. Raises InputError for any other."""
    with suppress(TypeError):
        if (numpy_dtype := np.dtype(dtype)) in (*DTYPES, np.int64):
            return INDEX_DTYPE if numpy_dtype.kind == "i" else numpy_dtype
    raise InputError(f"dtype must be one of {', '.join(map(str, DTYPES))}; not {dtype}.")


def promote_operands(
    name: str, operands: Sequence[Operand], allowed_dtypes: Sequence[np.dtype] = FLOAT_DTYPES
) -> list[Array]:
    """Return `operands` as arrays of one of `allowed_dtypes`, or raise an InputError that names `name`.

    Scalars and bool arrays take the dtype of the other operands, and integers combined with a float scalar become
    float32. There are no other conversions.
    """
    values = [value if isinstance(value, Array | int | float | np.number) else array(value) for value in operands]
    dtypes = {value.dtype for value in values if isinstance(value, Array)}
    if BOOL in allowed_dtypes and dtypes <= {BOOL} and all(isinstance(value, Array | bool) for value in values):
        return [array(value) for value in values]
    dtypes.discard(BOOL)
    has_float_scalar = not all(isinstance(value, Array | int | np.integer) for value in values)
    dtype = next(iter(dtypes), INDEX_DTYPE if INDEX_DTYPE in allowed_dtypes else FLOAT32)
    if has_float_scalar and dtype == INDEX_DTYPE:
        dtype = FLOAT32
    if len(dtypes) > 1 or dtype not in allowed_dtypes:
        actual = " and ".join(str(value.dtype) if isinstance(value, Array) else repr(value) for value in values)
        expected = ", ".join(map(str, allowed_dtypes))
        raise InputError(f"{name} needs a single dtype among {expected}; not {actual}. Use astype.")
    return [array(value, dtype) for value in values]


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Apply NumPy's broadcasting rule. A symbolic dimension matches only itself and 1, and must remain first."""
    distinct_shapes = {*shapes} - {()}
    if len(distinct_shapes) < 2:
        return next(iter(distinct_shapes), ())
    axis_sizes = [{size for size in sizes if size != 1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    shape = tuple(next(iter(sizes), 1) for sizes in reversed(axis_sizes))
    if any(len(sizes) > 1 for sizes in axis_sizes) or any(isinstance(size, SymbolicDim) for size in shape[1:]):
        raise InputError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast together.")
    return shape if shape in distinct_shapes else normalize_shape(shape)


def normalize_shape(shape: Any) -> Shape:
    """Return a size or a sequence of sizes as a tuple. Raises InputError if it is invalid or too large."""
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    symbolic_count = int(bool(sizes) and isinstance(sizes[0], SymbolicDim))
    static_sizes = sizes[symbolic_count:]
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in static_sizes):
        raise InputError(f"{shape!r} is not a shape: sizes must be non-negative integers.")
    if prod(map(int, static_sizes)) > _MAX_ELEMENTS:
        raise InputError(f"An array of shape {shape} is too large; the maximum is {_MAX_ELEMENTS:,} elements.")
    return (*sizes[:symbolic_count], *map(int, static_sizes))


def normalize_axis(axis: Any, rank: int) -> int:
    """Return `axis` as a non-negative index. Raises InputError if it is out of range for `rank` dimensions."""
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise InputError(f"Axis {axis!r} is out of range for an array of {rank} dimensions.")
    return int(axis) % rank


def normalize_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Return `axes` as distinct non-negative indices; None selects all. Raises InputError if they are invalid."""
    selected_axes = range(rank) if axes is None else axes if isinstance(axes, Sequence) else (axes,)
    result = tuple(normalize_axis(axis, rank) for axis in selected_axes)
    if len(set(result)) < len(result):
        raise InputError(f"Axes {axes} contain a repeated axis.")
    return result


def require_static_shape(name: str, *arrays: Array) -> None:
    """Raise an InputError that names the operation `name` if any of `arrays` has a symbolic dimension."""
    for operand in arrays:
        if operand.shape and isinstance(operand.shape[0], SymbolicDim):
            raise InputError(f"{name} needs a static shape, not {operand.shape}.")


def format_type(x: Node) -> str:
    """Return the dtype and shape, such as `float32[2, 3]`, for messages in which the values would be too long."""
    return f"{x.dtype}{list(x.shape)}"


def _make_method(name: str, reflected: bool = False) -> Callable[..., Array]:
    """Return the function `ropewalk.tensor.<name>` as a method. It is resolved lazily, since it is defined later."""
    if reflected:
        return lambda self, other: getattr(tensor, name)(other, self)
    return lambda self, *args, **kwargs: getattr(tensor, name)(self, *args, **kwargs)


class Array(Node):
    """An immutable, lazily evaluated array. Its first dimension may be a `SymbolicDim`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that NumPy arrays and scalars defer to the operators below
    __hash__ = Node.__hash__

    __add__, __radd__ = _make_method("add"), _make_method("add", reflected=True)
    __sub__, __rsub__ = _make_method("subtract"), _make_method("subtract", reflected=True)
    __mul__, __rmul__ = _make_method("multiply"), _make_method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _make_method("divide"), _make_method("divide", reflected=True)
    __pow__, __rpow__ = _make_method("power"), _make_method("power", reflected=True)
    __matmul__, __rmatmul__ = _make_method("matmul"), _make_method("matmul", reflected=True)
    __lt__, __gt__ = _make_method("less"), _make_method("less", reflected=True)
    __le__, __ge__ = _make_method("less_equal"), _make_method("less_equal", reflected=True)
    __eq__, __ne__ = _make_method("equal"), _make_method("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _make_method("logical_and")
    __or__ = __ror__ = _make_method("logical_or")
    __invert__ = _make_method("logical_not")
    __neg__ = _make_method("negative")
    __abs__ = _make_method("abs")
    __getitem__ = _make_method("index")
    astype = _make_method("astype")
    squeeze = _make_method("squeeze")
    swapaxes = _make_method("swapaxes")
    sum = _make_method("sum")
    mean = _make_method("mean")
    var = _make_method("var")
    max = _make_method("max")
    min = _make_method("min")
    argmax = _make_method("argmax")
    argmin = _make_method("argmin")
    any = _make_method("any")
    all = _make_method("all")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        require_static_shape("size", self)
        return prod(self.shape)

    @property
    def T(self) -> Array:
        return tensor.transpose(self)

    def reshape(self, *shape: Any) -> Array:
        """Return the array with `shape`, given as one sequence or as separate sizes."""
        return tensor.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        """Permute the axes, given as one sequence or separately. With none given, reverse them."""
        return tensor.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Array:
        """Return the elements as one dimension, in row-major order."""
        return tensor.reshape(self, -1)

    def numpy(self) -> NDArray[Any]:
        """Evaluate the array and return a NumPy array that the caller owns."""
        return self.data.copy() if self.op is CONSTANT else tensor.evaluation.compute_values([self])[0]

    def item(self) -> Any:
        """Evaluate the array and return its only element. Raises InputError if its size is not 1."""
        if self.size != 1:
            raise InputError(f"An array of shape {self.shape} cannot be converted to a scalar; its size must be 1.")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Evaluate the array and return nested Python lists."""
        return self.numpy().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __len__(self) -> int:
        require_static_shape("len", self)
        return self.shape[normalize_axis(0, self.ndim)]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __copy__(self) -> Array:
        return self

    def __deepcopy__(self, _: object) -> Array:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return array, (self.numpy(),)

    def __str__(self) -> str:
        """Evaluate the array if that is possible. `repr` never evaluates."""
        with suppress(InputError):
            return repr(make_constant(self.numpy()))
        return repr(self)

    def __repr__(self) -> str:
        if self.op is CONSTANT:
            return f"Array({np.array2string(self.data, separator=', ', prefix='Array(')}, {self.dtype})"
        return f"Array({self.op.name}, {format_type(self)})"


from ropewalk import tensor  # noqa: E402
