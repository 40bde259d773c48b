"""A jail's own part in its audit: root sets the watches, and hands them to the auditor for good."""

import os
import socket

from sandboxd import linux
from sandboxd.audit import kernel
from sandboxd.jail.protocol import Launch
from sandboxd.jail.steps import Bind, Pin
from sandboxd.processes.privileges import harden


class Watches:
    def __init__(self, auditor: int, uid: int) -> None:
        self.auditor = auditor
        os.seteuid(uid)  # the kernel allows each user 128 groups, root too
        linux.raise_capabilities()
        self.fanotify = kernel.new_fanotify()
        os.seteuid(0)
        harden()

    def set(self, launch: Launch) -> None:
        """Once the jail's root is this process's."""
        kernel.watch(self.fanotify, "/proc", kernel.FAN_OPEN, whole_mount=True)
        for path in launch.decoys:
            kernel.watch(self.fanotify, path, kernel.FAN_OPEN, whole_mount=False)
        for step in launch.steps:
            if isinstance(step, Bind | Pin) and step.writable:
                kernel.watch(self.fanotify, step.at, kernel.FAN_CLOSE_WRITE, whole_mount=True)

    def hand_over(self, listener: int) -> None:
        with socket.socket(fileno=self.auditor) as auditor:
            socket.send_fds(auditor, [b"\0"], [listener, self.fanotify, os.open("/", os.O_PATH)])
