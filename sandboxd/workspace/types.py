"""What is known of a staged tree, and what became of its changes. Paths inside a tree are relative to it."""

from typing import Literal

from msgspec import Struct

from sandboxd.processes.privileges import User

MAX_DEPTH = 200
MAX_PATH_BYTES = 4000
MAX_LISTED = 1000  # of the withheld and conflicting paths in a report
MAX_LISTING_BYTES = 8 << 20
KEPT_MODE_BITS = 0o1777  # no setuid or setgid

Action = Literal["delete", "rmdir", "mkdir", "chmod", "write", "take", "move", "copy", "text"]


class StagedTree(Struct, frozen=True):
    path: str
    inode: int
    mode: int
    layer: str  # the name of its directory in the run's scratch space
    owner: User  # who applies the changes
    hidden: list[str] = []  # the jail never saw these
    protected: list[str] = []  # it saw these, but may not change them
    git_dirs: list[str] = []
    # Git configuration as it may be written if its repository moves: no token, and no path to hooks.
    portable: dict[str, str] = {}


class Change(Struct, frozen=True, array_like=True):
    """`write` copies the jail's file, and `take` renames it or a directory. `move` and `copy` use the host's."""

    action: Action
    path: str
    mode: int = 0
    source: str = ""


class Withheld(Struct, frozen=True):
    path: str
    reason: str


class TreeReport(Struct, frozen=True):
    """If there are conflicts, nothing was applied."""

    written: int = 0
    deleted: int = 0
    withheld: list[Withheld] = []
    withheld_count: int = 0
    conflicts: list[str] = []


class Listing(Struct, frozen=True):
    """The files that a jail changed."""

    written: list[str] = []
    deleted: list[str] = []
    unlisted: int = 0  # those past MAX_LISTING_BYTES


def is_too_deep(path: str) -> bool:
    return path.count("/") >= MAX_DEPTH or len(path.encode(errors="surrogateescape")) > MAX_PATH_BYTES
