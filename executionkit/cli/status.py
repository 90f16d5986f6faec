"""The command's exit statuses, and the errors that end it with one."""

from enum import IntEnum
from typing import IO, Any

import click

from .progress import say


class Status(IntEnum):
    """1 is left out, since Python ends with it after a crash."""

    DONE = 0
    BAD_INPUT = 2
    ROWS_FAILED = 3
    STOPPED = 4
    INTERRUPTED = 130
    TERMINATED = 143


class _Error(click.ClickException):
    def show(self, file: IO[Any] | None = None) -> None:
        say(f"Error: {self.message}")


class BadInput(_Error):
    """A fault in a file or a flag. It is found before any money is spent."""

    exit_code = Status.BAD_INPUT


class CannotRead(BadInput):
    """The disk or a permission keeps a file from being read. The file itself may be good."""


class WrongEncoding(BadInput):
    """The remedy in its message is for FILE. Other files must be UTF-8, and `as_utf8` says so."""

    def __init__(self, fault: str) -> None:
        self.as_utf8 = f'{fault} Save it as UTF-8. In Excel, that is "CSV UTF-8".'
        super().__init__(
            f"{fault} Save it as UTF-8, or name its encoding: --encoding cp1252 for a CSV from "
            "Excel in Western Europe or the Americas, or --encoding utf-16 for Excel's Unicode "
            "Text."
        )


class Stopped(_Error):
    """The work began, and could not go on."""

    exit_code = Status.STOPPED
