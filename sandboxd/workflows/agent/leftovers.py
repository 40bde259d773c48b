"""What an agent leaves on the runner. Later steps, and actions' own last steps, search PATH and follow links."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandboxd.workflows.job import Job
from sandboxd.workflows.memory.files import remove

MAX_PATH_BYTES = 3800  # of a directory, so that the kernel takes the path of whatever is in it


class Leftovers:
    """Made before the run. `is_kept` says whether the agent's changes will reach the workspace."""

    def __init__(self, job: Job, is_kept: bool) -> None:
        self._shared, self._aside = job.shared, job.directory / "left"
        self._workspace = job.workspace if is_kept else None
        remove(self._aside)
        before = _entries(job.workspace) if is_kept else ()
        self._own_links = {(path, os.readlink(path)) for path, status in before if stat.S_ISLNK(status.st_mode)}
        for path, status in _entries(job.shared):
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                _separate(path)
            elif stat.S_ISLNK(status.st_mode) and path.is_dir():  # any other may be a program, as a venv's python is
                self._own_links.add((self._aside / path.relative_to(job.shared), os.readlink(path)))

    def set_aside(self) -> None:
        """In one move, so that nothing of it is found if this stage is killed."""
        if not self._aside.exists():
            self._shared.rename(self._aside)

    def hand_back(self) -> None:
        """For post-steps: as data, and with none of the agent's links."""
        for top in filter(None, (self._workspace, self._aside)):
            for path, status in _entries(top):
                if stat.S_ISDIR(status.st_mode):
                    path.rename(tempfile.mkdtemp(dir=self._aside.parent))
                elif stat.S_ISREG(status.st_mode):
                    if top == self._aside and status.st_mode & 0o111:
                        path.chmod(status.st_mode & 0o666)
                elif not (stat.S_ISLNK(status.st_mode) and (path, os.readlink(path)) in self._own_links):
                    path.unlink()
        self._aside.rename(self._shared)


def _separate(path: Path) -> None:
    """uv and pnpm install hard links to their caches, which the agent would write to."""
    handle, copy = tempfile.mkstemp(dir=path.parent)
    os.close(handle)
    os.replace(shutil.copy2(path, copy), path)


def _entries(top: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Of directories, only those too deep to look into. It opens up any that is locked."""
    waiting = [top]
    while waiting:
        try:
            status = (path := waiting.pop()).lstat()
        except FileNotFoundError:  # a step's server may be at work
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield path, status
            continue
        with suppress(PermissionError):  # another user's, which the agent could not have locked
            if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                path.chmod(status.st_mode | stat.S_IRWXU)
            if len(bytes(path)) > MAX_PATH_BYTES:
                yield path, status
            else:
                waiting += path.iterdir()
