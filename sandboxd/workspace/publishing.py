"""Applies the commits in a git directory whose jail still runs, and leaves the rest for the end.

It only shortens the applier's list of changes, so what arrives has met every rule. The layer is only read,
and a pass that fails or is killed at any point leaves nothing that the next, or the last, cannot finish.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO, NamedTuple, NoReturn

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.workspace import git_layout
from sandboxd.workspace.apply import Application
from sandboxd.workspace.conflicts import find_conflicts, has_same_content, settle_indexes
from sandboxd.workspace.published import entry_for
from sandboxd.workspace.seal import Marks, Sealed, read_marks
from sandboxd.workspace.tree import Tree, ancestors, is_directory, join
from sandboxd.workspace.types import Change, StagedTree, is_too_deep

MAX_ENTRIES = 200_000  # read from a layer in one look, or one comparison
MAX_PUBLISHED_BYTES = 32 << 20


class ChangingTree(Tree):
    """Whatever was found at a path, something else may be there when it is opened."""

    room = MAX_ENTRIES

    def entries(self, path: str) -> dict[str, os.stat_result]:
        entries = {}
        with linux.closing(self.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd, os.scandir(fd) as found:
            for entry in found:
                self.room -= 1
                if self.room < 0:
                    raise Refusal(f"the jail wrote over {MAX_ENTRIES} files in a git directory")
                with suppress(FileNotFoundError):
                    entries[entry.name] = entry.stat(follow_symlinks=False)
        return entries

    def open_file(self, path: str) -> int:
        fd = super().open_file(path)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.ESTALE, "it is no longer a file")
        return fd

    def read_link(self, path: str) -> NoReturn:
        raise OSError(errno.ESTALE, "it has become a link")


class Look(NamedTuple):
    state: int  # differs once a ref does
    marks: Marks


def look_at(tree: StagedTree, upper: ChangingTree) -> Look:
    """Root's whole part, since only it sees the kernel's marks. No file is opened."""
    stamps, marks, pending = set(), Marks(), [""]
    upper.room = MAX_ENTRIES
    while pending:
        with linux.closing(upper.open(directory := pending.pop(), os.O_RDONLY | os.O_DIRECTORY)) as fd:
            read_marks(fd, directory, marks)
        for name, status in upper.entries(directory).items():
            inside = git_layout.within(tree.git_dirs, path := join(directory, name))
            if is_directory(status) and inside not in ("objects", "lfs", "logs") and not is_too_deep(path):
                pending.append(path)
            if git_layout.is_pointer(inside):  # directories too, for a ref that came and went between two looks
                stamps.add((path, status.st_ino, status.st_ctime_ns, status.st_size))
    return Look(hash((frozenset(stamps), frozenset(marks.items()))), marks)


class Publication(Application):
    _upper: ChangingTree

    def publish(self, marks: Marks, published_file: BinaryIO) -> None:
        if any(origin is not None for origin in marks.values()):
            return  # the jail moved one of the host's directories, and still reads it at the old place
        self.clear_holding()
        os.mkdir(self._holding, 0o700, dir_fd=self._host.fd)
        try:
            with linux.closing(self._host.open(self._holding)) as holding:
                self._publish(Sealed(marks, {}, {}), holding, published_file)
        finally:
            self.clear_holding()

    def _publish(self, sealed: Sealed, holding: int, published_file: BinaryIO) -> None:
        # Git writes objects before the ref that names them. So refs are copied first, and put in place last.
        pointers = self._hold(every := self._changes_now(sealed), self._is_new_pointer, "pointer", holding)
        objects = self._hold(later := self._changes_now(sealed), self._is_new_object, "object", holding)
        self._release(objects, holding, published_file)
        if any(self._inside(change) == "packed-refs" for change in {*later} - {*every}):
            raise Refusal("refs were being packed, so one that looked deleted may not be")
        every, conflicts = settle_indexes(every, self._conflicts(pointers, every), self._tree.git_dirs)
        if not conflicts:
            paths = {change.path for change in every}
            self._release({each: pointers[each] for each in pointers if each.path in paths}, holding, published_file)

    def _conflicts(self, pointers: Iterable[Change], every: list[Change]) -> list[str]:
        # Not new directories, whose content would pass unseen, though the host may have made them since.
        judged, reflogs = [change for change in pointers if change.action != "mkdir"], set()
        for change in judged:
            # Taking the lock would leave it behind whenever this is killed.
            if (inside := self._inside(change)) != "index" and self._host.status(f"{change.path}.lock"):
                raise Refusal(f"git on the host is changing {change.path}")
            reflogs.add(f"{change.path.removesuffix(inside)}logs/{inside}")
        # If the host moved a ref and then packed it, only the reflog shows that.
        judged += [change for change in every if change.path in reflogs]
        return find_conflicts(judged, set(), self._host, self._upper, self._since_ns, self._published)

    def _inside(self, change: Change) -> str:
        return git_layout.within(self._tree.git_dirs, change.path)

    def _changes_now(self, sealed: Sealed) -> list[Change]:
        self._upper.room = MAX_ENTRIES
        return self._compare(sealed).changes

    def _hold(
        self, every: list[Change], is_wanted: Callable[[Change], bool], label: str, holding: int
    ) -> dict[Change, str]:
        """The wanted changes in order, each with the name of its copy."""
        wanted = {change for change in every if is_wanted(change)}
        parents = {parent for change in wanted if change.action == "write" for parent in ancestors(change.path)}
        modes = {change.path: change.mode for change in every if change.action == "chmod"}
        changes = [
            Change("mkdir", change.path, modes[change.path]) if change.action == "mkdir" else change
            for change in every
            if change in wanted or (change.action == "mkdir" and change.path in parents)
        ]
        changes.sort(key=lambda change: git_layout.turn(self._inside(change)))
        held = {change: f"{label}-{number}" for number, change in enumerate(changes)}
        for change, name in held.items():
            if change.action == "write":
                self._make(change, name, holding)
        return held

    def _release(self, held: dict[Change, str], holding: int, published_file: BinaryIO) -> None:
        if not held:
            return
        copies = {each.path: os.stat(name, dir_fd=holding) for each, name in held.items() if each.action == "write"}
        entry = entry_for({change.path: copies.get(change.path) for change in held})
        if published_file.tell() + len(entry) > MAX_PUBLISHED_BYTES:
            raise Refusal("the jail's history has changed too often")
        published_file.write(entry)
        published_file.flush()
        for change, name in held.items():
            self._step(change, name, holding)

    def _is_new_object(self, change: Change) -> bool:
        is_object = change.action == "write" and git_layout.is_object(self._inside(change))
        return is_object and not self._host.status(change.path)

    def _is_new_pointer(self, change: Change) -> bool:
        if not git_layout.is_pointer(inside := self._inside(change)):
            return False
        if change.action != "write":
            return change.action in ("delete", "rmdir") and (inside.startswith("refs/") or inside == "shallow")
        present = self._host.status(change.path)
        return not present or not has_same_content(self._host, self._upper, change.path, present)
