"""The warm parent of firewalls."""

import socket

from firewall.server import Firewall, Listeners
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.service import Confine, ServeFirewall, confine, sink_to


def serve(channel: Channel) -> None:
    confine(channel, channel.receive(Confine)[0])
    order, (events, *sockets) = channel.receive(ServeFirewall)
    transparent, proxy, dns, *host_ports = (socket.socket(fileno=fd) for fd in sockets)
    firewall = Firewall(Listeners(transparent, proxy, dns, host_ports), order.policy, sink_to(events))
    channel.send(Ready())
    firewall.serve(until_readable=channel.fileno())
    channel.send(Ready())


if __name__ == "__main__":
    serve_forks("fw", serve)
