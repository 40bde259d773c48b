"""What a firewall is told."""

from msgspec import Struct

from firewall.upstream_proxy import UpstreamProxy

AUTHORITY_NAME = "sandboxd run authority"
HOST_GATEWAY = "host.docker.internal"  # the host, as programs written for containers call it


class Credential(Struct, frozen=True):
    """Added to requests over TLS to one host and port."""

    host: str
    port: int
    variable: str
    secret: str
    header: str
    scheme: str | None
    user: str | None
    writes: bool

    @property
    def canary(self) -> str:
        return f"the placeholder for {self.variable}"

    def __repr__(self) -> str:  # never the secret
        return f"{self.variable} for {self.host}"


class FirewallPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    """Its rules have passed `parse_rule` or `parse_url_rule`."""

    allowed: list[str] = []
    blocked: list[str] = []
    urls: list[str] = []
    credentials: list[Credential] = []
    # What only the LLM proxy may reach, as HOST or HOST:PORT with at most one *, and its provider's name.
    proxy_only: dict[str, str] = {}
    allow_addresses: list[str] = []
    mirrors: list[str] = []  # each HOST:PORT may have a private address
    host_ports: list[tuple[int, int]] = []  # the first and last of each range that HOST_GATEWAY leads to
    containers: dict[str, str] = {}  # each one's address, by its name
    proxy_alias: tuple[str, int] | None = None  # an address at which the CONNECT proxy answers too
    canaries: dict[str, str] = {}
    dns_servers: list[str] = []
    upstream_proxy: UpstreamProxy | None = None

    @property
    def inspects(self) -> bool:
        return bool(self.urls or self.credentials)

    @property
    def has_secure_proxy(self) -> bool:
        return bool(self.upstream_proxy and self.upstream_proxy.is_secure)
