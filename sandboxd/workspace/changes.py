"""Works out the changes that make the host hold what the jail saw, less what is withheld. Writes nothing.

A moved directory is spelled out as a move of each thing in it. So every path that appears on the host
meets the same rules, whether the jail wrote it there or renamed an ancestor.
"""

import os
import stat
from typing import NamedTuple

from sandboxd.workspace import git_layout
from sandboxd.workspace.seal import Marks
from sandboxd.workspace.tree import Tree, ancestors, is_directory, join
from sandboxd.workspace.types import (
    KEPT_MODE_BITS,
    MAX_DEPTH,
    MAX_PATH_BYTES,
    Change,
    StagedTree,
    Withheld,
    is_too_deep,
)

NOT_HISTORY = "only history is carried from a git directory"
GIT_POINTER = "a .git file or link made in the jail"
WOULD_ARM = "it would turn existing files into git's hooks or configuration"
HIDDEN = "the path is hidden from the jail"
PROTECTED = "git's hooks, its configuration or another worktree lie there"
UPROOTED = "its repository moved, so its tokens and its paths to hooks and configuration were dropped"
SPECIAL = "a special file"
TOO_DEEP = f"the path is over {MAX_DEPTH} levels or {MAX_PATH_BYTES} bytes"


class _Node(NamedTuple):
    """Something that the jail saw."""

    status: os.stat_result
    in_upper: bool  # at its own path
    origin: str | None  # the host's file that it is, or the host's directory that it overlays


class _InGit(NamedTuple):
    """A place in a git directory."""

    parts: tuple[str, ...]
    base: str | None  # the host's directory that supplies whatever the jail may not


class Comparison:
    def __init__(self, tree: StagedTree, host: Tree, upper: Tree, marks: Marks, reserved: str, since_ns: int) -> None:
        self.changes: list[Change] = []  # in the order to make them
        self.withheld: list[Withheld] = []
        self.git_dirs: list[str] = []
        self.carried: set[str] = set()  # what the changes make just as it is in the upper layer
        self.replaced: set[str] = set()  # directories of the host whose content the jail did not build on
        self._uprooted: set[str] = set()  # git directories that moved
        self._since_ns = since_ns
        self._host, self._upper, self._marks = host, upper, marks
        self._hidden = set(tree.hidden)
        self._protected = {*tree.hidden, *tree.protected, reserved}
        self._above_protected = {parent for path in self._protected for parent in ancestors(path)}
        self._known_git_dirs = set(tree.git_dirs)
        self._portable = tree.portable
        self._directory("", _Node(os.fstat(upper.fd), True, ""), os.fstat(host.fd), None)

    def _place(self, path: str, node: _Node | None, present: os.stat_result | None, git: _InGit | None) -> None:
        """Make `path`, where the host has `present`, hold `node`."""
        if node and not node.in_upper and node.origin == path:
            return
        if path in self._protected or is_too_deep(path):
            if (node or path not in self._hidden) and (node or present):
                self._withhold(path, TOO_DEEP if is_too_deep(path) else HIDDEN if path in self._hidden else PROTECTED)
        elif node is None:
            if present:
                self._remove(path, present)
        elif is_directory(node.status):
            self._directory(path, node, present, git)
        else:
            self._file(path, node, present)

    def _file(self, path: str, node: _Node, present: os.stat_result | None) -> None:
        mode = node.status.st_mode
        if git_layout.is_dot_git(_name(path)) and node.in_upper:
            return self._withhold(path, GIT_POINTER)
        if path in self._above_protected:
            is_hidden = any(hidden.startswith(f"{path}/") for hidden in self._hidden)
            return self._withhold(path, HIDDEN if is_hidden else PROTECTED)
        if not stat.S_ISREG(mode) and not stat.S_ISLNK(mode):
            self._withhold(path, SPECIAL)
            return self._place(path, None, present, None)
        if self._would_point_elsewhere(path, node):
            return self._withhold(path, UPROOTED)
        if present and is_directory(present) and not self._remove(path, present):
            return self._withhold(path, TOO_DEEP)
        if node.origin is None:
            self.carried.add(path)
            return self.changes.append(Change("write", path, mode & KEPT_MODE_BITS))
        if node.origin in self._portable:
            self._withhold(path, UPROOTED)
            return self.changes.append(Change("text", path, mode & KEPT_MODE_BITS, node.origin))
        return self.changes.append(Change("move", path, mode & KEPT_MODE_BITS, node.origin))

    def _would_point_elsewhere(self, path: str, node: _Node) -> bool:
        """A relative path in a git directory that has moved could now lead to what the jail wrote."""
        if stat.S_ISLNK(node.status.st_mode):
            return not self._uprooted.isdisjoint(("", *ancestors(path)))
        return _name(path) == "commondir" and path.rpartition("/")[0] in self._uprooted

    def _remove(self, path: str, present: os.stat_result) -> bool:
        """Returns whether all of it goes."""
        if path in self._protected or is_too_deep(path):
            self._place(path, None, present, None)
            return False
        if not is_directory(present):
            self.changes.append(Change("delete", path))
            return True
        removed = [self._remove(join(path, name), child) for name, child in self._host.entries(path).items()]
        if all(removed):
            self.changes.append(Change("rmdir", path))
        return all(removed)

    def _directory(self, path: str, node: _Node, present: os.stat_result | None, git: _InGit | None) -> None:
        mode, exists = node.status.st_mode & KEPT_MODE_BITS, is_directory(present)
        written = self._upper.entries(path) if node.in_upper else {}
        disarmed: tuple[str, ...] = ()
        if self._will_be_git_dir(path, node, written):
            outer, (git, disarmed) = git, self._enter_git_dir(path, node, exists)
            if git.base not in (None, path) and not (outer and outer.base == git.base):
                self._uprooted.add(path)
        if not exists:
            if present and git_layout.is_dot_git(_name(path)):
                return self._withhold(path, NOT_HISTORY)
            if present:
                self._remove(path, present)
            self.changes.append(Change("mkdir", path))
            if node.in_upper:
                self.carried.add(path)

        if exists and node.origin == path and (git is None or git.base == path):
            # All that is not in the upper layer is in place already, however much that is.
            held = below = {name: status for name in written if (status := self._host.status(join(path, name)))}
            names = set(written)
        else:
            held = self._host.entries(path) if exists else {}
            below = {} if node.origin is None else self._host.entries(node.origin)
            inherited = self._host.entries(git.base) if git and git.base not in (None, path, node.origin) else {}
            # overlayfs marks any new directory as replacing its namesake, even one that the host made later.
            older = (name for name, status in held.items() if status.st_ctime_ns <= self._since_ns)
            names = {*written, *older, *below, *inherited}
            self.replaced.add(path)
        for name in sorted(names):
            child_path = join(path, name)
            child = self._child(child_path, node, written.get(name), below.get(name))
            if git is None:
                self._place(child_path, child, held.get(name), None)
            else:
                self._place_in_git(child_path, child, held.get(name), git, name in disarmed)

        is_ours = present and present.st_uid == os.geteuid() and git is None
        if not present or not exists or (is_ours and mode != present.st_mode & KEPT_MODE_BITS):
            self.changes.append(Change("chmod", path, mode))
        return None

    def _child(
        self, path: str, parent: _Node, written: os.stat_result | None, below: os.stat_result | None
    ) -> _Node | None:
        """What overlayfs showed at `path`."""
        namesake = None if parent.origin is None else join(parent.origin, _name(path))
        if written is None:
            return _Node(below, False, namesake) if below and namesake not in self._hidden else None
        if stat.S_ISCHR(written.st_mode):  # a whiteout; a jail cannot make devices
            return None
        if not is_directory(written):
            return _Node(written, True, None)
        origin = namesake if is_directory(below) else None
        if path in self._marks:
            origin = mark = self._marks[path]
            if mark is not None:
                sibling = None if parent.origin is None else join(parent.origin, mark)
                origin = mark[1:] if mark.startswith("/") else sibling
                if origin is None or not is_directory(self._host.status(origin)):
                    origin = None
        return _Node(written, True, None if origin in self._hidden else origin)

    def _will_be_git_dir(self, path: str, node: _Node, written: dict[str, os.stat_result]) -> bool:
        """Deleted markers count as present, so a repository cannot be unmade, edited, and made again."""
        if git_layout.is_dot_git(_name(path)) or self._known_git_dirs & {path, node.origin}:
            return True
        if "HEAD" not in written and not self._names_on_host(node.origin, ("HEAD",)):
            return False
        return git_layout.is_git_dir({*written, *self._names_on_host(node.origin, git_layout.MARKERS)})

    def _was_git_dir(self, path: str | None) -> bool:
        return path in self._known_git_dirs or git_layout.is_git_dir(self._names_on_host(path, git_layout.MARKERS))

    def _names_on_host(self, directory: str | None, names: tuple[str, ...]) -> set[str]:
        return set() if directory is None else {name for name in names if self._host.status(join(directory, name))}

    def _enter_git_dir(self, path: str, node: _Node, exists: bool) -> tuple[_InGit, tuple[str, ...]]:
        """Also returns the names that the jail may not supply here, history though they are."""
        self.git_dirs.append(path)
        if self._was_git_dir(node.origin):
            return _InGit((), node.origin), ()
        if not exists:
            return _InGit((), None), ()
        # An earlier run may have left a `config` here, when this was a directory like any other.
        is_armed = not self._was_git_dir(path) and self._names_on_host(path, git_layout.INSTRUCTIONS)
        return _InGit((), path), git_layout.MARKERS if is_armed else ()

    def _place_in_git(
        self, path: str, node: _Node | None, present: os.stat_result | None, git: _InGit, disarmed: bool
    ) -> None:
        name = _name(path)
        here = _InGit((*git.parts, name), None if git.base is None else join(git.base, name))
        original = None if here.base is None else self._host.status(here.base)
        match "other" if disarmed else git_layout.role(here.parts):
            case "history":
                carried = node is None or is_directory(node.status) or stat.S_ISREG(node.status.st_mode)
            case "container":
                carried = all(is_directory(status) for status in (node and node.status, original) if status)
            case _:
                carried = False
        if carried:
            return self._place(path, node, present, here if is_directory(original) else _InGit(here.parts, None))
        if (node and (node.in_upper or node.origin != here.base)) or (original and not node):
            for leaf in self._leaves(path, node):
                self._withhold(leaf, WOULD_ARM if disarmed else NOT_HISTORY)
        unchanged = _Node(original, False, here.base) if original and here.base not in self._hidden else None
        return self._place(path, unchanged, present, None)

    def _leaves(self, path: str, node: _Node | None) -> list[str]:
        is_listable = node and node.in_upper and is_directory(node.status) and not is_too_deep(path)
        return [join(path, name) for name in sorted(self._upper.entries(path) if is_listable else ())] or [path]

    def _withhold(self, path: str, reason: str) -> None:
        self.withheld.append(Withheld(path, reason))


def _name(path: str) -> str:
    return path.rpartition("/")[2]
