"""One line on a terminal that says what a slow command is doing. `run` loads this, so it imports nothing slow."""

from __future__ import annotations

import _thread
import os
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

QUIET_SECONDS = 1  # quicker work shows nothing
_ERASE = b"\r\x1b[K"


def in_background(work: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        # Signals must interrupt the main thread, and a read of the terminal must fail rather than stop us.
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGSYS))
        work(*arguments)

    _thread.start_new_thread(run, ())


def is_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return True  # it is not our controlling terminal, so job control does not apply


class Progress:
    """Within its block, output must be whole lines, through `output.write_all`. `doing` may change meanwhile."""

    current: Progress | None = None

    def __init__(self, doing: str, is_mid_line: bool = False) -> None:
        """With `is_mid_line`, it starts a new line when it first draws, and so erases nobody's words."""
        self.doing, self.is_mid_line = doing, is_mid_line
        self.screen = _thread.RLock()  # held by whoever writes
        self._is_drawn = False

    def __enter__(self) -> Progress:
        if not Progress.current and os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb":
            Progress.current = self
            in_background(self._tick, time.monotonic())
        return self

    def __exit__(self, *_: object) -> None:
        if Progress.current is self:
            with self.screen:
                Progress.current = None
                self.erase()

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            _show(_ERASE)

    def _tick(self, began: float) -> None:
        time.sleep(QUIET_SECONDS)
        while True:
            with self.screen:
                if Progress.current is not self:
                    return
                if is_foreground(2):
                    _show(b"\n" * self.is_mid_line)
                    self._is_drawn, self.is_mid_line = True, False
                    line = f"sandboxd: {self.doing} ({time.monotonic() - began:.0f} s)"
                    _show(_ERASE + line[: _columns() - 1].encode())  # a line that wraps could not be erased
            time.sleep(1)


def _columns() -> int:
    try:
        return os.get_terminal_size(2).columns or 80
    except OSError:
        return 80


def _show(data: bytes) -> None:
    try:  # noqa: SIM105  contextlib is slow to import
        os.write(2, data)
    except OSError:
        pass  # the work matters, and this line does not
