"""`executionkit cap` and `executionkit serve`."""

import contextlib
import functools
import ipaddress
import logging
import os
import secrets
import signal
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from .._util.process import require_extra
from ..engine.scope import Scope
from ..errors import LedgerError
from ..gateway import keys
from ..ledger.ledger import Ledger, LedgerBudget
from ..observability import logger
from ..sync import run_sync
from ..types import Budget, Price, TokenUsage
from .lasting import describe_windows
from .program import Program, exit_as
from .progress import say
from .status import BadInput
from .wording import amount, count, describe_error, dollars

if TYPE_CHECKING:
    from ..gateway.app import FindScope, Gateway

_LAST_CALLS_SECONDS = 10  # Once the program has ended, its calls in flight get this long.
_SHUTDOWN_SECONDS = 900
_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # As a shell has them.


def run_capped(
    command: Sequence[str], usd: Budget | None, lasting: LedgerBudget | None, price: Price | None
) -> NoReturn:
    if usd is None and not (lasting and lasting.budget.usd is not None):
        raise BadInput("Give a cap: --usd for this run, or --usd-per-day or --usd-per-month.")
    secret, cap = keys.new_secret(), Scope(usd, parent=Scope(lasting))

    async def find_scope(given: str) -> Scope | None:
        return cap if secrets.compare_digest(given, secret) else None

    gateway = _make_gateway(find_scope, price, None)
    from ..gateway.server import Server, allow_many_files, listen

    listener, url = listen("127.0.0.1", 0)
    server = Server(gateway, _LAST_CALLS_SECONDS)
    logger.addHandler(logging.NullHandler())  # The terminal is the program's.
    with listener, Program() as program:
        try:
            program.start(command, _environment(url, secret))
        except OSError as error:
            say(f"Error: {command[0]} cannot be run ({error.strerror}).")
            exit_as(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)
        allow_many_files()  # Only now, or the program would inherit the limit.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        status = program.wait()
        server.should_exit = True
        thread.join()
        for line in _describe_run(gateway, cap.usage, usd, lasting):
            say(f"executionkit: {line}")
    exit_as(status)


def _environment(url: str, secret: str) -> dict[str, str]:
    """The vendors' keys are not in it."""
    environment = {name: e for name, e in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
    environment |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), secret)
    environment |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/openai/v1")
    environment["ANTHROPIC_BASE_URL"] = f"{url}/anthropic"
    if any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        direct = environment.get("no_proxy") or environment.get("NO_PROXY")
        direct = direct if direct == "*" else ",".join(filter(None, (direct, "127.0.0.1")))
        environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), direct)
    return environment


def _describe_run(
    gateway: "Gateway", usage: TokenUsage, usd: Budget | None, lasting: LedgerBudget | None
) -> list[str]:
    if not gateway.requests:
        return [
            "No request came through the gateway. If the program called a model, it ignored "
            "OPENAI_BASE_URL and ANTHROPIC_BASE_URL, and that spend was NOT capped."
        ]
    of_cap = f" of {dollars(usd.usd)}" if usd and usd.usd is not None else ""
    spent = f"Spent {amount(usage)}{of_cap} in {count(usage.llm_calls, 'call')}"
    if usage.unconfirmed:
        spent += f", and up to {amount(usage.unconfirmed)} unconfirmed"
    lines = [f"{count(gateway.refused, 'request')} ended in an error. {gateway.first_refusal}"]
    lines *= bool(gateway.refused)
    for status, requests in sorted(gateway.vendor_errors.items()):
        lines.append(f"The vendor answered {count(requests, 'request')} with the error {status}.")
    lines.append(f"{spent}.")
    if lasting:
        with contextlib.suppress(LedgerError):  # It may be about to end by a signal.
            run_sync(lasting._ledger._sweep())
        lines += filter(None, [describe_windows(lasting)])
    return lines


def serve_keys(ledger: Ledger, host: str, port: int, price: Price | None) -> None:
    @functools.lru_cache(10_000)
    def scope_of(stored: str) -> Scope | None:
        key = keys.Key.from_json(stored)
        return None if key.is_revoked else Scope(key.budget_in(ledger))

    async def find_scope(secret: str) -> Scope | None:
        return scope_of(stored) if (stored := await keys.find(ledger, secret)) else None

    gateway = _make_gateway(find_scope, price, port)
    from ..gateway.server import Server, allow_many_files, listen

    try:
        listener, url = listen(host, port)
    except OSError as error:
        raise BadInput(
            f"The gateway cannot listen on {host}, port {port} ({error.strerror}). Give another "
            "--port or --host."
        ) from None
    allow_many_files()
    server = Server(gateway, _SHUTDOWN_SECONDS)
    for number in signal.SIGINT, signal.SIGTERM:  # uvicorn raises the signal again once it ends.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        say("Other machines can reach it, and it has no TLS. Put an HTTPS proxy in front of it.")
    if all(each.is_revoked for each in run_sync(keys.every(ledger))):
        say(
            "The ledger has no key in use. Add one with: executionkit keys add NAME --usd-per-day 1"
        )
    say(f"Serving the keys in {ledger._address}.")
    say(f"OPENAI_BASE_URL={url}/openai/v1\nANTHROPIC_BASE_URL={url}/anthropic")
    with listener:
        server.run([listener])


def _make_gateway(find_scope: "FindScope", price: Price | None, port: int | None) -> "Gateway":
    """`port` is that of `serve`."""
    try:
        for module in "starlette", "uvicorn", "aiohttp", "httpx2":
            require_extra(module, "serve")
        from ..gateway._refusals import FOR_CAP, FOR_SERVE
        from ..gateway.app import Gateway
        from ..gateway.upstream import read_upstreams

        for name, each in (upstreams := read_upstreams()).items():
            if port and each.is_gateway_at(port):
                raise BadInput(
                    f"{name.upper()}_BASE_URL is this gateway's own address. Unset it, and set "
                    f"{name.upper()}_API_KEY to the vendor's key."
                )
        return Gateway(upstreams, find_scope, price, FOR_CAP if port is None else FOR_SERVE)
    except (ValueError, ImportError) as error:
        raise BadInput(describe_error(error)) from None
