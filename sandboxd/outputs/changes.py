"""Proposed commits as data. This is what is vetted, and what is pushed."""

from dataclasses import dataclass

REGULAR, EXECUTABLE, LINK, SUBMODULE = 0o100644, 0o100755, 0o120000, 0o160000


@dataclass(frozen=True)
class FileChange:
    """Where the file is absent, its content is None and its mode 0."""

    path: str
    old: bytes | None
    new: bytes | None
    old_mode: int = REGULAR
    new_mode: int = REGULAR


@dataclass(frozen=True)
class Commit:
    message: str
    files: list[FileChange]


@dataclass(frozen=True)
class Changes:
    base: str  # the commit that the first one follows
    commits: list[Commit]

    @property
    def files(self) -> list[FileChange]:
        """Of every commit, since what a later one takes back is published too."""
        return [file for commit in self.commits for file in commit.files]
