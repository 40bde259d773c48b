"""The warm parents of firewalls. Its arguments are a Kind, then the daemon's SSL_CERT_FILE and SSL_CERT_DIR."""

import socket
import sys
from collections.abc import Callable
from functools import partial

from firewall.policy import FirewallPolicy
from firewall.server import Extras, Firewall, Listeners
from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.reporting import Serving, sink_to
from sandboxd.workers.service import Confine, ServeFirewall, confine

Equip = Callable[[FirewallPolicy], Extras]


def serve(kind: str, equip: Equip | Refusal, channel: Channel) -> None:
    confinement = channel.receive(Confine)[0]
    if isinstance(equip, Refusal):
        raise equip
    confine(channel, confinement)
    if kind == "inspecting":
        from firewall.inspection.tls import own_authority

        own_authority()  # while this is still a spare
    order, (events, *sockets) = channel.receive(ServeFirewall)
    lives = {name: sockets.pop() for name in reversed(order.policy.containers)}
    transparent, proxy, dns, askers, *host_ports = (socket.socket(fileno=fd) for fd in sockets)
    listeners = Listeners(transparent, proxy, dns, askers, host_ports, lives)
    firewall = Firewall(listeners, order.policy, sink_to(events), equip(order.policy))
    channel.send(Serving(firewall.inspector.certificate if firewall.inspector else None))
    firewall.serve(until_readable=channel.fileno())
    channel.send(Ready())


def _load(kind: str, file: str, directory: str) -> Equip | Refusal:
    if kind == "plain":
        return lambda policy: Extras()
    import logging

    from firewall.tls_proxy import in_background
    from sandboxd.workers.roots import load_roots

    logging.disable()  # failures go to the record; a log line could quote a header
    if isinstance(trust := load_roots(file, directory), Refusal):
        return trust
    inspector = None
    if kind == "inspecting":
        from firewall.inspection.session import Inspector
        from firewall.inspection.tls import Roots

        inspector = partial(Inspector, Roots(file, directory))
    return lambda policy: Extras(in_background(trust) if policy.has_secure_proxy else None, inspector)


if __name__ == "__main__":
    serve_forks("fw", partial(serve, sys.argv[1], _load(*sys.argv[1:])))
