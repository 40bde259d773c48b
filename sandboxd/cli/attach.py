"""Makes a run behave like a child process: relays its stdio, its terminal and signals."""

from __future__ import annotations

import json
import os
import select
import signal
import stat
import time

from sandboxd.api import frames
from sandboxd.cli.output import Defuser, reaches_actions_log, write_all
from sandboxd.cli.progress import Progress, in_background, is_foreground
from sandboxd.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader
    from typing import Any

    from sandboxd.cli.client import Daemon

_NAMES = ("stdin", "stdout", "stderr")
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def describe_stdio() -> dict[str, Any]:
    """The part of a request that mirrors this process's own streams."""
    terminals = [fd for fd in (1, 2) if os.isatty(fd)]
    # In a pipeline the terminal is shared, so it stays cooked and its input is relayed as lines.
    if 1 in terminals and os.isatty(0) and is_foreground(0):
        terminals.append(0)
    stdin = os.fstat(0)
    is_null = stat.S_ISCHR(stdin.st_mode) and stdin.st_rdev == os.makedev(1, 3)
    return {
        "stdin": not is_null,
        "terminal": [_NAMES[fd] for fd in terminals],
        "window": _window(terminals[0]) if terminals else None,
        "merge-stderr": os.path.sameopenfile(1, 2),
    }


class Attachment:
    def __init__(self, daemon: Daemon, stdio: dict[str, Any], stops_on: tuple[int, ...] = ()) -> None:
        """A signal in `stops_on` ends the run, whatever the command would make of it."""
        self.stopped_by: int | None = None
        self.record: bytes | None = None
        self.ends_mid_line = False  # of what shares stderr's screen or file
        self.output_error: str | None = None
        self._daemon, self._stdio, self._stops_on = daemon, stdio, stops_on
        self.run_id = self._path = ""
        self._screen = 1 if "stdout" in stdio["terminal"] else 2
        self._defusers = {fd: Defuser() for fd in (1, 2) if reaches_actions_log(fd)}
        self._closed: set[int] = set()

    @property
    def has_changed_stdout(self) -> bool:
        return 1 in self._defusers and self._defusers[1].has_changed

    def run(self, request: dict[str, object], accept: str = frames.MEDIA_TYPE) -> dict[str, Any]:
        """Starts a run, and returns it once it has ended."""
        with Progress("waiting for the run to start"):
            stream = self._daemon.open("POST", "/v1/runs", request, accept + frames.TELLING_OF_EXIT * os.isatty(2))
        os.set_blocking(stream.fileno(), False)
        self.run_id = json.loads(self._next_frame(stream)[1])["id"]
        self._path = f"/v1/runs/{self.run_id}"
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._forward)
        if self._stdio["terminal"] and os.isatty(self._screen):
            signal.signal(signal.SIGWINCH, lambda *_: self._tell("POST", "resize", _window(self._screen)))
        restore = _make_raw() if "stdin" in self._stdio["terminal"] else None
        try:
            if self._stdio["stdin"]:
                in_background(self._send_stdin)
            while (frame := self._next_frame(stream))[0] not in (frames.EXITED, frames.RECORD, frames.ENDED):
                kind, data = frame
                fd = self._screen if kind == frames.TERMINAL else kind
                self._write(fd, self._defusers[fd].feed(data) if fd in self._defusers else data)
            for fd, defuser in self._defusers.items():
                self._write(fd, defuser.finish())
        finally:
            if restore:
                restore()
        with Progress("the command has ended; settling its changes", self.ends_mid_line) as progress:
            while frame[0] != frames.ENDED:
                if frame[0] == frames.RECORD:
                    self.record = frame[1]
                frame = self._next_frame(stream)
        self.ends_mid_line = progress.is_mid_line
        result: dict[str, Any] = json.loads(frame[1])
        return result

    def _next_frame(self, stream: BufferedReader) -> tuple[int, bytes]:
        header = self._read(stream, frames.HEADER_BYTES)
        return header[0], self._read(stream, int.from_bytes(header[1:]))

    def _read(self, stream: BufferedReader, size: int) -> bytes:
        parts = []
        while size:
            try:
                part = stream.read(size)
            except OSError:
                part = b""
            if part is None:
                _wait_for(stream.fileno())
            elif part:
                parts.append(part)
                size -= len(part)
            else:
                raise self._daemon.lost()
        return b"".join(parts)

    def _write(self, fd: int, data: bytes) -> None:
        if fd in self._closed or not data:
            return
        if fd == 2 or self._stdio["merge-stderr"]:
            self.ends_mid_line = not data.endswith(b"\n")
        try:
            write_all(fd, data)
        except OSError as error:
            self._closed.add(fd)
            self._tell("DELETE", f"output/{'terminal' if _NAMES[fd] in self._stdio['terminal'] else _NAMES[fd]}")
            if not isinstance(error, BrokenPipeError):
                self.output_error = f"cannot write to {_NAMES[fd]}: {error.strerror}"

    def _forward(self, number: int, _frame: object) -> None:
        if number not in self._stops_on:
            self._tell("POST", "signal", {"signal": signal.Signals(number).name})
        elif self.stopped_by is None:
            self.stopped_by = number
            # The reply waits for the end, and that may wait for output to be read.
            in_background(self._tell, "POST", "stop", {})

    def _tell(self, method: str, what: str, body: object = None) -> None:
        try:  # noqa: SIM105  contextlib is slow to import
            self._daemon.call(method, f"{self._path}/{what}", body)
        except Refusal:
            pass  # the run has just ended

    def _send_stdin(self) -> None:
        head = f"PUT {self._path}/stdin HTTP/1.1\r\nHost: sandboxd\r\nTransfer-Encoding: chunked\r\n\r\n"
        try:
            with self._daemon.connect() as connection:
                connection.sendall(head.encode())
                while data := _read_stdin():
                    connection.sendall(b"%x\r\n%b\r\n" % (len(data), data))
                connection.sendall(b"0\r\n\r\n")
                connection.recv(1)  # closing sooner would drop what the command has yet to read
        except (OSError, Refusal):
            pass  # the command takes no more


def _wait_for(fd: int) -> None:
    """Or for a signal. One that came just before a blocking read would not be handled until that read returned."""
    wakeup, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    before = signal.set_wakeup_fd(notify)
    try:
        waiting = select.poll()
        for each in (fd, wakeup):
            waiting.register(each, select.POLLIN)
        waiting.poll()
    finally:
        signal.set_wakeup_fd(before)
        os.close(wakeup)
        os.close(notify)


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 18)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError:
            if not os.isatty(0) or is_foreground(0):
                return b""
            time.sleep(0.2)


def _window(fd: int) -> dict[str, int]:
    size = os.get_terminal_size(fd)
    return {"rows": size.lines, "columns": size.columns}


def _make_raw() -> Any:
    """Keys go to the jail's terminal as they are typed. Returns the undo."""
    import termios
    import tty

    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)

    def restore() -> None:
        try:  # noqa: SIM105
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
        except termios.error:
            pass  # it has hung up

    return restore
