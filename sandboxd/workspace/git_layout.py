"""What a git directory is, and which parts of one are history rather than instructions. No I/O."""

import re
from collections.abc import Container, Iterable
from typing import Literal

# A directory of any name that holds these is a repository to git.
MARKERS = ("HEAD", "objects", "refs", "commondir")
# Through these, a git directory makes git run programs.
INSTRUCTIONS = ("config", "config.worktree", "hooks", "commondir")
# No ref changes without a change to one of these, or below it.
HOLD_REFS = ("HEAD", "refs", "packed-refs", "reftable", "worktrees", "modules")

_HISTORY = {"HEAD", "index", "logs", "objects", "packed-refs", "refs", "reftable", "shallow"}
_BORROWING = {("objects", "info", "alternates"), ("objects", "info", "http-alternates")}
# Git gives a file such a name only once it is whole.
_OBJECT = re.compile(
    r"(lfs/)?objects/([0-9a-f]+/)+[0-9a-f]+|objects/pack/pack-[0-9a-f]+\.(pack|idx|rev|promisor)"
    r"|sharedindex\.[0-9a-f]+|reftable/[^/]+\.ref"
)
_POINTER = re.compile(r"HEAD|index|shallow|packed-refs|refs/.+|reftable/tables\.list")


def is_dot_git(name: str) -> bool:
    return name.lower() == ".git"


def is_git_dir(names: Container[str]) -> bool:
    return "HEAD" in names and ("commondir" in names or ("objects" in names and "refs" in names))


def role(parts: tuple[str, ...]) -> Literal["history", "container", "other"]:
    """Of a path in a git directory. A container is a directory that may hold history further down."""
    top = parts[0]
    if parts in _BORROWING:
        return "other"
    if top in _HISTORY or top.startswith("sharedindex.") or parts[:2] == ("lfs", "objects"):
        return "history"
    return "container" if top in ("modules", "worktrees") or parts == ("lfs",) else "other"


def within(git_dirs: Iterable[str], path: str) -> str:
    """The path from the nearest of them, which is what the next three take."""
    tops = (f"{top}/" for top in git_dirs)
    return path.removeprefix(max(filter(path.startswith, tops), key=len, default=""))


def is_object(path: str) -> bool:
    """A file that never changes, and means nothing until a pointer leads to it."""
    return bool(_OBJECT.fullmatch(path))


def is_pointer(path: str) -> bool:
    """A file that names objects or refs. Not one that could help make a git directory among the refs."""
    is_plain = not path.endswith(".lock") and {"objects", "commondir"}.isdisjoint(path.split("/"))
    return is_plain and bool(_POINTER.fullmatch(path))


def turn(path: str) -> int:
    """Sorted by this, a file comes after those that it leads git to."""
    if path in ("HEAD", "index"):
        return 2
    return int(path.partition("/")[0] == "refs" or path.endswith(".idx"))
