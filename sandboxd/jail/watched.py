"""A jail's own part in its audit: root sets the watches, and hands them to the auditor for good."""

import os
import socket

from sandboxd import linux
from sandboxd.jail.protocol import Launch
from sandboxd.jail.steps import Bind, Pin
from sandboxd.processes.privileges import harden


class Watches:
    def __init__(self, auditor: int, uid: int) -> None:
        self.auditor, self._uid = socket.socket(fileno=auditor), uid
        self._groups = [self._new_group()]  # for reads, and then for writes if there can be any

    def _new_group(self) -> int:
        os.seteuid(self._uid)  # the kernel allows each user 128, root too
        linux.raise_capabilities()
        group = linux.new_fanotify()
        os.seteuid(0)
        harden()
        return group

    def set(self, launch: Launch) -> None:
        """Once the jail's root is this process's."""
        linux.watch(self._groups[0], "/proc", linux.FAN_OPEN, whole_mount=True)
        for path in launch.decoys:
            linux.watch(self._groups[0], path, linux.FAN_OPEN, whole_mount=False)
        if direct := [step.at for step in launch.steps if isinstance(step, Bind | Pin) and step.writable]:
            self._groups.append(self._new_group())
            for path in direct:
                linux.watch(self._groups[1], path, linux.FAN_CLOSE_WRITE, whole_mount=True)

    def hand_over(self, listener: int) -> None:
        socket.send_fds(self.auditor, [b"\0"], [listener, os.open("/", os.O_PATH), *self._groups])
