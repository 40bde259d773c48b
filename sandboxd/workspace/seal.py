"""Root's whole part in applying: hand a finished upper layer to its owner, and read the kernel's marks.

No file is opened. The jail is dead, and nobody else can reach the layer, so it cannot change meanwhile.
"""

import os
import stat

from sandboxd.processes.privileges import User
from sandboxd.workspace.tree import Tree, join
from sandboxd.workspace.types import is_too_deep

# For each directory that does not simply overlay its namesake: where it was moved from, or None if it is new.
Marks = dict[str, str | None]


def seal(upper: Tree, run_uid: int, owner: User) -> Marks:
    marks: Marks = {}
    pending = [("", os.fstat(upper.fd))]
    while pending:
        path, status = pending.pop()
        # Only the run's own ids: a file that the kernel copied up for another user may be unreadable to ours.
        if run_uid in (status.st_uid, status.st_gid):
            uid, gid = (owner.uid if status.st_uid == run_uid else -1), (owner.gid if status.st_gid == run_uid else -1)
            os.chown(path or ".", uid, gid, dir_fd=upper.fd, follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode) and not is_too_deep(path):
            _read_marks(upper, path, marks)
            children = ((join(path, name), child) for name, child in upper.entries(path).items())
            pending += (child for child in children if not is_too_deep(child[0]))
    return marks


def _read_marks(upper: Tree, path: str, marks: Marks) -> None:
    fd = upper.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        names = os.listxattr(fd)
        if "trusted.overlay.opaque" in names:
            marks[path] = None
        elif "trusted.overlay.redirect" in names:
            marks[path] = os.fsdecode(os.getxattr(fd, "trusted.overlay.redirect"))
    finally:
        os.close(fd)
