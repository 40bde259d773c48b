"""Root's whole part in applying: hand a finished upper layer to its owner, and read the kernel's marks.

No file is opened. The jail is dead, and nobody else can reach the layer, so it cannot change meanwhile.
"""

import os
import stat
from typing import NamedTuple

from sandboxd import linux
from sandboxd.processes.privileges import User
from sandboxd.workspace.tree import Tree, join
from sandboxd.workspace.types import is_too_deep

# For each directory that does not simply overlay its namesake: where it was moved from, or None if it is new.
Marks = dict[str, str | None]

_ORIGIN, _ORIGIN_HEADER_BYTES = "trusted.overlay.origin", 21


class Sealed(NamedTuple):
    marks: Marks
    # For every path, whether it has nothing that a copy would drop. Only root sees overlayfs's attributes.
    is_plain: dict[str, bool]
    origins: dict[str, bytes]  # for what began as a copy of the host's, the handle of that


def seal(upper: Tree, run_uid: int, owner: User) -> Sealed:
    sealed, pending = Sealed({}, {}, {}), [""]
    os.fchdir(upper.fd)
    _hand_over(".", os.stat("."), run_uid, owner)
    while pending:
        with linux.closing(upper.open(directory := pending.pop(), os.O_RDONLY | os.O_DIRECTORY)) as fd:
            read_marks(fd, directory, sealed.marks)
            if _has_flags(fd):
                sealed.is_plain[directory] = False
            os.fchdir(fd)  # listxattr takes no directory, and a bare name is the quickest to look up
        for name in os.listdir():
            if is_too_deep(path := join(directory, name)):
                sealed.is_plain[path] = False
                continue
            status, attributes = os.lstat(name), os.listxattr(name, follow_symlinks=False)
            is_owners = _hand_over(name, status, run_uid, owner)
            is_only_name = status.st_nlink == 1 or stat.S_ISDIR(status.st_mode)
            has_set_id = status.st_mode & (stat.S_ISUID | stat.S_ISGID)
            sealed.is_plain[path] = is_owners and is_only_name and not has_set_id and not attributes
            if _ORIGIN in attributes:
                sealed.origins[path] = os.getxattr(name, _ORIGIN, follow_symlinks=False)[_ORIGIN_HEADER_BYTES:]
            if stat.S_ISDIR(status.st_mode):
                pending.append(path)
    os.chdir("/")
    return sealed


def _hand_over(name: str, status: os.stat_result, run_uid: int, owner: User) -> bool:
    """Returns whether it now has the ids that a file made by the owner would."""
    # Only the run's own ids: a file that the kernel copied up for another user may be unreadable to ours.
    uid = owner.uid if status.st_uid == run_uid else status.st_uid
    gid = owner.gid if status.st_gid == run_uid else status.st_gid
    if run_uid in (status.st_uid, status.st_gid):
        os.chown(name, uid, gid, follow_symlinks=False)
    return uid == owner.uid and gid == owner.gid


def read_marks(fd: int, path: str, marks: Marks) -> None:
    names = os.listxattr(fd)
    if "trusted.overlay.opaque" in names:
        marks[path] = None
    elif "trusted.overlay.redirect" in names:
        marks[path] = os.fsdecode(os.getxattr(fd, "trusted.overlay.redirect"))


def _has_flags(directory: int) -> bool:
    """One of them makes names match in any case, which would get `head` past the rules for `HEAD`."""
    try:
        return bool(linux.chosen_inode_flags(directory))
    except OSError:
        return False  # the filesystem keeps none
