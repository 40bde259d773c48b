"""What systemd hands a service, and what it wants to be told. See sd_listen_fds(3) and sd_notify(3)."""

import asyncio
import os
import socket
from contextlib import suppress

_FIRST_FD = 3


def passed_descriptors() -> dict[str, int]:
    """By their FileDescriptorName."""
    if os.environ.pop("LISTEN_PID", "") != str(os.getpid()):
        return {}
    return {name: fd for fd, name in enumerate(os.environ.get("LISTEN_FDNAMES", "").split(":"), _FIRST_FD)}


class Notifier:
    """Says nothing if no service manager listens."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def tell(self, *assignments: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.settimeout(5)
                sock.sendto("\n".join(assignments).encode(), self._address)

    def keep_alive(self) -> None:
        """From the event loop, so that a loop that hangs is noticed."""
        if self._address and (microseconds := os.environ.get("WATCHDOG_USEC", "")).isdecimal():
            self.tell("WATCHDOG=1")
            asyncio.get_running_loop().call_later(int(microseconds) / 4e6, self.keep_alive)

    def yield_to(self, pid: int) -> None:
        """systemd listens to a service's main process alone."""
        self.tell(f"MAINPID={pid}")
        self._address = ""
