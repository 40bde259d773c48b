"""Gives a container a jail's network and a jail's mounts, as root, before its program starts.

Docker would open a mount's source as root, by a path that can change, and show the sockets and credentials in it.
"""

import os
import socket

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.jail import mounts, network
from sandboxd.jail.protocol import Furnish, Prepare


def furnish(prepare: Prepare, order: Furnish, its_network: int, its_mounts: int) -> list[socket.socket]:
    linux.enter_namespace(its_network)
    nobody, asking = socket.socketpair(type=socket.SOCK_SEQPACKET)  # no init is there to say who holds a port
    nobody.close()
    listeners = [*network.set_up(prepare.blueprint), asking, *network.listen_on_localhost(order.ports)]
    if order.targets:
        mounts.Assembly(prepare.scratch, prepare.uid, order.caller, order.copy).enter(order.steps)
        trees = {at: linux.open_without_links(shown) for shown, at in order.targets.items()}
        trees = {at: linux.clone_mount(fd, linux.NO_SETUID, recursive=True) for at, fd in trees.items()}
        linux.enter_namespace(its_mounts)  # its root is ours from here on, so no link of the image's leads out
        for at in sorted(trees):
            if not os.path.exists(at):
                raise Refusal(f"mounts: {at} lies in another mount, so it must exist there")
            linux.attach_mount(trees[at], os.open(at, os.O_PATH))
    return listeners
