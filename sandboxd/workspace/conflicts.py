"""Finds changes that would destroy what the host wrote while the jail ran."""

import os
import stat

from sandboxd.workspace.published import Published
from sandboxd.workspace.tree import Tree, ancestors, is_directory, join, split
from sandboxd.workspace.types import Change

_BLOCK = 1 << 20


def find_conflicts(
    changes: list[Change], replaced: set[str], host: Tree, upper: Tree, since_ns: int, published: Published
) -> list[str]:
    def is_newer(path: str, status: os.stat_result | None) -> bool:
        return status is not None and status.st_ctime_ns > since_ns and not published.explains(path, status)

    moved = {change.source for change in changes if change.action == "move"}  # nothing of these is lost
    new_directories = {change.path for change in changes if change.action == "mkdir"}
    # All that is below a directory keeps its times when the host, or another run, moves it into place.
    unseen = {path for path in replaced - new_directories if is_newer(path, host.status(path))}
    unseen |= {path for path in replaced if not unseen.isdisjoint(ancestors(path))}
    conflicts = []
    for change in changes:
        parent = change.path.rpartition("/")[0]
        if (
            change.path in moved
            or parent in new_directories
            or (change.path in new_directories and change.action != "delete")
        ):
            continue
        present = host.status(change.path)
        if not present or not (is_newer(change.path, present) or parent in unseen):
            continue
        if is_directory(present) and change.action not in ("rmdir", "chmod"):
            continue  # its own removal is judged
        if not (change.action == "write" and has_same_content(host, upper, change.path, present)):
            conflicts.append(change.path or ".")
    return conflicts


def find_edits_of_what_is_gone(
    changes: list[Change], origins: dict[str, bytes], git_dirs: list[str], host: Tree, since_ns: int
) -> list[str]:
    """Not in git directories, where git touches objects that it may later pack."""

    def may_be_gone(path: str) -> bool:
        if host.status(path) or any(path.startswith(join(top, "")) for top in git_dirs):
            return False
        return not (parent := host.status(split(path)[0])) or parent.st_ctime_ns > since_ns

    edited = (change.path for change in changes if change.action == "write" and origins.get(change.path))
    if not (missing := [*filter(may_be_gone, edited)]):
        return []
    # If the jail gave it a new name, the host's file is still there to be deleted or replaced.
    displaced = {host.handle(change.path) for change in changes}
    return [path for path in missing if origins[path] not in displaced]


def settle_indexes(changes: list[Change], conflicts: list[str], git_dirs: list[str]) -> tuple[list[Change], list[str]]:
    """A mere `git status` rewrites the index, on either side. The jail's wins if it wrote any other history."""
    for git_dir in git_dirs:
        if (index := join(git_dir, "index")) in conflicts:
            conflicts = [path for path in conflicts if path != index]
            inside = join(git_dir, "")
            if not any(change.path.startswith(inside) and change.path != index for change in changes):
                changes = [change for change in changes if change.path != index]
    return changes, conflicts


def has_same_content(host: Tree, upper: Tree, path: str, present: os.stat_result) -> bool:
    written = upper.status(path)
    if not written or (written.st_mode, written.st_size) != (present.st_mode, present.st_size):
        return False
    if stat.S_ISLNK(present.st_mode):
        return host.read_link(path) == upper.read_link(path)
    with open(host.open_file(path), "rb") as ours, open(upper.open_file(path), "rb") as theirs:
        while block := ours.read(_BLOCK):
            if block != theirs.read(_BLOCK):
                return False
    return True
