"""What the firewall's and the proxy's processes share: their orders, and how they are confined."""

import resource
from typing import Annotated

from msgspec import Meta

from firewall.policy import FirewallPolicy
from proxy.llm.money import UNBOUNDED
from proxy.llm.policy import ProxyPolicy
from sandboxd import linux
from sandboxd.processes.channel import Channel, Message, Ready
from sandboxd.processes.privileges import User, become

_Amount = Annotated[int, Meta(ge=0, le=UNBOUNDED)]

MAX_MEMORY_BYTES = 3 << 30  # behind each service's own limits


class Confine(Message, frozen=True):
    uid: int
    seccomp: bytes
    signs_for_aws: bool = False


class ServeFirewall(Message, frozen=True):
    """With the event pipe, the listeners and each container's process.

    Answered by Serving, and by Ready when all is reported.
    """

    policy: FirewallPolicy


class ServeModels(Message, frozen=True):
    """With the event pipe, its listeners, and the file for transcripts if they are wanted. Answered likewise."""

    policy: ProxyPolicy
    has_daily_budget: bool


class Hold(Message, frozen=True):
    """From the proxy, for the daily budget. Answered by Held."""

    call: int
    wanted: _Amount
    if_lost: _Amount


class Held(Message, frozen=True):
    call: int
    amount: int


class Settle(Message, frozen=True):
    call: int
    charged: _Amount


def confine(channel: Channel, order: Confine) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.empty_bounding_set()
    become(User(order.uid, order.uid))
    linux.keep_capabilities()
    linux.load_seccomp(order.seccomp)
    channel.send(Ready())
