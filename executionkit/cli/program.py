"""Running another program so that its terminal, its signals and its exit status are unchanged."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn, Self

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM"
_WITNESS_SECONDS = 0.05
# It writes one byte when it is ready, and then the number of each signal that it gets.
_WITNESS = """
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda *_: None)
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
os.write(1, bytes(1))
sys.stdin.read()
"""


class Program(contextlib.ExitStack):
    """It shares this process's terminal and group. Inside `with`, signals are its to handle.

    A signal to the whole group, as from Ctrl-C, reaches it by itself, and must not reach it twice.
    One that is sent to this process alone must be passed on. A third process in the group tells
    them apart, since only the first kind reaches that too.
    """

    _process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays so for the program.
        self._numbers = [each for each in numbers if signal.getsignal(each) != signal.SIG_IGN]
        for each in self._numbers:
            self.callback(signal.signal, each, signal.signal(each, lambda *_: None))
        return self

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        if os.name != "posix":  # There, the console signals every process.
            self._process = subprocess.Popen(command, env=environment)
            return
        # A handler in Python would not run if its signal came just before a wait began.
        signals, written = (self.enter_context(each) for each in socket.socketpair())
        written.setblocking(False)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(written.fileno()))
        words = [sys.executable, "-I", "-S", "-c", _WITNESS, *map(str, map(int, self._numbers))]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        witness = self.enter_context(subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=quiet))
        assert witness.stdout
        os.read(reports := witness.stdout.fileno(), 1)
        os.set_blocking(reports, False)
        self._process = subprocess.Popen(command, env=environment, close_fds=False)
        (
            thread := threading.Thread(target=self._pass_on, args=[signals, reports], daemon=True)
        ).start()
        self.callback(thread.join)
        self.callback(written.shutdown, socket.SHUT_WR)

    def wait(self) -> int:
        """Its status, or minus the number of the signal that ended it."""
        while os.name == "posix":
            status = os.waitpid(self._process.pid, os.WUNTRACED)[1]
            if not os.WIFSTOPPED(status):
                self._process.returncode = os.waitstatus_to_exitcode(status)
                break
            if (
                _has_terminal()
            ):  # It has stopped itself, as an editor does. The shell must see that.
                signal.raise_signal(signal.SIGSTOP)
                self._send(signal.SIGCONT, is_for_group=False)
        return self._process.wait()

    def _pass_on(self, signals: socket.socket, reports: int) -> None:
        witnessed = bytearray()
        while numbers := signals.recv(4096):
            time.sleep(_WITNESS_SECONDS)
            with contextlib.suppress(BlockingIOError):
                witnessed += os.read(reports, 4096)
            for number in filter(self._numbers.__contains__, numbers):
                if is_for_group := number in witnessed:
                    witnessed.remove(number)
                self._send(number, is_for_group=is_for_group)
            if not select.select([signals], [], [], 0)[0]:
                witnessed.clear()

    def _send(self, number: int, *, is_for_group: bool) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._process.returncode is not None:
                return
            if not is_for_group:
                os.kill(self._process.pid, number)
            elif (group := os.getpgid(self._process.pid)) != os.getpgrp():
                os.killpg(group, number)  # It has made a group of its own, as `timeout` does.


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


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
