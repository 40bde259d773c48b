"""Reading a directory tree without ever following a link."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandboxd import linux

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def split(path: str) -> tuple[str, str]:
    directory, _, name = path.rpartition("/")
    return directory, name


def ancestors(path: str) -> Iterator[str]:
    """Nearest first, without the top."""
    while path := path.rpartition("/")[0]:
        yield path


def is_directory(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


class Tree:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def open(self, path: str, flags: int = os.O_PATH) -> int:
        return linux.open_without_links(path, flags, beneath=self.fd)

    def open_file(self, path: str) -> int:
        return self.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)

    def status(self, path: str) -> os.stat_result | None:
        try:
            fd = self.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        try:  # this runs several times for each changed file, and `closing` is slower
            return os.fstat(fd)
        finally:
            os.close(fd)

    def entries(self, path: str) -> dict[str, os.stat_result]:
        with linux.closing(self.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd, os.scandir(fd) as found:
            return {entry.name: entry.stat(follow_symlinks=False) for entry in found}

    def handle(self, path: str) -> bytes | None:
        with suppress(OSError), linux.closing(self.open(path, os.O_PATH | os.O_NOFOLLOW)) as fd:
            return linux.file_handle(fd)
        return None

    def is_writable(self, directory: str) -> bool:
        return os.access(directory or ".", os.W_OK | os.X_OK, dir_fd=self.fd, effective_ids=True)

    def read_link(self, path: str) -> str:
        with linux.closing(self.open(path, os.O_PATH | os.O_NOFOLLOW)) as fd:
            return os.readlink("", dir_fd=fd)
