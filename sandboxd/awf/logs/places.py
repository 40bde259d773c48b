"""Makes the log files, in directories that the agent may have had a hand in.

Each path is resolved once, before the run, and from then on no link is followed. What was made is held open, so that
whatever else is at its name after the run can be told from it.
"""

import os
import stat

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.paths import is_within

_MAX_LINKS = 40
_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK


def behind_sudo() -> tuple[int, int] | None:
    """Who typed the command, and whose later steps must read and delete the logs."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    return (int(uid), int(gid)) if os.geteuid() == 0 and uid.isdecimal() and gid.isdecimal() else None


def temporary_directory() -> str:
    return os.path.realpath(os.environ.get("TMPDIR") or "/tmp")


class Places:
    def __init__(self, writable: list[str]) -> None:
        """`writable` are the real paths that the jail may write to."""
        self._writable, self._owner = writable, behind_sudo()
        self._held: dict[str, int] = {}
        self.has_run = False

    def resolve(self, path: str) -> str:
        """The real path, unless it leads through a link that an earlier agent or a checkout could have left."""
        real, names, links = "/", os.path.join(os.getcwd(), path).split("/"), 0
        while names:
            here = os.path.normpath(os.path.join(real, names.pop(0)))
            if not os.path.islink(here):
                real = here
            elif self._is_writable(here):
                raise Refusal(f"{here} is a link where an agent can write; give the logs' real path, or remove it")
            elif (links := links + 1) > _MAX_LINKS:
                raise Refusal(f"{path} leads through over {_MAX_LINKS} links; give the logs' real path")
            else:
                target = os.readlink(here)
                real, names = "/" if target.startswith("/") else real, target.split("/") + names
        return real

    def make_private(self, path: str) -> bool:
        """False if the name is taken, which in /tmp could be by anyone."""
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            return False
        if self._owner:
            os.chown(path, *self._owner, follow_symlinks=False)
        return True

    def open(self, directory: str, name: str) -> int:
        """A regular file, for appending, with all that the one first opened holds. `name` may have directories too."""
        path, fd = "", os.open("/", _DIRECTORY)
        parts = [part for part in f"{directory}/{name}".split("/") if part]
        for depth, part in enumerate(parts, 1):
            parent, path = fd, f"{path}/{part}"
            try:
                fd = self._claim(parent, part, path, is_file=depth == len(parts))
            except OSError as error:
                raise Refusal(f"cannot write logs to {path}: {error.strerror}; choose another directory") from None
            finally:
                os.close(parent)
            if not self.has_run and is_within(path, directory) and path not in self._held:
                self._held[path] = os.dup(fd)
        if not os.path.sameopenfile(fd, earlier := self._held[path]) and not os.fstat(fd).st_size:
            os.lseek(earlier, 0, os.SEEK_SET)
            while data := os.read(earlier, 1 << 20):
                os.write(fd, data)
        return fd

    def _claim(self, parent: int, name: str, path: str, is_file: bool) -> int:
        try:
            found = os.lstat(name, dir_fd=parent)
        except FileNotFoundError:
            found = None
        if found and self._is_planted(path, found, is_file):
            if stat.S_ISDIR(found.st_mode):
                os.rename(name, f"{name}.displaced-{os.urandom(4).hex()}", src_dir_fd=parent, dst_dir_fd=parent)
            else:
                os.unlink(name, dir_fd=parent)
            say(f"{path} was not what sandboxd had put there, and has been replaced")
            found = None
        if not found and not is_file:
            try:  # noqa: SIM105  contextlib is slow to import
                os.mkdir(name, 0o755, dir_fd=parent)
            except FileExistsError:
                pass  # another run is making the same
        fd = os.open(name, _FILE if is_file else _DIRECTORY, 0o644, dir_fd=parent)
        if not found and self._owner:
            os.chown(f"/proc/self/fd/{fd}", *self._owner)
        if not found and self.has_run and path in self._held and not is_file:
            self._held[path] = os.dup(fd)
        if found and self.has_run and not is_file and ~found.st_mode & stat.S_IRWXU and self._is_writable(path):
            os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(found.st_mode) | stat.S_IRWXU)  # the agent locked us out
        return fd

    def _is_planted(self, path: str, found: os.stat_result, is_file: bool) -> bool:
        if self.has_run and path in self._held and self._is_writable(path):
            return not os.path.samestat(found, os.fstat(self._held[path]))
        if is_file:
            return not stat.S_ISREG(found.st_mode) or found.st_nlink > 1
        return self.has_run and not stat.S_ISDIR(found.st_mode)

    def _is_writable(self, path: str) -> bool:
        return any(is_within(path, top) for top in self._writable)
