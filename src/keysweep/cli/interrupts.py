"""Ctrl-C, SIGTERM and a closed terminal all ask a run to stop before its next batch."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
_GRACE_S = 3.0
_REPORT_S = 1.0


class Interrupted(BaseException):
    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class Interrupts:
    """Raises Interrupted on a signal, except while a run is under way: that is cancelled."""

    def __init__(self) -> None:
        self.cancel = threading.Event()
        self.exit_code = 128 + signal.SIGINT
        self._is_gentle = False
        self._is_held = False
        self._on_forced_exit: Callable[[], None] = lambda: None

    def install(self, on_forced_exit: Callable[[], None]) -> None:
        """`on_forced_exit` is called, on another thread, if a run does not stop in time."""
        self._on_forced_exit = on_forced_exit
        for number in _SIGNALS:
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._handle)

    @contextmanager
    def gently(self, is_gentle: bool = True) -> Iterator[None]:
        before, self._is_gentle = self._is_gentle, is_gentle
        try:
            yield
        finally:
            self._is_gentle = before

    def hold(self) -> None:
        """From now on no signal raises, not even a second one: the command is about to end."""
        self._is_held = True

    @contextmanager
    def held(self) -> Iterator[None]:
        """For a write that must not be cut in two."""
        before, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = before

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.exit_code == 128 + number == 128 + signal.SIGHUP:
            return  # one hang-up is told by the shell, by the kernel and by a write that fails
        self.exit_code = 128 + number
        if not self._is_held and (not self._is_gentle or self.cancel.is_set()):
            raise Interrupted(self.exit_code)
        self.cancel.set()
        # A write to a pipe that nobody reads would never notice. Every file is safe from a kill.
        last_resort = threading.Timer(_GRACE_S, self._exit_by_force)
        last_resort.daemon = True
        with suppress(RuntimeError):  # no thread can start; a second signal still ends the run
            last_resort.start()

    def _exit_by_force(self) -> None:
        try:
            # On a thread, since it may block too.
            reporter = threading.Thread(target=self._on_forced_exit, daemon=True)
            reporter.start()
            reporter.join(_REPORT_S)
        finally:
            os._exit(self.exit_code)


interrupts = Interrupts()
