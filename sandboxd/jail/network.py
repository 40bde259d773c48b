"""Sets up a new network namespace, and binds the sockets that services outside it will answer."""

import os
import socket
import struct
from contextlib import suppress

from sandboxd.errors import Refusal
from sandboxd.jail.protocol import LLM_PORT, MCP_PORT, PROXY_PORT, TRANSPARENT_PORT, Blueprint
from sandboxd.linux import write_setting

_NETLINK_NETFILTER = 12
_NLMSG_ERROR = 2
_BACKLOG = 4096


def set_up(blueprint: Blueprint) -> list[socket.socket]:
    _send(socket.NETLINK_ROUTE, blueprint.route_messages, "set up the jail's routes")
    _send(_NETLINK_NETFILTER, blueprint.nftables_messages, "set up nftables (it needs the nft_tproxy module)")
    # A loopback is never congested, and the pacing of the host's choice, such as BBR, costs a timer for each burst.
    with suppress(OSError):  # /proc/sys may be read-only in a container
        write_setting("/proc/sys/net/ipv4/tcp_congestion_control", "reno")
    llm, mcp, transparent, proxy = (socket.socket() for _ in range(4))
    transparent.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    # Or a connection to some host's port 8080 would keep the jail's own server from listening on 8080.
    transparent.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for listener, port in ((transparent, TRANSPARENT_PORT), (proxy, PROXY_PORT), (llm, LLM_PORT), (mcp, MCP_PORT)):
        listener.bind(("127.0.0.1", port))
        listener.listen(_BACKLOG)
    dns = socket.socket(type=socket.SOCK_DGRAM)
    dns.bind(("0.0.0.0", 53))  # every address is local, so this is every DNS server
    return [llm, mcp, transparent, proxy, dns]


def _send(protocol: int, messages: bytes, attempt: str) -> None:
    """The kernel handles them within the send, so every acknowledgement is waiting afterwards."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol) as netlink:
        netlink.send(messages)
        while True:
            try:
                kind, code = struct.unpack_from("4xH10xi", netlink.recv(65536))
            except BlockingIOError:
                return
            if kind == _NLMSG_ERROR and code:
                raise OSError(-code, f"cannot {attempt}: {os.strerror(-code)}")


def listen_as_sidecar(blueprint: Blueprint, addresses: list[tuple[str, int]]) -> list[socket.socket]:
    if addresses:
        _send(_NETLINK_NETFILTER, blueprint.sidecar_messages, "lead AWF's address to the LLM proxy")
    return [socket.create_server(address, backlog=_BACKLOG) for address in addresses]


def listen_on_localhost(ports: list[int], abstract: str | None = None) -> list[socket.socket]:
    listeners = []
    for port in ports:
        try:
            listeners.append(socket.create_server(("127.0.0.1", port), backlog=_BACKLOG))
        except OSError:
            raise Refusal(f"--allow-host-ports {port} cannot be opened: sandboxd uses that port in the jail") from None
        with suppress(OSError):  # the machine may have IPv6 off
            listeners.append(socket.create_server(("::1", port), family=socket.AF_INET6, backlog=_BACKLOG))
    if abstract:  # such a name belongs to the network namespace
        listeners.append(socket.create_server(f"\0{abstract}", family=socket.AF_UNIX, backlog=_BACKLOG))
    return listeners
