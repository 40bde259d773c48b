"""The errand that finds the containers which a policy names. It asks the engine as the caller.

This is one GET for each, and importing the docker SDK, or even http.client, would slow every start.
"""

import os
import socket
from ipaddress import ip_address

import msgspec

from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel, Message
from sandboxd.processes.privileges import User, become

USUAL_ENGINE = "unix:///var/run/docker.sock"
ASK_SECONDS = 20
MAX_REPLY_BYTES = 4 << 20


class FindContainers(Message, frozen=True):
    """Answered by FoundContainers, with a descriptor of each one's first process."""

    caller: User
    engine: str
    names: list[str]


class FoundContainers(Message, frozen=True):
    addresses: list[str]


class _Network(msgspec.Struct):
    IPAddress: str = ""
    GlobalIPv6Address: str = ""


class _Networks(msgspec.Struct):
    Networks: dict[str, _Network] | None = None


class _State(msgspec.Struct):
    Pid: int


class _Container(msgspec.Struct):
    Name: str
    State: _State
    NetworkSettings: _Networks


def find(channel: Channel, job: FindContainers) -> None:
    become(job.caller)
    found = [_locate(job.engine, name) for name in job.names]
    channel.send(FoundContainers([address for address, _ in found]), [process for _, process in found])


def _locate(engine: str, name: str) -> tuple[str, int]:
    container = _inspect(engine, name)
    if not container or container.Name != f"/{name}" or not container.State.Pid:  # it also goes by the start of an id
        raise Refusal(f"no container named {name} is running; start it first, with `docker run --name {name}`")
    networks = (container.NetworkSettings.Networks or {}).values()
    if not (address := next(filter(None, (each.IPAddress or each.GlobalIPv6Address for each in networks)), None)):
        raise Refusal(
            f"the container {name} has no address of its own; start it with `--network bridge`, "
            "or open its port of the host instead (--host-gateway-ports)"
        )
    try:
        return str(ip_address(address)), os.pidfd_open(container.State.Pid)
    except (OSError, ValueError, OverflowError):
        raise Refusal(f"the container {name} has stopped, or is not on this machine") from None


def _inspect(engine: str, name: str) -> _Container | None:
    if not (path := engine.removeprefix("unix://")).startswith("/"):
        raise Refusal(f"DOCKER_HOST must be a unix:// socket, since {name} is reached only on this machine")
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reply:
            connection.settimeout(ASK_SECONDS)
            connection.connect(path)
            connection.sendall(f"GET /containers/{name}/json HTTP/1.0\r\n\r\n".encode())  # so the body has no chunks
            head, _, body = reply.read(MAX_REPLY_BYTES).partition(b"\r\n\r\n")
        return None if head.split()[1:2] == [b"404"] else msgspec.json.decode(body, type=_Container)
    except PermissionError:
        raise Refusal(f"you may not use {engine}, which knows where {name} is; join its group") from None
    except (OSError, ValueError, RecursionError):
        raise Refusal(f"no Docker engine at {engine} says where {name} is; start it, or set DOCKER_HOST") from None
