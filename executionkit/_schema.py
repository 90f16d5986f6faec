"""Checking values against a JSON Schema, with no network."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ._frozen import plain

MAX_PROBLEMS = 10


def schema_checker(schema: Mapping[str, Any], title: str) -> Callable[[Any], None]:
    """A function that raises `ValueError`, in words for a model, if a value does not fit.

    Raises `ValueError` now, beginning with `title`, if the schema itself cannot be used.
    """
    import jsonschema
    import referencing.exceptions
    import referencing.jsonschema

    schema = plain(schema)
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    registry: referencing.Registry[Any] = referencing.Registry()  # It can retrieve nothing.
    try:
        kind.check_schema(schema)
        root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
        _resolve_all(root, registry.resolver_with_root(root))
    except jsonschema.SchemaError as error:
        raise ValueError(f"{title}: not a valid JSON Schema, since {error.message}.") from error
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(
            f"{title}: $ref {error.ref!r} points outside the schema, and nothing is ever "
            'fetched. Copy its target into "$defs".'
        ) from error
    validator = kind(schema, registry=registry)

    def check(value: Any) -> None:
        try:
            errors = list(itertools.islice(validator.iter_errors(value), MAX_PROBLEMS))
        except RecursionError:
            raise ValueError("the value is nested too deeply") from None
        if errors:
            raise ValueError(describe_errors((e.absolute_path, e.message) for e in errors))

    return check


def _resolve_all(resource: Any, resolver: Any) -> None:
    if isinstance(resource.contents, dict):
        for keyword in ("$ref", "$dynamicRef"):
            if keyword in resource.contents:
                resolver.lookup(resource.contents[keyword])
    for each in resource.subresources():
        _resolve_all(each, resolver.in_subresource(each))


def describe_errors(problems: Iterable[tuple[Sequence[str | int], str]]) -> str:
    """Join problems, each a path and a message, into one short line."""
    return "; ".join(
        f"{'.'.join(map(str, path))}: {message[:300]}" if path else message[:300]
        for path, message in itertools.islice(problems, MAX_PROBLEMS)
    )
