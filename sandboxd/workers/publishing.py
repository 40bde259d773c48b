"""The errand that waits for a running jail's refs to change, and then applies its commits."""

import os
import time
from contextlib import suppress

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel, Message, Ready
from sandboxd.processes.privileges import become_master_of_own_files
from sandboxd.workers.applying import Apply, locked_publications, open_host
from sandboxd.workspace.published import Published
from sandboxd.workspace.publishing import ChangingTree, Look, Publication, look_at

POLL_SECONDS = 0.02
IDLE_SHARE = 20  # it waits at least this many times as long as a look takes


class Publish(Message, frozen=True):
    what: Apply
    seen: int | None  # the state that the host has
    cgroups: list[str]  # the jail's, since the jail decides how much there is to do


class Seen(Message, frozen=True):
    state: int | None  # None if it is worth another try
    busy_seconds: float


def publish(channel: Channel, job: Publish) -> None:
    """Says `Ready` once it is safe to kill."""
    what, tree = job.what, job.what.tree
    layer = f"{what.scratch}/{tree.layer}"
    os.nice(5)
    for directory in job.cgroups:
        linux.write_setting(f"{directory}/cgroup.procs", 0)
    upper = ChangingTree(os.open(f"{layer}/upper", os.O_RDONLY | os.O_DIRECTORY))
    with locked_publications(layer) as published_file:
        if not (look := _wait_for_change(channel, job, upper)):
            channel.send(Ready())
            return
        began, state = time.process_time(), None
        # A layer in use cannot be handed over, so its owner gets a view in which the jail's files are theirs.
        idmap = linux.user_namespace([(what.run_uid, tree.owner.uid, 1)], [(what.run_uid, tree.owner.gid, 1)])
        attributes = linux.READ_ONLY | linux.NO_DEVICES | linux.NO_SETUID
        view, host = ChangingTree(linux.clone_mount(upper.fd, attributes, idmap)), open_host(what)
        os.close(upper.fd)
        if os.fstat(host.fd).st_ino != tree.inode:
            raise Refusal(f"{tree.path} was replaced")
        become_master_of_own_files(tree.owner)
        channel.send(Ready())
        os.umask(0)  # a directory gets its mode as it is made, since this may be killed at any point
        with suppress(OSError, Refusal):
            published = Published(published_file.read())
            Publication(tree, host, view, what.run_id, what.since_ns, published).publish(look.marks, published_file)
            state = look.state
    channel.send(Seen(state, time.process_time() - began))


def _wait_for_change(channel: Channel, job: Publish, upper: ChangingTree) -> Look | None:
    """None if it was dismissed, or the daemon has gone."""
    pause = 0.0
    while not channel.closes_within(pause):
        began = time.process_time()
        with suppress(OSError, Refusal):
            if (look := look_at(job.what.tree, upper)).state != job.seen:
                return look
        pause = max(POLL_SECONDS, IDLE_SHARE * (time.process_time() - began))
    return None
