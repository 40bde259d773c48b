"""An upgrade: the old daemon starts the new one on the same sockets, and then only finishes its own runs.

The two are different versions, so this must stay as it is. SANDBOXD_HANDOVER is a JSON object of named
descriptors: the listening sockets, `predecessor` (a pidfd) and `channel`. On the channel the new daemon sends
its pid when it is ready, or else why it is not. It takes over when a byte comes back.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from sandboxd import linux
from sandboxd.errors import Refusal, explain, own_path
from sandboxd.processes.children import readable

_VARIABLE = "SANDBOXD_HANDOVER"
START_SECONDS = 120
_STARTED_FROM = os.path.realpath(own_path())


def is_superseded() -> bool:
    """The command that started this daemon now leads to another installation."""
    return os.path.realpath(own_path()) != _STARTED_FROM


def handed_descriptors() -> dict[str, int]:
    descriptors: dict[str, int] = json.loads(os.environ.pop(_VARIABLE, "{}"))
    if descriptors and os.fork():  # systemd sees only its own children die, and it adopts orphans
        os._exit(0)
    return descriptors


async def start_successor(listeners: dict[str, int], commit: Callable[[int], None]) -> None:
    """`commit` is given its pid just before it takes over. Until then, a failure changes nothing."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs, linux.closing(os.pidfd_open(os.getpid())) as own:
            handed = listeners | {"predecessor": own, "channel": theirs.fileno()}
            process = subprocess.Popen(
                [own_path(), *sys.argv[1:]],
                env=os.environ | {_VARIABLE: json.dumps(handed)},
                pass_fds=list(handed.values()),
                start_new_session=True,
            )
        try:
            if not (word := await _first_word(ours)).isdecimal():
                raise Refusal(f"the new version did not start: {word}")
            commit(int(word))
            ours.send(b"\0")
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            process.wait()


async def _first_word(channel: socket.socket) -> str:
    try:
        await asyncio.wait_for(readable(channel.fileno()), START_SECONDS)
    except TimeoutError:
        return f"it was not ready in {START_SECONDS} s"
    return os.fsdecode(channel.recv(4096)) or "it died; see `journalctl -u sandboxd`"


class Predecessor:
    """Each daemon outlives the one before it, since systemd kills what is left when the newest has gone."""

    def __init__(self, pidfd: int, channel: int) -> None:
        self._pidfd, self._channel = pidfd, socket.socket(fileno=channel)

    def report(self, error: BaseException) -> None:
        with suppress(OSError):
            self._channel.send(os.fsencode(explain(error)))

    async def relieve(self) -> None:
        with self._channel:
            self._channel.send(str(os.getpid()).encode())
            await readable(self._channel.fileno())
            if not self._channel.recv(1):
                raise Refusal("the old daemon did not hand over")

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGTERM)

    async def wait(self) -> None:
        await readable(self._pidfd)
