"""Tells the firewall which of the jail's programs holds a socket. Init does it, with no privileges."""

import os
import socket
from contextlib import suppress


def answer_question(firewall: socket.socket) -> bool:
    """In the words of firewall/askers.py. False once the firewall has gone."""
    with suppress(OSError, ValueError):
        number, protocol, port = firewall.recv(64).decode().split()
        firewall.send(number.encode() + b" " + _program_at(protocol, int(port)))
        return True
    return False


def _program_at(protocol: str, port: int) -> bytes:
    sockets = _sockets_at(protocol, port)
    # The newest first: a parent often still holds what it gave to its child.
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc"))), reverse=True) if sockets else ():
        with suppress(OSError):
            if not sockets.isdisjoint(_open_files(pid)):
                with open(f"/proc/{pid}/comm", "rb") as file:
                    name = file.read().strip()
                is_nodes = name == b"MainThread"
                return os.fsencode(os.path.basename(os.readlink(f"/proc/{pid}/exe")))[:32] if is_nodes else name
    return b""


def _sockets_at(protocol: str, port: int) -> set[str]:
    ending = f":{port:04X}"
    for table in (protocol, f"{protocol}6"):  # the JVM reaches IPv4 through IPv6 sockets
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            for row in (row.split() for row in rows if ending in row):
                if row[1].endswith(ending) and row[9] != "0":
                    return {f"socket:[{row[9]}]"}
    return set()


def _open_files(pid: int) -> list[str]:
    names = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            names.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return names
