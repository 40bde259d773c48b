"""The errand that applies a jail's changes, or shows them."""

import fcntl
import os
from typing import BinaryIO

from msgspec import field

from sandboxd import linux
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User, acting_as, become_master_of_own_files
from sandboxd.workspace.apply import Application
from sandboxd.workspace.published import PUBLISHED, Published
from sandboxd.workspace.seal import seal
from sandboxd.workspace.tree import Tree
from sandboxd.workspace.types import Listing, StagedTree, TreeReport


class Apply(Message, frozen=True):
    """With a file, the changes are only written there as a diff."""

    caller: User
    run_id: str
    run_uid: int
    scratch: str
    tree: StagedTree
    since_ns: int
    force: bool
    only_lists: bool = False


class Applied(Message, frozen=True):
    report: TreeReport
    listing: Listing = field(default_factory=Listing)


def apply(job: Apply, diff: int | None = None) -> Applied:
    tree, layer = job.tree, f"{job.scratch}/{job.tree.layer}"
    upper = Tree(os.open(f"{layer}/upper", os.O_RDONLY | os.O_DIRECTORY))
    recorded = b""
    if os.path.exists(f"{layer}/{PUBLISHED}"):
        with locked_publications(layer) as file:  # a dead daemon's helper may still be at work
            recorded = file.read()
    sealed = seal(upper, job.run_uid, tree.owner)
    host = open_host(job)
    is_replaced = not job.force and os.fstat(host.fd).st_ino != tree.inode
    with open(os.open(f"{layer}/journal", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as journal:
        become_master_of_own_files(tree.owner)
        application = Application(tree, host, upper, job.run_id, job.since_ns, Published(recorded))
        if diff is None and (job.only_lists or is_replaced):
            return Applied(TreeReport(conflicts=["."] * is_replaced), application.listing(sealed))
        if diff is None:
            return Applied(application.run(sealed, journal, job.force), application.listing())
    with open(diff, "wb") as output:
        output.writelines(application.preview(sealed))
    return Applied(TreeReport())


def open_host(job: Apply) -> Tree:
    with acting_as(job.caller):
        return Tree(linux.open_without_links(job.tree.path, os.O_PATH | os.O_DIRECTORY))


def locked_publications(layer: str) -> BinaryIO:
    fd = os.open(f"{layer}/{PUBLISHED}", os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.lockf(fd, fcntl.LOCK_EX)  # unlike flock's, no child can inherit this lock and outlive us
    return open(fd, "r+b")
