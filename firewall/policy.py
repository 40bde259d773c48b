"""What a firewall is told."""

from msgspec import Struct

from firewall.upstream_proxy import UpstreamProxy


class FirewallPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    allowed: list[str] = []
    blocked: list[str] = []
    # What only the LLM proxy may reach, as HOST or HOST:PORT with at most one *, and its provider's name.
    proxy_only: dict[str, str] = {}
    allow_addresses: list[str] = []
    dns_servers: list[str] = []
    upstream_proxy: UpstreamProxy | None = None
