"""Resolving a name outside. Everything that dials out for a run looks names up here."""

import encodings.idna  # noqa: F401  getaddrinfo would import it after privileges are gone
import socket
from collections.abc import Sequence

import dns._features

# Or, as mitmproxy brings their libraries along, every firewall and proxy would load DNS over QUIC and HTTPS.
for _feature in ("doq", "doh", "dnssec", "trio"):
    dns._features.force(_feature, False)

import dns.exception  # noqa: E402
import dns.rdata  # noqa: E402
import dns.resolver  # noqa: E402

from firewall.names import is_address  # noqa: E402

LOOKUP_SECONDS = 10

dns.rdata.load_all_types()  # type: ignore[no-untyped-call]


def look_up(host: str, dns_servers: Sequence[str]) -> list[str]:
    """Addresses in the order to try them: from these servers, or else as the host resolves. Blocks."""
    if is_address(host):
        return [host]
    try:
        if not dns_servers:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return list(dict.fromkeys(str(entry[4][0]) for entry in found))
        resolver = dns.resolver.Resolver(configure=False)
        resolver.nameservers = list(dns_servers)
        addresses = resolver.resolve_name(host, lifetime=LOOKUP_SECONDS).addresses()
        return sorted(addresses, key=lambda address: ":" in address)
    except socket.gaierror as error:
        raise OSError(f"cannot resolve {host}: {error.strerror}") from None
    except dns.exception.DNSException as error:
        raise OSError(f"cannot resolve {host}: {error}") from None
