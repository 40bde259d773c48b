"""A warm parent: started by exec with an empty environment, it loads its code once and forks on request.

It is never told anything, so a fork carries no secret. Standard input is its socket to the daemon, and
each descriptor that arrives there becomes the channel of one new child.
"""

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

from sandboxd import linux
from sandboxd.errors import explain
from sandboxd.processes.channel import Channel, Failed, Ready, compile_messages
from sandboxd.processes.privileges import harden


def serve_forks(
    name: str, child: Callable[[Channel], None], fork: Callable[[], int] = os.fork, then: list[str] | None = None
) -> None:
    """Once the daemon is gone, this process becomes the command `then`, or else returns when every child has gone."""
    linux.prctl(linux.PR_SET_NAME, f"warm-{name}".encode())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    requests = socket.socket(fileno=0)
    compile_messages()
    gc.freeze()  # or each child's collector would copy every page that it looks at
    while fds := socket.recv_fds(requests, 1, 1)[1]:
        os.set_inheritable(fds[0], False)
        with socket.socket(fileno=fds[0]) as sock:
            channel = Channel(sock)
            try:
                if fork() == 0:
                    _run(name, child, channel)
            except OSError as error:
                _report(channel, error)
    if then:
        os.execv(then[0], then)
    wait_for_children()


def wait_for_children() -> None:
    with contextlib.suppress(ChildProcessError):
        os.wait()  # with SIGCHLD ignored, this waits for them all


def _run(name: str, child: Callable[[Channel], None], channel: Channel) -> NoReturn:
    try:
        with linux.closing(os.open(os.devnull, os.O_RDWR)) as null:
            for fd in range(3):  # standard error may be the caller's own
                os.dup2(null, fd)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        linux.prctl(linux.PR_SET_NAME, f"sandboxd-{name}".encode())
        harden()
        with linux.closing(os.pidfd_open(os.getpid())) as pidfd:
            channel.send(Ready(), [pidfd])
        child(channel)
        channel.wait_until_closed()  # exiting takes a millisecond or two, better spent after the run's reply
    except BaseException as error:
        _report(channel, error)
    finally:
        os._exit(0)


def _report(channel: Channel, error: BaseException) -> None:
    with contextlib.suppress(OSError):
        channel.send(Failed(explain(error)))
