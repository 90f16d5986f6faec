"""Running another program so that its terminal, its signals and its exit status are unchanged."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn, Self

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"
_WITNESS_SECONDS = 0.1


class Program:
    """It shares this process's terminal and group. Inside `with`, signals are its to handle.

    A signal to the whole group, as from Ctrl-C, reaches it by itself, and must not reach it twice.
    One that is sent to this process alone must be passed on. To tell them apart, a third process
    in the group waits for nothing else: only the first kind ends it.
    """

    _process: subprocess.Popen[bytes] | None = None
    _witness: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._early: list[int] = []
        numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays so for the program.
        handled = (each for each in numbers if signal.getsignal(each) != signal.SIG_IGN)
        self._before = {each: signal.signal(each, self._pass_on) for each in handled}
        return self

    def __exit__(self, *exc_info: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        self._end_witness()

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._start_witness()
        self._process = subprocess.Popen(command, env=environment, close_fds=False)
        for number in self._early:
            self._process.send_signal(number)

    def wait(self) -> int:
        """Its status, or minus the number of the signal that ended it."""
        assert self._process
        return self._process.wait()

    def _pass_on(self, number: int, frame: object) -> None:
        if self._process is None:
            self._early.append(number)
        elif self._witness:
            try:
                is_for_group = self._witness.wait(_WITNESS_SECONDS) == -number
                self._start_witness()
            except subprocess.TimeoutExpired:
                is_for_group = False
            if not is_for_group:
                self._process.send_signal(number)
        elif os.name == "posix":
            self._process.send_signal(number)

    def _start_witness(self) -> None:
        self._end_witness()
        with contextlib.suppress(OSError):  # Windows has none. Its console signals every process.
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            waiting = ["/bin/sh", "-c", "ulimit -c 0; exec /bin/cat"]
            self._witness = subprocess.Popen(waiting, stdin=subprocess.PIPE, **quiet)  # type: ignore[call-overload]

    def _end_witness(self) -> None:
        witness, self._witness = self._witness, None
        if witness and witness.stdin:
            witness.stdin.close()
            witness.wait()


def exit_as(status: int) -> NoReturn:
    """End as the program did. A shell stops a loop only if its command died of SIGINT."""
    if status < 0:
        import resource

        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
