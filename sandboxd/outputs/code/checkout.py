"""What a checkout's files say, without running git, which would obey its configuration."""

import os
import re

COMMIT_ID = "[0-9a-f]{40}"
_MAX_FILE_BYTES = 64 << 20


def directories(workspace: str) -> tuple[str, str]:
    """Its own git directory, and the one that it shares with other worktrees. Neither need exist."""
    own = os.path.join(workspace, ".git")
    if (pointer := _text(own)).startswith("gitdir: "):
        own = os.path.join(workspace, pointer.removeprefix("gitdir: "))
    return own, os.path.join(own, _text(own, "commondir"))


def start_of(workspace: str) -> str | None:
    """The commit that is checked out."""
    own, shared = directories(workspace)
    value = _text(own, "HEAD")
    for _ in range(5):  # as deep as git follows
        if not value.startswith("ref: refs/") or ".." in value:
            break
        name = value.removeprefix("ref: ")
        value = _text(shared, name) or _packed(shared, name)
    return value if re.fullmatch(COMMIT_ID, value) else None


def _packed(directory: str, name: str) -> str:
    before, found, _ = f"{_text(directory, 'packed-refs')}\n".partition(f" {name}\n")
    return before.rpartition("\n")[2] if found else ""


def _text(*parts: str) -> str:
    path = os.path.join(*parts)
    if not os.path.isfile(path):
        return ""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.read(min(os.fstat(file.fileno()).st_size, _MAX_FILE_BYTES))).strip()
    except OSError:
        return ""
