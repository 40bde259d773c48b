"""What the firewall's and the proxy's processes share: how they are confined, and how they report."""

import os
import resource
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from firewall.policy import FirewallPolicy
from proxy.llm.policy import ProxyPolicy
from sandboxd import linux
from sandboxd.processes.channel import Channel, Message, Ready
from sandboxd.processes.privileges import User, become


class Confine(Message, frozen=True):
    uid: int
    seccomp: bytes


class ServeFirewall(Message, frozen=True):
    """With the event pipe and the listeners. Answered by Ready when serving, and again when all is reported."""

    policy: FirewallPolicy


class ServeModels(Message, frozen=True):
    """As ServeFirewall."""

    policy: ProxyPolicy


def confine(channel: Channel) -> None:
    order: Confine = channel.receive(Confine)[0]
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.empty_bounding_set()
    become(User(order.uid, order.uid))
    linux.keep_capabilities()
    linux.load_seccomp(order.seccomp)
    channel.send(Ready())


def sink_to(pipe: int) -> Callable[[object], None]:
    """It blocks while the pipe is full: a flood of events slows its own run, and none is dropped."""
    encode = msgspec.json.Encoder().encode

    def report(event: object) -> None:
        line = encode((datetime.now(UTC), event)) + b"\n"
        try:
            while line:
                line = line[os.write(pipe, line) :]
        except OSError:
            os._exit(1)  # what cannot be recorded does not happen

    return report
