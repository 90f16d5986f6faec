"""What every command that pays for calls needs: a provider, a cap and a journal."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from .. import BatchedProvider
from .._resume import Journal
from ..backends.registry import get_provider
from ..engine.provider_info import ProviderInfo
from ..engine.scope import Scope, scope
from ..errors import ExecutionKitError, JournalError
from ..patterns._binding import Step
from ..patterns._run import PatternRun
from ..patterns.batch._runner import BatchOptions
from ..provider import LLMProvider
from ..sync import quote_sync, run_sync
from ..tables._asking import Asker
from ..types import Price
from .files import check_output, is_same_file
from .flags import ModelFlags
from .lasting import describe_windows
from .process import StopRequest
from .progress import say
from .status import BadInput, Status, Stopped
from .wording import describe_error

_MAX_OUTAGE = 1800  # Seconds.


class PaidWork:
    """One step, to be run on many prompts.

    Attributes:
        options: For the pattern that runs `step`.
    """

    _journal: Journal | None = None

    def __init__(
        self, flags: ModelFlags, provider: LLMProvider, step: Step[Any], **options: Any
    ) -> None:
        self._flags, self.provider, self.step = flags, provider, step
        self.options = {"system": flags.system, "max_tokens": flags.max_tokens, **options}

    def check_cap_can_hold(self, prompts: Iterable[object]) -> None:
        """Some models bill for work that has no bound. With no pilot, nothing is sent."""
        try:
            if self._flags.has_cap and (first := list(itertools.islice(prompts, 1))):
                quote_sync(self.provider, first, self.step, pilot=0, **self.options)
        except (ValueError, ExecutionKitError) as error:
            raise BadInput(describe_error(error)) from None

    @contextlib.contextmanager
    def spending(self) -> Iterator[Scope]:
        """The scope of the cap and the journal."""
        lasting = self._flags.lasting
        try:
            journal = Journal(self._flags.journal) if self._flags.journal else None
        except JournalError as error:
            raise BadInput(describe_error(error)) from None
        try:
            with journal or contextlib.nullcontext():
                self._journal = journal
                if journal:
                    self._read_journal(journal)
                with scope(lasting), scope(self._flags.usd, journal=journal) as cap:
                    yield cap
                if lasting and (windows := describe_windows(lasting)):
                    say(windows)
        except JournalError as error:
            raise Stopped(describe_error(error)) from None

    def _read_journal(self, journal: Journal) -> None:
        """Called once it is open, and before its scope is entered."""

    def ask(self, work: Callable[[Asker], Awaitable[None]], progress: Any = False) -> None:
        """Run a method of a `Labelling` or a `Matching` to its end."""
        # The local model answers one call at a time, and Ctrl-C waits for all that queue.
        how = BatchOptions(2 if self._flags.is_local else 32, "keep", progress, None, _MAX_OUTAGE)
        run = PatternRun("batch", self.provider, **self.options)

        async def inside() -> None:
            async with run:
                await work(Asker(run, self.provider, self.step, how))

        run_sync(inside())

    def ask_until_stopped(
        self, work: Callable[[Asker], Awaitable[None]], progress: Any, stop: StopRequest
    ) -> Status | None:
        """Returns the status of a run that was stopped. From then on, a signal waits."""
        status = None
        try:
            self.ask(work, progress)
        except KeyboardInterrupt:
            status = stop.status
        except Exception as error:  # Whatever it is, the rows that are paid for are still written.
            say(f"Stopped: {describe_error(error)}")
            status = Status.STOPPED
        stop.defer()
        return status

    @property
    def open_batches(self) -> int:
        return len(self._journal._store.batches) if self._journal else 0

    def say_how_to_go_on(self, *, has_replies: bool) -> None:
        if batches := self.open_batches:
            say(f"Vendor batches still open: {batches:,}. The same command collects them.")
        elif has_replies:
            say(f"The replies so far are in {self._flags.journal}. The next run goes on from them.")


def check_out(flags: ModelFlags) -> None:
    if flags.out:
        check_output(flags.out, "--out", {"the input": flags.file, **flags.other_files})
        if flags.journal and is_same_file(flags.journal, flags.out):
            raise BadInput(f"--out {flags.out} is a link to its own journal. Give another name.")


_OWN_SERVERS = ("ollama", "vllm", "llamacpp")


def make_provider(flags: ModelFlags) -> LLMProvider:
    if flags.is_local and (flags.base_url or flags.vendor_batch):
        raise BadInput("--model local runs on this machine. Drop --base-url and --vendor-batch.")
    options = {} if flags.is_local else {"base_url": flags.base_url}
    try:
        provider: Any = get_provider(flags.model, **options)
    except (ValueError, ImportError) as error:
        raise BadInput(describe_error(error)) from None
    if flags.price:
        provider.price = flags.price
    info = ProviderInfo(BatchedProvider(provider) if flags.vendor_batch else provider)
    _check_price(info, flags)
    return info.provider


def _check_price(info: ProviderInfo, flags: ModelFlags) -> None:
    run_sync(info.state.update(info))
    unknown = f"No price is known for {flags.model}{' at that address' * bool(flags.base_url)}"
    remedy = "Pass --price IN,OUT, in dollars for a million tokens"
    if info.state.pricing:
        if not flags.has_cap and info.price != Price(0, 0):
            raise BadInput(
                f"{flags.model} is paid for, so it needs a cap. Pass the most that you want to "
                "spend, as in --usd 5."
            )
    elif info.profile._vendor not in _OWN_SERVERS:
        raise BadInput(
            f"{unknown}, so no cap could hold. {remedy}{', and --usd CAP' * (not flags.has_cap)}. "
            "For a server that costs nothing, pass --price 0,0."
        )
    elif flags.has_cap:
        raise BadInput(f"{unknown}, so --usd cannot hold. {remedy}, or drop --usd.")
