"""What reached the host while the jail still ran, so that it is never mistaken for the host's own work."""

import os
from contextlib import suppress

from sandboxd.processes.channel import decode, encode
from sandboxd.workspace import git_layout
from sandboxd.workspace.tree import Tree, ancestors, is_directory
from sandboxd.workspace.types import Change

PUBLISHED = "published"  # the file, beside an upper layer

_Stamps = dict[str, tuple[int, int, int] | None]  # None for a path that is no file


class Published:
    def __init__(self, recorded: bytes = b"") -> None:
        self._files: dict[str, set[tuple[int, int, int] | None]] = {}
        for line in recorded.splitlines():
            with suppress(ValueError):  # a line that was cut short had no effect yet
                stamps: _Stamps = decode(line, _Stamps)
                for path, stamp in stamps.items():
                    self._files.setdefault(path, set()).add(stamp)
        self._directories = {parent for path in self._files for parent in ancestors(path)}

    def explains(self, path: str, present: os.stat_result) -> bool:
        """Whether publishing accounts for its being new. A directory's content is judged file by file."""
        return path in self._directories if is_directory(present) else _stamp(present) in self._files.get(path, ())

    def amend(self, changes: list[Change], git_dirs: list[str], host: Tree, upper: Tree) -> list[Change]:
        """A pointer goes once the jail's has. An object stays, since the host may have built on it."""
        if not self._files:
            return changes
        objects = {path for path in self._files if git_layout.is_object(git_layout.within(git_dirs, path))}
        pointers = sorted(self._files.keys() - objects - {change.path for change in changes})
        withdrawals = [Change("delete", path) for path in pointers if self._is_withdrawn(path, host, upper)]
        return _sparing(objects, changes, git_dirs) + withdrawals

    def _is_withdrawn(self, path: str, host: Tree, upper: Tree) -> bool:
        """The jail can remove a file of its own and leave no whiteout, as when git packs a ref."""
        if upper.status(path) or not (present := host.status(path)) or _stamp(present) not in self._files[path]:
            return False
        nearest = next(filter(None, map(upper.status, ancestors(path))), None)
        return nearest is None or is_directory(nearest)


def _sparing(objects: set[str], changes: list[Change], git_dirs: list[str]) -> list[Change]:
    """Unless their whole repository goes, or something else takes their place."""
    removals = ("delete", "rmdir")
    lost = {each.path for each in changes if each.action not in (*removals, "chmod") or each.path in git_dirs}
    lines = ((path, *ancestors(path)) for path in objects)
    spared = {path for line in lines if lost.isdisjoint(line) for path in line}
    return [change for change in changes if change.action not in removals or change.path not in spared]


def entry_for(paths: dict[str, os.stat_result | None]) -> bytes:
    """To append before any of them changes."""
    return b"\n" + encode({path: status and _stamp(status) for path, status in paths.items()})


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """What a rename keeps, and any write changes."""
    return status.st_ino, status.st_mtime_ns, status.st_size
