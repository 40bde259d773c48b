"""The address guard: an allowed name may not lead inside the network."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_INTERNAL = {
    "an unspecified": ["0.0.0.0/8", "::/128"],
    "a loopback": ["127.0.0.0/8", "::1/128"],
    "a cloud platform's": ["168.63.129.16/32", "192.0.0.0/24", "100.100.100.200/32", "fd00:ec2::/32", "fd20:ce::/32"],
    "a private": [
        "10.0.0.0/8",
        "100.64.0.0/10",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "64:ff9b:1::/48",
        "fc00::/7",
        "fec0::/10",
    ],
    "a link-local": ["169.254.0.0/16", "fe80::/10"],
    "a multicast or reserved": ["224.0.0.0/3", "::/96", "2001::/32", "ff00::/8"],
}
_INTERNAL_NETWORKS = [(ip_network(cidr), kind) for kind, cidrs in _INTERNAL.items() for cidr in cidrs]
_NAT64 = ip_network("64:ff9b::/96")


class AddressGuard:
    def __init__(self, allowed: Iterable[str]) -> None:
        self._allowed = [ip_network(cidr) for cidr in allowed]

    def objection(self, text: str, may_be_private: bool = False) -> str | None:
        """Why this address may not be dialled, as in "a private address"; None if it may."""
        address = ip_address(text)
        target = _final_target(address)
        if any(address in network or target in network for network in self._allowed):
            return None
        kind = next((kind for network, kind in _INTERNAL_NETWORKS if target in network), None)
        return None if not kind or (may_be_private and kind == "a private") else f"{kind} address"


def _final_target(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Some IPv6 addresses are routes to an IPv4 one."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
