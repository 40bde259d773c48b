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
from sandboxd.workspace.git_config import Entry, parse, render
from sandboxd.workspace.git_layout import INSTRUCTIONS, is_dot_git
from sandboxd.workspace.tree import Tree, is_directory, join, split
from sandboxd.workspace.types import MAX_LISTED, TreeReport, Withheld, is_too_deep

_TICK_NS = 10_000_000  # by which the clock of files may lag
_MAX_CONFIG_BYTES = 64 << 10
# With a bracket in the path, even an encoded one, git takes part of the path for the host.
_SSH_HOST = r"(?!.*(\[|%5[bB]))(ssh://(\w[\w.-]*@)?\w[\w.-]*(:\d+)?/|\w[\w.-]*@\w[\w.-]*:)"
# Each key, with its values. They are matched apart, since the middle of a key may hold any text.
_HARMLESS = {
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf|eol)": r"\w+",
    r"core\.sparsecheckout(cone)?|index\.sparse|extensions\.(objectformat|refstorage|worktreeconfig)": r"\w+",
    r"branch\..+\.(remote|rebase)|pull\.(rebase|ff)|gc\.auto": r"\w+",
    r"user\.(name|email)|remote\..+\.(fetch|tagopt)|branch\..+\.merge|submodule\.(.+\.)?active": ".*",
    r"(remote|submodule)\..+\.url": rf"((https?|file)://|\.{{0,2}}/|{_SSH_HOST}).*",
}
_CONFIGS = ("config", "config.worktree")
_TWO_UP = b"../..\n"  # a linked worktree's commondir, as git writes it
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
                os.rename(name, aside := f"{name[:50]}.withheld-{os.urandom(4).hex()}", src_dir_fd=fd, dst_dir_fd=fd)
                if name in _CONFIGS:
                    _keep_harmless(host, join(directory, aside), name, fd)
            withheld.append(Withheld(path, _REASON))
        except OSError as error:
            withheld.append(Withheld(path, f"git may obey it, and renaming it failed ({error.strerror}); remove it"))
    return Swept(TreeReport(withheld=withheld[:MAX_LISTED], withheld_count=len(withheld)))


def _keep_harmless(host: Tree, old: str, name: str, directory: int) -> None:
    """With no configuration at all, git misreads a repository that uses SHA-256 or reftable."""
    if (kept := [*filter(_is_harmless, _settings(host, old) or ())]) and (status := host.status(old)):
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o666
        with suppress(OSError), open(os.open(name, flags, mode, dir_fd=directory), "wb") as file:
            file.write(os.fsencode(render(kept)))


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
                is_changed = (is_named and is_new) or any(_has_changed(host, path, since_ns) for path in parts)
                if is_changed or ("commondir" in names and _has_lost_its_repository(host, directory)):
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
    if name == "commondir":
        return not (is_dot_git(split(_two_up(directory))[1]) and _content(host, path) == _TWO_UP)
    entries = _settings(host, path) if name in _CONFIGS else None
    return entries is None or not all(map(_is_harmless, entries))


def _has_lost_its_repository(host: Tree, worktree: str) -> bool:
    """Git would still obey the configuration there, which with no HEAD beside it is not examined."""
    return _content(host, join(worktree, "commondir")) == _TWO_UP and not host.status(join(_two_up(worktree), "HEAD"))


def _two_up(path: str) -> str:
    return split(split(path)[0])[0]


def _settings(host: Tree, path: str) -> list[Entry] | None:
    content = _content(host, path)
    return None if content is None else parse(content, os.defpath)


def _content(host: Tree, path: str) -> bytes | None:
    """None unless it is a small, regular file that can be read."""
    if (status := host.status(path)) and stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_CONFIG_BYTES:
        with suppress(OSError), open(host.open_file(path), "rb") as file:
            return file.read(_MAX_CONFIG_BYTES)
    return None


def _is_harmless(entry: Entry) -> bool:
    key, value = entry
    return any(re.fullmatch(keys, key) and re.fullmatch(values, value or "") for keys, values in _HARMLESS.items())


def _hooks(host: Tree, path: str) -> dict[str, os.stat_result]:
    return {name: status for name, status in host.entries(path).items() if not name.endswith(".sample")}
