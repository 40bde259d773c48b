"""What a git directory is, and which parts of one are history rather than instructions. No I/O."""

from collections.abc import Container
from typing import Literal

# A directory of any name that holds these is a repository to git.
MARKERS = ("HEAD", "objects", "refs", "commondir")
# Through these, a git directory makes git run programs.
INSTRUCTIONS = ("config", "config.worktree", "hooks", "commondir")

_HISTORY = {"HEAD", "index", "logs", "objects", "packed-refs", "refs", "reftable", "shallow"}
_BORROWING = {("objects", "info", "alternates"), ("objects", "info", "http-alternates")}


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
