"""Once a jail is dead, takes hooks and configuration from the repositories that it made by direct writes.

Such a write looks like the host's own, so nothing is deleted, and a repository that can run nothing is left as it is.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from sandboxd import linux
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User, acting_as, become_master_of_own_files
from sandboxd.workspace.git_config import read_plain
from sandboxd.workspace.git_layout import INSTRUCTIONS, is_dot_git
from sandboxd.workspace.tree import Tree, is_directory, join, split
from sandboxd.workspace.types import MAX_LISTED, TreeReport, Withheld, is_too_deep

_TICK_NS = 10_000_000  # by which the clock of files may lag
_MAX_CONFIG_BYTES = 64 << 10
# Each key, with its values. They are matched apart, since the middle of a key may hold any text.
_HARMLESS = {
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks)": r"\w+",
    r"extensions\.(objectformat|refstorage)|branch\..+\.remote": r"\w+",
    r"user\.(name|email)|remote\..+\.(fetch|tagopt)|branch\..+\.merge": ".*",
    r"remote\..+\.url": "https?://.*",
}
_REASON = "git would have obeyed it, so it now ends in .withheld-*"


class DirectTree(Struct, frozen=True):
    path: str
    owner: User
    git_dirs: list[tuple[int, int]]  # the device and inode of each that the plan protects


class Sweep(Message, frozen=True):
    """Answered by Swept."""

    caller: User
    tree: DirectTree
    since_ns: int


class Swept(Message, frozen=True):
    report: TreeReport


def sweep(job: Sweep) -> Swept:
    with acting_as(job.caller):
        host = Tree(linux.open_without_links(job.tree.path))
    become_master_of_own_files(job.tree.owner)
    withheld = []
    for path in _planted(host, {*job.tree.git_dirs}, job.since_ns - _TICK_NS):
        directory, name = split(path)
        try:
            with linux.closing(host.open(directory)) as fd:
                os.rename(name, f"{name[:50]}.withheld-{os.urandom(4).hex()}", src_dir_fd=fd, dst_dir_fd=fd)
            withheld.append(Withheld(path, _REASON))
        except OSError as error:
            withheld.append(Withheld(path, f"git may obey it, and renaming it failed ({error.strerror}); remove it"))
    return Swept(TreeReport(withheld=withheld[:MAX_LISTED], withheld_count=len(withheld)))


def _planted(host: Tree, protected: set[tuple[int, int]], since_ns: int) -> Iterator[str]:
    pending = [""]
    while pending:
        directory = pending.pop()
        with suppress(OSError):
            with linux.closing(host.open(directory, os.O_RDONLY | os.O_DIRECTORY)) as fd, os.scandir(fd) as entries:
                status, names = os.fstat(fd), {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
            if (status.st_dev, status.st_ino) in protected:
                continue
            is_new, planted = status.st_ctime_ns > since_ns, []
            if is_too_deep(directory):  # links could still lead git there
                yield from [directory] * is_new
                continue
            # `git init` would finish one that has only the name. A later run could add `objects`.
            is_named = is_dot_git(split(directory)[1])
            if is_named or ("HEAD" in names and ("refs" in names or "commondir" in names)):
                parts = [join(directory, name) for name in ("HEAD", "refs", *INSTRUCTIONS) if name in names]
                if (is_named and is_new) or any(_has_changed(host, path, since_ns) for path in parts):
                    planted = [name for name in INSTRUCTIONS if name in names and _can_act(host, directory, name)]
            pending += (join(directory, name) for name, is_one in names.items() if is_one and name not in planted)
            yield from (join(directory, name) for name in planted)


def _has_changed(host: Tree, path: str, since_ns: int) -> bool:
    status = host.status(path)
    inside = _hooks(host, path).values() if path.endswith("hooks") and is_directory(status) else ()
    return any(each and each.st_ctime_ns > since_ns for each in (status, *inside))


def _can_act(host: Tree, directory: str, name: str) -> bool:
    if not (status := host.status(path := join(directory, name))):
        return False
    if name == "hooks" and is_directory(status):
        return bool(_hooks(host, path))
    if name != "config" or not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_CONFIG_BYTES:
        return True
    with open(host.open_file(path), "rb") as file:
        entries = read_plain(file.read(_MAX_CONFIG_BYTES))
    return entries is None or not all(_is_harmless(key, value or "") for key, value in entries)


def _is_harmless(key: str, value: str) -> bool:
    return any(re.fullmatch(keys, key) and re.fullmatch(values, value) for keys, values in _HARMLESS.items())


def _hooks(host: Tree, path: str) -> dict[str, os.stat_result]:
    return {name: status for name, status in host.entries(path).items() if not name.endswith(".sample")}
