"""The warm parent of auditors.

An auditor must read the arguments of any process in its jail, so it keeps CAP_SYS_PTRACE. Its filter lets it attach to
nothing, write no file and open no socket, and its root becomes the jail's.
"""

import os
import select
import socket
from functools import partial

from sandboxd import linux
from sandboxd.audit.auditor import Auditor
from sandboxd.audit.kernel import Listener
from sandboxd.audit.priority import Priority
from sandboxd.policy.credentials import mask_credentials
from sandboxd.processes.channel import Channel, Message, Ready
from sandboxd.processes.privileges import User, become_keeping
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.reporting import Serving, sink_to


class Attend(Message, frozen=True):
    """With the socket on which the jail's init will hand over what there is to watch."""

    uid: int
    jail_uid: int
    seccomp: bytes
    calls: dict[int, str]


class Observe(Message, frozen=True):
    """With the event pipe. Answered by Serving, and by Ready when all is reported."""

    secrets: list[str]  # those that the caller passes into the jail, to be kept out of the record


def serve(channel: Channel) -> None:
    attend, (init,) = channel.receive(Attend)
    proc = os.open("/proc", os.O_PATH)
    priority = Priority()
    for_now = linux.CAP_SYS_CHROOT, linux.CAP_DAC_READ_SEARCH
    become_keeping(User(attend.uid, attend.uid), attend.jail_uid, linux.CAP_SYS_PTRACE, *for_now)
    linux.load_seccomp(attend.seccomp)
    channel.send(Ready())

    order, (events,) = channel.receive(Observe)
    inits = socket.socket(fileno=init)
    auditor = Auditor(proc, inits, attend.calls, partial(mask_credentials, known=order.secrets), sink_to(events))
    channel.send(Serving())
    is_handed_over = init in select.select([init, channel.fileno()], [], [])[0]
    if is_handed_over and (fds := socket.recv_fds(inits, 1, 4)[1]):
        listener, root, reads, *writes = fds
        os.fchdir(root)
        os.chroot(".")
        auditor.serve(Listener(listener), reads, writes, channel.fileno(), priority)
    select.select([channel.fileno()], [], [])
    channel.send(Ready())


if __name__ == "__main__":
    serve_forks("audit", serve)
