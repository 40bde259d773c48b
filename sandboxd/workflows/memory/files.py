"""A memory as plain data: regular files by their paths, with no mode, link or time."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.files import open_regular
from sandboxd.outputs.code import paths
from sandboxd.outputs.item import Rejected
from sandboxd.workflows.memory.settings import MAX_BYTES, MAX_FILES, Memory

Files = dict[str, bytes]
MAX_DEPTH, MAX_NAME_BYTES = 32, 255
_MAX_ENTRIES = 10 * MAX_FILES  # of any kind, that are looked at


class TooLarge(Rejected):
    def __init__(self) -> None:
        super().__init__(f"it has over {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB; remove some")


@dataclass
class Found:
    files: Files = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # with why


def path_problem(path: str) -> str | None:
    try:
        paths.checked(os.fsencode(path))
    except Rejected as rejection:
        return str(rejection)
    if len(names := os.fsencode(path).split(b"/")) > MAX_DEPTH or max(map(len, names)) > MAX_NAME_BYTES:
        return f"a path has at most {MAX_DEPTH} names, each of at most {MAX_NAME_BYTES} bytes"
    return "on a branch, it would be a workflow or an action" if paths.runs_when_pushed(path) else None


def filter_problem(memory: Memory, path: str) -> str | None:
    if memory.extensions and not path.lower().endswith(tuple(each.lower() for each in memory.extensions)):
        return "its extension is not among `allowed-extensions`"
    if memory.globs and not paths.matches(path, (each if "/" in each else f"**/{each}" for each in memory.globs)):
        return "it does not match `file-glob`"
    return None


def check_size(files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        raise TooLarge


def gather(shared: Path, memory: Memory, objection: Callable[[str], str | None]) -> Found | None:
    """Follows no link, the directory's own and its parent's included. None if it is not there. Raises TooLarge."""
    top = shared.resolve() / memory.directory
    if os.path.realpath(top) != str(top) or not top.is_dir():
        return None
    found, waiting, entries, size = Found(), [""], 0, 0
    while waiting:
        path = waiting.pop()
        place = top / path
        try:
            if problem := path and path_problem(path):
                found.skipped[path] = problem
            elif place.is_dir() and not place.is_symlink():
                with os.scandir(place) as listing:
                    for entry in listing:
                        if (entries := entries + 1) > _MAX_ENTRIES:
                            raise TooLarge
                        waiting.append(os.path.join(path, entry.name))
            elif problem := objection(path):
                found.skipped[path] = problem
            else:
                with open_regular(str(place)) as file:
                    length = os.fstat(file.fileno()).st_size
                    check_size(len(found.files) + 1, size := size + length)
                    found.files[path] = file.read(length)
        except OSError as error:
            found.skipped[path] = error.strerror or "it cannot be read"
    return found


def remove(directory: Path) -> None:
    if directory.is_dir() and not directory.is_symlink():
        shutil.rmtree(directory)
    else:
        directory.unlink(missing_ok=True)


def lay(directory: Path, files: Files) -> None:
    """In place of whatever is there. Each path has passed `path_problem`."""
    remove(directory)
    directory.mkdir(parents=True)
    for path, content in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
