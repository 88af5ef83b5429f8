"""Runs a checkpoint's Jinja, which nobody has vouched for, within bounds on its time and memory.

The template is rewritten so that each loop, operator, call and filter reports to a `Meter`. Those hooks take the
context, which also keeps Jinja from working them out while it compiles.
"""

import json
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from types import BuiltinMethodType, GeneratorType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ovserve.chat import growth
from ovserve.chat.meter import ITEM_BYTES, LimitError, Meter
from ovserve.errors import ModelError, RequestError

MAX_SOURCE_CHARACTERS = 256 << 10
_SHORT_CHARACTERS = 16 << 10
_METER: ContextVar[Meter] = ContextVar("meter")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES = {
    LoopContext: {"index", "index0", "first", "last", "previtem", "nextitem", "length"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"},
    dict: {"get", "items", "keys", "values"},
}
# Filters that make nothing, and take no time.
_BRIEF = ("length", "count", "default", "d", "first", "last")
# What a template's own mistake can raise.
_FAULTS = (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError, RecursionError)


class SandboxedTemplate:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise ModelError(f"A chat template may have {MAX_SOURCE_CHARACTERS:,} characters, not {len(source):,}.")
        environment = _Environment()
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment), variables)
        except (jinja2.TemplateSyntaxError, SyntaxError, ValueError, RecursionError) as error:
            raise ModelError(f"The chat template is not valid Jinja: {error}.") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        token = _METER.set(meter := Meter(variables))
        try:
            return self._template.render(variables)
        except LimitError as error:
            raise RequestError(f"The model's chat template was stopped, as {error}.", "messages") from None
        except _FAULTS as error:
            reason = str(error)[:1000]
            raise RequestError(f"The model's chat template refused the messages: {reason}", "messages") from error
        finally:
            _METER.reset(token)
            meter.close()


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters["tojson"] = _to_json
        self.filters = {name: own if name in _BRIEF else _metered(name, own) for name, own in self.filters.items()}
        self.filters |= _HOOKS
        # On a text, these would be its `%`.
        self.tests |= {name: _on_numbers(self.tests[name]) for name in ("odd", "even", "divisibleby")}
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": raise_exception, "strftime_now": strftime_now, "namespace": namespace}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The commonest cases, found without an exception. That pays for the metering."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and attribute[:1] != "_":
            with suppress(AttributeError):
                if not callable(value := getattr(obj, attribute)):
                    return value
        return super().getattr(obj, attribute)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if not (wrapper := super().wrap_str_format(value)):
            return None
        return lambda *given, **named: _run("format", wrapper, value.__self__, given, named)

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        named.pop("_loop_vars", None)  # these are for a function that takes the context, and there is none
        named.pop("_block_vars", None)
        if type(function) is Macro:  # which ticks, and whose text is kept as it is joined
            return function(context.eval_ctx, *given, **named)
        if type(function) is not BuiltinMethodType and not self.is_safe_callable(function):
            raise jinja2.exceptions.SecurityError(f"{function!r} is not safely callable")
        if (name := getattr(function, "__name__", None)) in growth.GROWING:
            return _run(name, function, getattr(function, "__self__", None), given, named)
        (meter := _METER.get()).tick()
        if type(function) is BuiltinMethodType:
            return meter.keep(function(*given, **named))
        return meter.keep(context.call(function, *given, **named))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        return _concatenated(pieces if isinstance(pieces, list) else list(pieces))


def _concatenated(pieces: Sequence[str]) -> str:
    meter = _METER.get()
    if (size := sum(map(len, pieces))) > _SHORT_CHARACTERS:
        meter.expect(size * (1 if all(map(str.isascii, pieces)) else 4))
    joined: str = meter.keep("".join(pieces))
    return joined


def _run(name: str, function: Callable[..., Any], subject: Any, given: Iterable[Any], named: dict[str, Any]) -> Any:
    (meter := _METER.get()).tick()
    given = [_listed(each) for each in given] if name in growth.CONSUMING else given
    meter.expect(growth.of_call(meter, name, subject, [*given, *named.values()]))
    return meter.keep(function(*given, **named))


def _listed(value: Any) -> Any:
    return list(_each(value)) if isinstance(value, Iterator) else value


def _each(items: Iterator[Any]) -> Iterator[Any]:
    """What a filter's generator yields is made by the template too, as the lists of `batch` are."""
    meter = _METER.get()
    for item in items:
        meter.written += 1
        meter.tick()
        yield meter.keep(item)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)
    grows, consumes = name in growth.GROWING, name in growth.CONSUMING

    @jinja2.pass_context
    def metered(context: Context, value: Any, /, *given: Any, **named: Any) -> Any:
        meter = _METER.get()
        if name == "trim" and type(value) is str and not (given or named):
            return meter.keep(value.strip())
        meter.tick()
        if grows:
            value = _listed(value) if consumes else value
            meter.expect(growth.of_call(meter, name, value, [*given, *named.values()]))
        if wants is None:
            result = function(value, *given, **named)
        else:
            first = (
                context if wants == "context" else context.eval_ctx if wants == "eval_context" else context.environment
            )
            result = function(first, value, *given, **named)
        return meter.keep(_each(result) if type(result) is GeneratorType else result)

    return metered


def _on_numbers(test: Any) -> Callable[..., bool]:
    return lambda value, *given: not isinstance(value, str | bytes) and test(value, *given)


@jinja2.pass_context
def _tick(_context: Context, value: Any, pieces: int = 0) -> Any:
    meter = _METER.get()
    meter.written += pieces
    if time.monotonic() > meter.check_at:
        meter.check_time()
    return value


@jinja2.pass_context
def _keep(_context: Context, value: Any) -> Any:
    return _METER.get().keep(value)


@jinja2.pass_context
def _text(_context: Context, value: Any) -> Any:
    if isinstance(value, str):
        return value
    (meter := _METER.get()).expect(growth.written(meter, value))
    return meter.keep(str(value))


@jinja2.pass_context
def _add(_context: Context, *terms: Any) -> Any:
    for term in terms:
        if type(term) is not str:
            break
    else:
        return _concatenated(terms)
    meter, (total, *others) = _METER.get(), terms
    for term in others:
        weight = meter.weigh(total) + meter.weigh(term)
        total = meter.keep(total + term, weight if isinstance(total, list | tuple) else None)
    return total


@jinja2.pass_context
def _join(context: Context, *terms: Any) -> Any:
    return _concatenated([term if type(term) is str else _text(context, term) for term in terms])


@jinja2.pass_context
def _part(_context: Context, value: Any) -> Any:
    return _METER.get().keep_part(value)


@jinja2.pass_context
def _spread(_context: Context, items: Any) -> Any:
    (meter := _METER.get()).expect(2 * ITEM_BYTES * len(items := _listed(items)))
    return meter.keep(items)


def _operator(apply: Callable[[Any, Any], Any], estimate: Callable[[Meter, Any, Any], int]) -> Callable[..., Any]:
    @jinja2.pass_context
    def hook(_context: Context, left: Any, right: Any) -> Any:
        (meter := _METER.get()).expect(estimate(meter, left, right))
        return meter.keep(apply(left, right))

    return hook


# No template can spell these names.
_HOOKS: dict[str, Callable[..., Any]] = {
    **{f" {hook.__name__}": hook for hook in (_tick, _keep, _text, _add, _join, _part, _spread)},
    " *": _operator(operator.mul, growth.of_product),
    " **": _operator(operator.pow, growth.of_power),
    " %": _operator(operator.mod, growth.of_remainder),
}


def _hooked(name: str, first: nodes.Node, *others: nodes.Node) -> nodes.Filter:
    return nodes.Filter(first, f" {name}", list(others), [], None, None, lineno=first.lineno)


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *_given: Any, **_named: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _hooked("_spread", node.dyn_args)
        match node:
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                pieces = sum(len(output.nodes) for output in node.find_all(nodes.Output))
                tick = _hooked("_tick", nodes.Const(True, lineno=node.lineno), nodes.Const(pieces))
                node.body.insert(0, nodes.ExprStmt(tick, lineno=node.lineno))
                if isinstance(node, nodes.For) and node.test:
                    node.test = _hooked("_tick", node.test)
            case nodes.Output():
                node.nodes = [each if _is_text(each) else _hooked("_text", each) for each in node.nodes]
            case nodes.Add(left=nodes.Filter(name=" _add") as chain):
                chain.args.append(node.right)
                return chain
            case nodes.Add():
                return _hooked("_add", node.left, node.right)
            case nodes.Concat():
                return _hooked("_join", *node.nodes)
            case nodes.Mul() | nodes.Pow() | nodes.Mod():
                return _hooked(node.operator, node.left, node.right)
            case nodes.Compare() if not all(_is_brief(node, operand) for operand in node.ops):
                return _hooked("_tick", node)
            case nodes.Test() if node.args or node.name in ("lower", "upper"):
                return _hooked("_tick", node)
            case nodes.Sub() if not isinstance(node.right, nodes.Const):  # as of two sets
                return _hooked("_keep", node)
            case nodes.Dict() | nodes.List() | nodes.Tuple(ctx="load"):
                return _hooked("_keep", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _hooked("_part", node)
            case nodes.Name(name="varargs" | "kwargs", ctx="load"):
                return _hooked("_keep", node)
        return node


def _is_text(node: nodes.Node | None) -> bool:
    """Whether it is sure to need no conversion."""
    if isinstance(node, nodes.Filter):
        return node.name in (" _join", "tojson", "trim", "string") or (node.name == " _add" and _is_text(node.node))
    return isinstance(node, nodes.TemplateData | nodes.Const)


def _is_brief(comparison: nodes.Compare, operand: nodes.Operand) -> bool:
    return len(comparison.ops) == 1 and "in" not in operand.op and isinstance(operand.expr, nodes.Const)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """It can change after it has been weighed, so what it holds isn't written out."""
        return "<Namespace>"


def namespace(*given: Any, **named: Any) -> Namespace:
    return _Namespace(*given, **named)


def raise_exception(message: Any) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which isn't what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
