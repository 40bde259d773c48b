"""Answers sysinfo(2) in a jail that must not see the machine's load. It cannot just fail: libc does not check.

The auditor hears the call, but may write to no process. The jail's init may, so it fills in the answer.
"""

import ctypes
import socket
import struct
import time
from contextlib import suppress

from sandboxd.linux import libc

ASKED, FILLED = struct.Struct("QqQ"), struct.Struct("Qi")  # the call, its process and address; the call and its errno
_INFO = struct.Struct("l24xLL32xH22xI4x")  # uptime; all and free memory; processes; the unit of memory


def fill(auditor: socket.socket, memory_bytes: int) -> bool:
    """False once the auditor has gone."""
    with suppress(OSError, struct.error):
        call, pid, address = ASKED.unpack(auditor.recv(ASKED.size))
        info = _INFO.pack(int(time.clock_gettime(time.CLOCK_BOOTTIME)), memory_bytes, memory_bytes, 1, 1)
        buffer = ctypes.create_string_buffer(info, len(info))
        here, there = (struct.pack("PN", at, len(info)) for at in (ctypes.addressof(buffer), address))
        is_written = libc.process_vm_writev(pid, here, 1, there, 1, 0) >= 0
        auditor.send(FILLED.pack(call, 0 if is_written else ctypes.get_errno()))
        return True
    return False
