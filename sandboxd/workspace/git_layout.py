"""What a git directory is, and which parts of one are history rather than instructions. No I/O."""

import re
from collections.abc import Container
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
_OBJECT = re.compile(r"(lfs/)?objects/([0-9a-f]+/)+[0-9a-f]+|objects/pack/pack-[0-9a-f]+\.(pack|idx|rev|promisor)")
_POINTER = re.compile(r"HEAD|index|sharedindex\.[0-9a-f]+|shallow|packed-refs|refs/.+|reftable/(tables\.list|.+\.ref)")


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


def is_object(path: str) -> bool:
    """Of a path in a git directory, as are the next two."""
    return bool(_OBJECT.fullmatch(path))


def is_pointer(path: str) -> bool:
    """A file that names objects or refs."""
    return bool(_POINTER.fullmatch(path)) and not path.endswith(".lock")


def turn(path: str) -> int:
    """Sorted by this, a file comes after those that it leads git to."""
    if path in ("HEAD", "index"):
        return 2
    return int(path.partition("/")[0] == "refs" or path.endswith((".idx", "/tables.list")))
