"""A Jinja environment, configured as in transformers, for templates from untrusted model files.

Jinja's sandbox blocks access to Python's internals, but does not limit time or memory. Here every loop iteration, call
and new value is also charged to a budget. That stops runaway templates; it is not a security boundary.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NoReturn

from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ropewalk.errors import Error, InputError
from ropewalk.text.chat import budget

_MAX_SOURCE_LENGTH = 1 << 18
_MAX_LEXER_TOKENS = 20_000  # Jinja's compiler cannot be interrupted, and its time is quadratic in the token count


def compile_template(source: str, error_type: type[Error]) -> Callable[..., str]:
    """Return a function that renders `source` with its keyword arguments as variables.

    A template that fails raises `error_type`. One that rejects its input with `raise_exception` raises InputError.
    """

    def run_with_budget(function: Callable[[], Any], variables: Any = None) -> Any:
        try:
            budget.reset_budget(variables)
            return function()
        except Error:
            raise
        except Exception as error:  # a template can cause any Python exception
            message = f"The chat template failed ({type(error).__name__}: {error}). Pass another chat_template."
            raise error_type(message) from error

    if len(source) > _MAX_SOURCE_LENGTH:
        raise error_type(f"The chat template has {len(source)} characters; at most {_MAX_SOURCE_LENGTH} are allowed.")
    environment = _MeteredEnvironment()
    template = run_with_budget(lambda: environment.from_string(_MeteringTransformer().visit(environment.parse(source))))
    return lambda **variables: run_with_budget(lambda: template.render(variables), variables)


def _add_metering(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the filter or global `function` so that its cost is checked and its result is charged."""
    subject_index = int(hasattr(function, "jinja_pass_arg"))  # some filters take Jinja's state before their input

    @wraps(function)
    def call_metered(*args: Any, **kwargs: Any) -> Any:
        arguments = _check_arguments("%" if name == "format" else name, args[subject_index:], kwargs)
        if name in ("sum", "unique"):  # each item can cost as much as all previous items
            arguments[0] = budget.charge_items(arguments[0])
        result = function(*args[:subject_index], *arguments, **kwargs)
        return budget.charge_items(result) if isinstance(result, Iterator) else budget.charge_value(result)

    return call_metered


def _check_arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return `args` if the call is within the budget. Iterators passed to `join` become lists, to measure them."""
    arguments = [list(value) if name == "join" and isinstance(value, Iterator) else value for value in args]
    keyword_values = map(kwargs.get, sorted(kwargs, reverse=True))  # for `replace`: `old`, then `new`
    budget.check_call_cost(name, [*arguments, *keyword_values])
    return arguments


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"The chat template rejects these messages: {message}")


def _encode_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Unlike Jinja's, it neither sorts keys nor escapes HTML."""
    if not options:  # the result is proportional to `value`, so the faster encoder that cannot be stopped is safe
        budget.charge_value(value)
        return json.dumps(value, ensure_ascii=ensure_ascii)
    budget.check_call_cost("indent", ["", *options.values()])
    return budget.join_chunks(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


def _charge_shallow(value: Any) -> Any:
    """Charge for `value` without its items, which a slice shares with its source."""
    budget.charge_size(len(value) if isinstance(value, str) else sys.getsizeof(value))
    return value


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        """Omit the attributes, which may have grown since the lists that contain this namespace were charged."""
        return "<Namespace>"


class _TemplateExtension(Extension):
    """Limits the lexer's token count, and renders `{% generation %}` (a training annotation) as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for index, token in enumerate(stream):
            if index == _MAX_LEXER_TOKENS:
                raise SecurityError(f"it has over {_MAX_LEXER_TOKENS:,} Jinja tokens")
            yield token


class _MeteringTransformer(NodeTransformer):
    """Meters what the sandbox has no hook for: loop iterations, container literals, `~`, slices and comparisons."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._apply_filter("charge items", node.iter)
        elif isinstance(node, nodes.Concat):
            node.nodes = [self._apply_filter("charge value", operand) for operand in node.nodes]
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load":
            return self._apply_filter("charge value", node)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if isinstance(node, nodes.Concat | nodes.Compare | nodes.Test) or is_slice:
            return self._apply_filter("charge shallow", node)
        return node

    @staticmethod
    def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=node.environment)


class _MeteredEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%", "//"})
    concat = staticmethod(budget.join_chunks)

    def __init__(self) -> None:
        extensions = [loopcontrols, _TemplateExtension]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = _add_metering("strftime_now", time.strftime)
        self.globals["namespace"] = _OpaqueNamespace
        filters = {**self.filters, "tojson": _encode_json}
        self.filters = {name: _add_metering(name, function) for name, function in filters.items()}
        # Jinja does not constant-fold a filter that takes the context.
        self.filters["charge value"] = pass_context(lambda _, value: budget.charge_value(value))
        self.filters["charge items"] = pass_context(lambda _, values: budget.charge_items(values))
        self.filters["charge shallow"] = pass_context(lambda _, value: _charge_shallow(value))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        receiver = getattr(method, "__self__", None)
        _, *arguments = _check_arguments(getattr(method, "__name__", ""), (receiver, *args), kwargs)
        return budget.charge_value(super().call(context, function, *arguments, **kwargs))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        budget.charge_size()  # checks the timeout: `select` may test any number of items before it yields one
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            budget.check_integer_bits(left.bit_length() * (right if operator == "**" else 1) + right.bit_length())
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            repeat_count, sequence = (left, right) if isinstance(left, int) else (right, left)
            budget.charge_size(abs(repeat_count) * budget.estimate_size(sequence))
        else:
            budget.check_call_cost(operator, [left, right])
        return budget.charge_value(super().call_binop(context, operator, left, right))
