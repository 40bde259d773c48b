"""Applies changes in two phases, so that a failure loses nothing and an interruption can be resumed.

First every new file is made in a holding directory inside the tree, and nothing else is touched.
Then the list of changes goes to a journal, and is carried out by steps that are safe to repeat.
What needs no copy skips the first phase, and stays in the upper layer until its step renames it.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import BinaryIO

from msgspec import Struct

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.processes.channel import decode, encode
from sandboxd.workspace.changes import Comparison
from sandboxd.workspace.conflicts import find_conflicts, find_edits_of_what_is_gone, settle_indexes
from sandboxd.workspace.diff import render, warn_of
from sandboxd.workspace.git_layout import is_dot_git
from sandboxd.workspace.published import Published
from sandboxd.workspace.seal import Sealed
from sandboxd.workspace.taking import taking_what_is_plain
from sandboxd.workspace.tree import Tree, is_directory, join, split
from sandboxd.workspace.types import MAX_LISTED, MAX_LISTING_BYTES, Change, Listing, StagedTree, TreeReport

_MAKES_A_FILE = ("write", "move", "copy", "text")
_ALREADY_DONE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)


class _Journal(Struct):
    changes: list[Change]
    report: TreeReport


class Application:
    def __init__(
        self, tree: StagedTree, host: Tree, upper: Tree, run_id: str, since_ns: int, published: Published
    ) -> None:
        self._since_ns, self._published = since_ns, published
        self._tree, self._host, self._upper = tree, host, upper
        self._holding = f".sandboxd-{run_id}"
        self._bequeathers: dict[str, str | None] = {}
        self._changes: list[Change] = []
        self._first_names: dict[tuple[int, int], str] = {}

    def run(self, sealed: Sealed, journal_file: BinaryIO, force: bool) -> TreeReport:
        if (recorded := journal_file.read()).endswith(b"\n"):
            journal: _Journal = decode(recorded, _Journal)
            self._changes = journal.changes
        else:
            self.clear_holding()
            comparison = self._compare(sealed)
            journal = self._decide(comparison, sealed, force)
            self._changes = journal.changes
            if journal.report.conflicts or not journal.changes:
                return journal.report
            try:
                journal.changes = self._prepare(journal.changes, comparison, sealed)
                journal_file.seek(0)
                journal_file.truncate()
                journal_file.write(encode(journal) + b"\n")
                journal_file.flush()
            except BaseException:
                self.clear_holding()
                raise
        self._commit(journal.changes)
        return journal.report

    def listing(self, sealed: Sealed | None = None) -> Listing:
        """Of what `run` was to do, or else of these changes."""
        written, deleted, room, unlisted = list[str](), list[str](), MAX_LISTING_BYTES, 0
        for change in self._compare(sealed).changes if sealed else self._changes:
            if change.action == "delete" or change.action in _MAKES_A_FILE:
                if (room := room - len(change.path) - 3) < 0:
                    unlisted += 1
                else:
                    (deleted if change.action == "delete" else written).append(change.path)
        return Listing(written, deleted, unlisted)

    def preview(self, sealed: Sealed) -> Iterator[bytes]:
        comparison = self._compare(sealed)
        yield from warn_of(self._decide(comparison, sealed, force=False).report.conflicts)
        # Not every directory that the jail made look like one, or it could hide edits there.
        named = (path for path in comparison.git_dirs if is_dot_git(path.rpartition("/")[2]))
        if "" not in (git_dirs := [*self._tree.git_dirs, *named]):  # or it is a worktree's repository, all history
            yield from render(_copying_what_stays(comparison.changes), git_dirs, self._host, self._upper)

    def clear_holding(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._holding, dir_fd=self._host.fd)

    def _compare(self, sealed: Sealed) -> Comparison:
        comparison = Comparison(self._tree, self._host, self._upper, sealed.marks, self._holding, self._since_ns)
        comparison.changes = self._published.amend(comparison.changes, self._tree.git_dirs, self._host, self._upper)
        return comparison

    def _decide(self, comparison: Comparison, sealed: Sealed, force: bool) -> _Journal:
        changes, conflicts = _copying_what_stays(comparison.changes), list[str]()
        if not force:
            conflicts = find_conflicts(
                changes, comparison.replaced, self._host, self._upper, self._since_ns, self._published
            )
            conflicts += find_edits_of_what_is_gone(
                changes, sealed.origins, comparison.git_dirs, self._host, self._since_ns
            )
            changes, conflicts = settle_indexes(changes, conflicts, comparison.git_dirs)
        report = TreeReport(
            written=sum(change.action in _MAKES_A_FILE for change in changes),
            deleted=sum(change.action == "delete" for change in changes),
            withheld=comparison.withheld[:MAX_LISTED],
            withheld_count=len(comparison.withheld),
            conflicts=conflicts[:MAX_LISTED],
        )
        return _Journal(changes, report)

    def _prepare(self, changes: list[Change], comparison: Comparison, sealed: Sealed) -> list[Change]:
        """Returns the changes that are left to commit."""
        new = {change.path for change in changes if change.action == "mkdir"}
        for directory in {split(change.path)[0] for change in changes if change.action != "chmod"} - new:
            if not self._host.is_writable(directory):
                raise Refusal(f"{os.path.join(self._tree.path, directory)} is not writable")
        os.mkdir(self._holding, 0o700, dir_fd=self._host.fd)
        with linux.closing(self._host.open(self._holding)) as holding:
            if self._shares_a_mount(holding):
                changes = self._taking(changes, comparison, sealed)
            for number, change in enumerate(changes):
                if change.action in _MAKES_A_FILE:
                    try:
                        self._make(change, str(number), holding)
                    except OSError as error:
                        raise _failure(change, error) from None
        return changes

    def _shares_a_mount(self, holding: int) -> bool:
        """A link fails wherever a rename would: across mounts, subvolumes and project quotas."""
        try:
            with linux.closing(_nameless_file(self._upper.fd)) as probe:
                _give_name(probe, "probe", holding)
        except OSError:
            return False
        os.unlink("probe", dir_fd=holding)
        return True

    def _taking(self, changes: list[Change], comparison: Comparison, sealed: Sealed) -> list[Change]:
        @cache
        def is_open(directory: str) -> bool:
            return self._upper.is_writable(directory) and self._bequeather(directory) is None

        def may_take(change: Change) -> bool:
            """Not if it has anything to inherit, from its directory or from the file that it is an edit of."""
            directory = split(change.path)[0]
            return is_open(directory) and (directory in comparison.replaced or not self._host.status(change.path))

        return taking_what_is_plain(changes, comparison.carried, sealed.is_plain, may_take)

    def _make(self, change: Change, name: str, holding: int) -> None:
        if change.action == "text":
            with open(self._create(change.path, name, holding), "wb") as file:
                file.write(os.fsencode(self._tree.portable[change.source]))
                return os.fchmod(file.fileno(), change.mode)
        source, path = (self._upper, change.path) if change.action == "write" else (self._host, change.source)
        if change.action == "move":
            directory, old_name = split(path)
            with suppress(PermissionError), linux.closing(source.open(directory)) as parent:
                return os.link(old_name, name, src_dir_fd=parent, dst_dir_fd=holding, follow_symlinks=False)
        try:
            original = source.open_file(path)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            return os.symlink(source.read_link(path), name, dir_fd=holding)
        with linux.closing(original):
            status = os.fstat(original)
            if status.st_nlink > 1 and change.action == "write":
                first = self._first_names.setdefault((status.st_dev, status.st_ino), name)
                if first != name:
                    return os.link(first, name, src_dir_fd=holding, dst_dir_fd=holding)
            with linux.closing(self._create(change.path, name, holding)) as copy:
                _copy_data(original, copy, status)
                self._inherit(change.path, copy)
                os.fchmod(copy, change.mode)
                return os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _create(self, path: str, name: str, holding: int) -> int:
        if (heir_of := self._bequeather(split(path)[0])) is None:
            return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=holding)
        with linux.closing(self._host.open(heir_of)) as directory:
            fd = _nameless_file(directory)
        _give_name(fd, name, holding)
        return fd

    def _bequeather(self, directory: str) -> str | None:
        """The host's directory that gives a new file here its group or ACL, if any does."""
        if directory not in self._bequeathers:
            found: str | None = None
            if not (status := self._host.status(directory)) or not is_directory(status):
                found = self._bequeather(split(directory)[0])
            else:
                with linux.closing(self._host.open(directory, os.O_RDONLY)) as fd:
                    if status.st_mode & stat.S_ISGID or "system.posix_acl_default" in os.listxattr(fd):
                        found = directory
            self._bequeathers[directory] = found
        return self._bequeathers[directory]

    def _inherit(self, path: str, copy: int) -> None:
        """An edited file keeps its group and its user attributes, as far as its owner can."""
        with suppress(OSError), linux.closing(self._host.open_file(path)) as replaced:
            for name in os.listxattr(replaced):
                if name.startswith("user."):
                    os.setxattr(copy, name, os.getxattr(replaced, name))
            os.fchown(copy, -1, os.fstat(replaced).st_gid)

    def _commit(self, changes: list[Change]) -> None:
        if not self._host.status(self._holding):
            return  # it goes last, so all was done
        with linux.closing(self._host.open(self._holding)) as holding:
            for number, change in enumerate(changes):
                try:
                    self._step(change, str(number), holding)
                except OSError as error:
                    if change.action not in ("delete", "rmdir") or error.errno not in _ALREADY_DONE:
                        raise _failure(change, error) from None
        os.rmdir(self._holding, dir_fd=self._host.fd)

    def _step(self, change: Change, held: str, holding: int) -> None:
        if change.action == "chmod":
            with linux.closing(self._host.open(change.path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
                # On a directory, setgid only picks the group of new files, and this one is the host's.
                return os.fchmod(fd, change.mode | os.fstat(fd).st_mode & stat.S_ISGID)
        directory, name = split(change.path)
        with linux.closing(self._host.open(directory)) as parent:
            match change.action:
                case "delete":
                    os.unlink(name, dir_fd=parent)
                case "rmdir":
                    os.rmdir(name, dir_fd=parent)
                case "take":
                    self._take(change.path, parent)
                case "mkdir":
                    with suppress(FileExistsError):
                        os.mkdir(name, change.mode | 0o700, dir_fd=parent)
                case _:
                    with suppress(FileNotFoundError):
                        os.rename(held, name, src_dir_fd=holding, dst_dir_fd=parent)
                        if change.action == "move":  # renaming a file onto a link to itself does nothing
                            os.unlink(held, dir_fd=holding)
        return None

    def _take(self, path: str, parent: int) -> None:
        directory, name = split(path)
        try:
            with suppress(FileNotFoundError), linux.closing(self._upper.open(directory)) as source:
                os.rename(name, name, src_dir_fd=source, dst_dir_fd=parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            # The host made it too, while applying was interrupted.
            with linux.closing(self._host.open(path)) as made:
                for child in self._upper.entries(path):
                    self._take(join(path, child), made)


def _nameless_file(directory: int) -> int:
    return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=directory)


def _give_name(fd: int, name: str, directory: int) -> None:
    os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=directory, follow_symlinks=True)


def _copying_what_stays(changes: list[Change]) -> list[Change]:
    """A move is a hard link, and a file that also stays where it is must not share its content."""
    leaving = {change.path for change in changes if change.action in ("delete", *_MAKES_A_FILE)}
    return [
        Change("copy", change.path, change.mode, change.source)
        if change.action == "move" and change.source not in leaving
        else change
        for change in changes
    ]


def _copy_data(original: int, copy: int, status: os.stat_result) -> None:
    """Holes stay holes, or a sparse file within the disk limit could fill the host."""
    size, at = status.st_size, 0
    is_sparse = status.st_blocks * 512 < size
    while at < size:
        end = size
        if is_sparse:
            try:
                at = os.lseek(original, at, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
            end = os.lseek(original, at, os.SEEK_HOLE)
            os.lseek(copy, at, os.SEEK_SET)
        while at < end:
            if not (sent := os.sendfile(copy, original, at, end - at)):
                raise OSError(errno.ESTALE, "the file shrank")
            at += sent
    if is_sparse:
        os.ftruncate(copy, size)


def _failure(change: Change, error: OSError) -> Refusal:
    return Refusal(f"cannot {change.action} {change.path}: {os.strerror(error.errno or 0)}")
