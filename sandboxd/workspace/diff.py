"""Changes that wait, in the form of `git diff`. It shows what applying would do, so nothing that is withheld."""

import difflib
import io
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from sandboxd.paths import is_within
from sandboxd.workspace.tree import Tree, is_directory
from sandboxd.workspace.types import KEPT_MODE_BITS, Change

# Comparing takes time by the square of the lines, in the worst case.
MAX_SHOWN_BYTES = 1 << 20
MAX_SHOWN_LINES = 20_000

_UNUSUAL = re.compile(rb'[^ -~]|["\\]')
_ESCAPES = {ord('"'): b'\\"', ord("\\"): b"\\\\", ord("\n"): b"\\n", ord("\t"): b"\\t"}


class _Version(NamedTuple):
    mode: int  # as git has them
    content: bytes | None  # None if it is not fit to show


def warn_of(conflicts: list[str]) -> Iterator[bytes]:
    return (b"# conflict: the host changed %b meanwhile\n" % _quoted(path) for path in conflicts)


def render(changes: list[Change], git_dirs: list[str], host: Tree, upper: Tree) -> Iterator[bytes]:
    moved = {change.source for change in changes if change.action == "move"}
    history = dict.fromkeys(sorted(git_dirs), 0)
    for change in changes:
        path = change.path
        if git_dir := next((top for top in history if is_within(path, top)), None):
            history[git_dir] += change.action not in ("mkdir", "chmod", "rmdir")
        elif change.action == "chmod":
            yield from _change_of_access(path, host, upper)
        elif change.action == "write":
            yield from _change_of_access(path, host, upper)
            yield from _file(path, None if path in moved else _read(host, path), _read(upper, path))
        elif change.action == "delete" and path not in moved:
            yield from _file(path, _read(host, path), None)
        elif change.source:
            if path not in moved:
                yield from _file(path, _read(host, path), None)
            verb = b"rename" if change.action == "move" else b"copy"
            old, new = _quoted(change.source), _quoted(path)
            yield b"diff --git %b %b\n" % (_quoted(f"a/{change.source}"), _quoted(f"b/{path}"))
            yield b"similarity index 100%%\n%b from %b\n%b to %b\n" % (verb, old, verb, new)
    for git_dir, count in history.items():
        if count:
            words = b"file of git's history changes" if count == 1 else b"files of git's history change"
            yield b"# %d %b in %b\n" % (count, words, _quoted(git_dir))


def _change_of_access(path: str, host: Tree, upper: Tree) -> Iterator[bytes]:
    """git's form says only whether a file can be run, not who may read or write it."""
    old, new = host.status(path), upper.status(path)
    if old and new and stat.S_IFMT(old.st_mode) == stat.S_IFMT(new.st_mode):
        before, after = old.st_mode & KEPT_MODE_BITS, new.st_mode & KEPT_MODE_BITS
        if (before ^ after) & ~(0 if is_directory(old) else 0o111):
            yield b"# the mode of %b changes from %o to %o\n" % (_quoted(path or "."), before, after)


def _read(tree: Tree, path: str) -> _Version | None:
    if not (status := tree.status(path)) or is_directory(status):
        return None
    if stat.S_ISLNK(status.st_mode):
        return _Version(0o120000, os.fsencode(tree.read_link(path)))
    mode = 0o100755 if status.st_mode & stat.S_IXUSR else 0o100644
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SHOWN_BYTES:
        return _Version(mode, None)
    with open(tree.open_file(path), "rb") as file:
        content = file.read(status.st_size)
    return _Version(mode, None if b"\0" in content or content.count(b"\n") > MAX_SHOWN_LINES else content)


def _file(path: str, old: _Version | None, new: _Version | None) -> Iterator[bytes]:
    if old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode):
        yield from (*_file(path, old, None), *_file(path, None, new))
        return
    if old == new and (not old or old.content is not None):
        return
    names = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield b"diff --git %b %b\n" % names
    if old and new and old.mode != new.mode:
        yield b"old mode %o\nnew mode %o\n" % (old.mode, new.mode)
    for verb, only, other in ((b"new", new, old), (b"deleted", old, new)):
        if only and not other:
            yield b"%b file mode %o\n" % (verb, only.mode)
    labels = names[0] if old else b"/dev/null", names[1] if new else b"/dev/null"
    before, after = old.content if old else b"", new.content if new else b""
    if before is None or after is None:
        yield b"Binary files %b and %b differ\n" % labels
        return
    lines = difflib.unified_diff(_lines(before), _lines(after), labels[0].decode(), labels[1].decode())
    ended = (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    yield "".join(ended).encode("latin-1")


def _lines(content: bytes) -> list[str]:
    """Only a newline ends a line, as for git. difflib's own way with bytes decodes each line apart."""
    return io.StringIO(content.decode("latin-1"), "\n").readlines()


def _quoted(path: str) -> bytes:
    """As git does, so that a name cannot pass for a line of the diff."""
    raw = os.fsencode(path)
    spelled = _UNUSUAL.sub(lambda found: _ESCAPES.get(found[0][0]) or b"\\%03o" % found[0][0], raw)
    return raw if spelled == raw else b'"%b"' % spelled
