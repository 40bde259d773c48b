"""Arithmetic on normalised paths, which are absolute except for `is_within` and `is_below`. No I/O."""

from collections.abc import Container, Iterator


def is_within(path: str, directory: str) -> bool:
    return path == directory or is_below(path, directory)


def is_below(path: str, directory: str) -> bool:
    return path != "/" if directory == "/" else path.startswith(directory + "/")


def relative(path: str, directory: str) -> str:
    return path[len(directory) :].lstrip("/")


def rebase(path: str, old: str, new: str) -> str:
    rest = relative(path, old)
    return f"{new.rstrip('/')}/{rest}" if rest else new


def ancestors(path: str) -> Iterator[str]:
    """Nearest first, ending with the root."""
    while path != "/":
        yield (path := path.rpartition("/")[0] or "/")


def nearest_above(path: str, candidates: Container[str]) -> str | None:
    return next((ancestor for ancestor in ancestors(path) if ancestor in candidates), None)
