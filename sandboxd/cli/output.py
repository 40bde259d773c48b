"""Writing to the caller's stdout and stderr."""

import os
import re
import select
import stat

from sandboxd.cli.progress import Progress

# What the Actions runner acts on, and what its log viewer marks up.
_COMMANDS = b"""
    add-mask add-matcher add-path command debug echo endgroup error group internal-set-repo-path notice
    remove-matcher save-state section set-env set-output stop-commands warning
""".split()
_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")


def write_all(fd: int, data: bytes) -> None:
    if progress := Progress.current:
        with progress.screen:
            progress.erase()
            return _write_all(fd, data)
    return _write_all(fd, data)


def _write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # whoever shares this descriptor made it non-blocking
            select.select([], [fd], [])


def printable(text: str) -> str:
    """Names that an agent chose cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def reaches_actions_log(fd: int) -> bool:
    """A file does not, and must get the exact bytes. Any pipe might."""
    return bool(os.environ.get("GITHUB_ACTIONS")) and not stat.S_ISREG(os.fstat(fd).st_mode)


def say(*lines: str) -> None:
    """sandboxd's own words, on stderr."""
    write_lines(2, [f"sandboxd: {line}" for line in lines])


def write_lines(fd: int, lines: list[str]) -> None:
    data = "".join(f"{printable(line)}\n" for line in lines).encode()
    write_all(fd, Defuser().feed(data) if reaches_actions_log(fd) else data)


class Defuser:
    """Makes workflow commands inert by a space: `: :error::` and `# #[error]`. All other bytes pass unchanged.

    The runner's stop-commands would be no use: it reads stdout and stderr apart, so a marker on one does not
    fence the other, and a later stage of a pipeline can hold text back until after the resume marker.
    """

    def __init__(self) -> None:
        names = b"|".join(_COMMANDS)
        # `::` counts after any leading blanks, and `##[` anywhere. `std::error::Error` is left alone.
        self._command = re.compile(rb"(?i):(?<![!-~]:)(?=:(?:%b)[ :])|#(?=#\[(?:%b)[ \]])" % (names, names))
        starts = [mark + name for mark in (b"::", b"##[") for name in _COMMANDS]
        self._beginnings = {start[:size] for start in starts for size in range(1, len(start) + 1)}
        self._longest = max(map(len, starts))
        self._previous, self._held = b"\n", b""
        self._is_first = True
        self.has_changed = False

    def feed(self, data: bytes) -> bytes:
        """What may be the beginning of a command is held back until that is known."""
        # The runner would take a byte-order mark as a switch to UTF-16 or UTF-32, in which nothing here matches.
        if self._is_first and (data := self._held + data):
            self._held = data if any(mark.startswith(data) and mark != data for mark in _MARKS) else b""
            if self._held:
                return b""
            self._is_first = False
            if data.startswith(_MARKS):
                self.has_changed, data = True, b" " + data
        text = self._previous + self._held + data
        sizes = range(min(self._longest, len(text) - 1), 0, -1)
        clear = len(text) - next((size for size in sizes if text[-size:].lower() in self._beginnings), 0)
        cuts = [found.end() for found in self._command.finditer(text, 1) if found.start() < clear]
        self.has_changed |= bool(cuts)
        self._previous, self._held = text[clear - 1 : clear], text[clear:]
        return b" ".join(text[start:end] for start, end in zip([1, *cuts], [*cuts, clear], strict=True))

    def finish(self) -> bytes:
        """Whatever is written next could complete a command whose beginning is held."""
        held, self._held = self._held, b""
        return held[:1] + b" " + held[1:] if held.startswith((b"::", b"##[")) else held
