"""Functions as tools, and checking a model's arguments before a tool runs."""

import functools
import inspect
import json
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

from ._parsing.backslashes import lost_backslash
from ._parsing.fitting import fit
from ._parsing.json_schema import describe_errors, schema_checker, sendable
from ._util.checks import check_number
from ._util.frozen import plain
from .types import Tool

F = TypeVar("F", bound=Callable[..., Any])

ToolLike: TypeAlias = Tool | Callable[..., Any]
"""A `Tool`, or a sync or async function with type hints."""

_OPTIONS = "_executionkit_tool"


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = 30.0,
    idempotent: bool = False,
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = 30.0,
    idempotent: bool = False,
) -> F | Callable[[F], F]:
    """Set the options that a function or method has as a tool. It stays an ordinary function.

    A string in `Annotated[str, "..."]` describes its parameter to the model, as `Args:` does. The
    model's arguments get the same small corrections as typed output, and arrive as the hinted
    types. If the tool returns an iterator, the model is sent a list of at most 100,000 items.

    Args:
        function: The function, when used as a bare `@tool`.
        name: Replaces the function's name.
        description: Replaces its docstring.
        timeout: Seconds allowed for one call, or `None` for no limit.
        idempotent: Whether it is safe to run twice. If not, a call that may have run, as after a
            timeout or a crash, is not made again.
    """
    check_number("timeout", timeout, optional=True, exclusive=True)
    options = {"name": name, "description": description, "timeout": timeout}

    def mark(function: F) -> F:
        if not inspect.isfunction(function):  # A bound method, for one, takes no attributes.
            function = typing.cast(F, functools.partial(function))
        setattr(function, _OPTIONS, {**options, "idempotent": idempotent})
        return function

    return mark if function is None else mark(function)


class CheckedTool(NamedTuple):
    """A tool, and what turns a model's arguments into its keywords or raises `ValueError`."""

    tool: Tool
    read_arguments: Callable[[Mapping[str, Any]], dict[str, Any]]

    def fit_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A model's arguments without their slips of form. This too may raise `ValueError`."""
        fitted: dict[str, Any] = fit(plain(arguments), self.tool.parameters)
        if fault := lost_backslash(json.dumps(fitted, ensure_ascii=False, default=str)):
            raise ValueError(fault)
        return fitted


class _FromHint(str):
    """A parameter's description from `Annotated`, which 0.1.0 did not send.

    Attributes:
        earlier: What that release sent in its place, if anything.
    """

    earlier: str | None = None


def earlier_schema(schema: Any) -> Any:
    """A tool's schema as 0.1.0 wrote it, which is how a journal may know a request."""
    if not isinstance(schema, dict):
        return schema
    kept = {name: earlier_schema(part) for name, part in schema.items()}
    if isinstance(text := kept.get("description"), _FromHint):
        del kept["description"]
        kept |= {"description": text.earlier} if text.earlier else {}
    return kept


def check_tool(given: ToolLike) -> CheckedTool:
    if not isinstance(given, Tool):
        return _from_function(given)
    check = _checker(given.name, json.dumps(plain(given.parameters), default=str))

    def read_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
        keywords: dict[str, Any] = plain(arguments)
        check(keywords)
        return keywords

    return CheckedTool(given, read_arguments)


@functools.lru_cache(4096)  # Checking a schema takes a millisecond, and every loop has the same.
def _checker(name: str, schema: str) -> Callable[[Any], None]:
    return schema_checker(json.loads(schema), f"The parameters of tool {name!r}")


def tool_schema(given: ToolLike) -> dict[str, Any]:
    return (given if isinstance(given, Tool) else _from_function(given).tool).to_schema()


class _Description(NamedTuple):
    """What a function's signature and docstring say. Working it out takes a millisecond."""

    text: str
    parameters: dict[str, Any]
    read_arguments: Callable[[Mapping[str, Any]], dict[str, Any]]


_DESCRIPTIONS: weakref.WeakKeyDictionary[object, dict[object, _Description]]
_DESCRIPTIONS = weakref.WeakKeyDictionary()


def _from_function(function: Callable[..., Any]) -> CheckedTool:
    if not callable(function):
        raise TypeError(f"A tool must be a Tool or a function, not {type(function).__name__}.")
    inner = getattr(function, "func", function)  # Through functools.partial.
    options = dict(getattr(function, _OPTIONS, None) or getattr(inner, _OPTIONS, {}))
    name = options.pop("name", None) or getattr(inner, "__name__", type(inner).__name__)
    source = getattr(inner, "__func__", inner)  # Through a bound method.
    known = _DESCRIPTIONS.setdefault(source, {}) if inspect.isfunction(source) else {}
    bound = len(getattr(function, "args", ())), *getattr(function, "keywords", ())
    if (form := (name, inner.__doc__, source is inner, bound)) not in known:
        known[form] = _describe(function, inner, name)
    text, parameters, read_arguments = known[form]
    description = options.pop("description", None) or text
    return CheckedTool(Tool(name, description, parameters, function, **options), read_arguments)


def _describe(function: Callable[..., Any], inner: Any, name: str) -> _Description:
    import docstring_parser
    import pydantic

    doc = docstring_parser.parse(inspect.getdoc(inner) or "")
    try:
        hints = _hints(function, inner)
        fields = _fields(function, hints)
        config = pydantic.ConfigDict(extra="forbid")
        model = pydantic.create_model(name, __config__=config, **fields)
        parameters = sendable(model.model_json_schema())
    except (NameError, TypeError, pydantic.PydanticUserError) as error:
        raise TypeError(
            f"{name} cannot be a tool: {str(error).splitlines()[0]}. Its parameters need names, "
            "and type hints that are importable and fit JSON; or describe it with Tool(...)."
        ) from error
    del parameters["title"]
    notes = {param.arg_name: param.description for param in doc.params if param.description}
    for key, schema in parameters["properties"].items():
        schema.pop("title", None)  # It repeats the name, and is paid for in every round.
        if "description" not in schema and (text := _text_in(hints[key])):
            schema["description"] = described = _FromHint(text)
            described.earlier = notes.get(key)
        elif key in notes:
            schema.setdefault("description", notes[key])

    def read_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            values = model.model_validate_json(json.dumps(plain(arguments)), by_name=True)
        except pydantic.ValidationError as error:
            problems = [(each["loc"], each["msg"]) for each in error.errors()]
            raise ValueError(describe_errors(problems)) from error
        return {key.partition("_")[2]: value for key, value in values}

    return _Description((doc.description or "").strip(), parameters, read_arguments)


def _hints(function: Callable[..., Any], inner: Any) -> dict[str, Any]:
    """The hints of the parameters that the model chooses. No other hint has to be resolvable."""
    bound = getattr(function, "keywords", {})  # The caller's, and not the model's, to choose.
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} is positional-only")
        is_variable = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        names += [] if name in bound or is_variable else [name]
    hinted = inner if inspect.isroutine(inner) else type(inner).__call__
    written = getattr(hinted, "__annotations__", {})
    needed = types.SimpleNamespace(
        __annotations__={name: written.get(name, Any) for name in names},
        __wrapped__=hinted,  # Its globals resolve the hints.
        __type_params__=getattr(hinted, "__type_params__", ()),
    )
    return typing.get_type_hints(needed, include_extras=True)


def _text_in(hint: Any) -> str | None:
    """The string in `Annotated[...]`, which may be inside a union or a `type` alias."""
    hint = getattr(hint, "__value__", hint)
    if (origin := typing.get_origin(hint)) not in (typing.Annotated, typing.Union, types.UnionType):
        return None
    parts = typing.get_args(hint)
    own = [each for each in parts if isinstance(each, str) and origin is typing.Annotated]
    return own[-1] if own else next(filter(None, map(_text_in, parts)), None)


def _fields(function: Callable[..., Any], hints: Mapping[str, Any]) -> dict[str, Any]:
    """Pydantic fields for the parameters, under aliases, since a model reserves some names."""
    import pydantic

    parameters, fields = inspect.signature(function).parameters, {}
    for index, (name, hint) in enumerate(hints.items()):
        default = parameters[name].default
        default = ... if default is inspect.Parameter.empty else default
        fields[f"p{index}_{name}"] = typing.Annotated[hint, pydantic.Field(alias=name)], default
    return fields
