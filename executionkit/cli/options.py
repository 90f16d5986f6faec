"""Making flags, and reading the amounts in them."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from ..types import Budget, Price

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(readable=False, path_type=Path)


def _once(context: click.Context, flag: click.Parameter, values: Sequence[Any]) -> Any:
    """Otherwise the last would silently replace the others."""
    if any(each != values[0] for each in values):
        raise click.BadParameter("it is given twice, and only one can count. Drop the other.")
    return values[0] if values else None


def _dollars(text: str) -> Decimal:
    return Decimal(text.strip().removeprefix("$"))


def read_dollars(text: str) -> Budget:
    try:
        return Budget(usd=_dollars(text))
    except (ValueError, ArithmeticError):
        raise ValueError(f"give dollars, such as 2.50, not {text!r}.") from None


def read_price(text: str) -> Price:
    try:
        price = Price(*map(_dollars, text.split(",")))
        if price.cached_input is not None and price.cached_input >= price.input:
            raise ValueError  # As in "0,25,2", which has a decimal comma.
        return price
    except (TypeError, ValueError, ArithmeticError):
        raise ValueError(
            f"give the dollars for a million tokens in and out, such as 0.25,2, not {text!r}. "
            "A lower rate for cached input may follow, and then one for cache writes."
        ) from None


def flag(name: str, value: str, help: str, **more: Any) -> Decorator:
    return click.option(name, metavar=value, help=help, **more)


def one(name: str, value: str, help: str, **more: Any) -> Decorator:
    return flag(name, value, help, multiple=True, callback=_once, **more)


def with_flags(*flags: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for each in reversed(flags):
            command = each(command)
        return command

    return decorate
