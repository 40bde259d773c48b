"""What reached the host while the jail still ran, so that it is never mistaken for the host's own work."""

import os
from contextlib import suppress

from sandboxd.processes.channel import decode, encode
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

    def withdrawals(self, changes: list[Change], host: Tree, upper: Tree) -> list[Change]:
        """The jail can remove a file of its own and leave no whiteout, as when git packs a ref."""

        def is_gone(path: str) -> bool:
            if upper.status(path) or not (present := host.status(path)) or _stamp(present) not in self._files[path]:
                return False
            nearest = next(filter(None, map(upper.status, ancestors(path))), None)
            return nearest is None or is_directory(nearest)

        changed = {change.path for change in changes} if self._files else ()
        return [Change("delete", path) for path in self._files if path not in changed and is_gone(path)]


def entry_for(paths: dict[str, os.stat_result | None]) -> bytes:
    """To append before any of them changes."""
    return b"\n" + encode({path: status and _stamp(status) for path, status in paths.items()})


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """What a rename keeps, and any write changes."""
    return status.st_ino, status.st_mtime_ns, status.st_size
