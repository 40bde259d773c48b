"""The keys that say what a jail can reach, be it the agent's or a tool's."""

from typing import Annotated

from msgspec import Meta, field

from sandboxd.policy.values import (
    FEW,
    Address,
    AddressRange,
    ContainerName,
    CredentialHost,
    HeaderName,
    PortRange,
    ProxyUrl,
    Strict,
    Text,
    UrlRule,
    VariableName,
    Word,
)

_RULES = Meta(max_length=100_000)


class WayOut(Strict, frozen=True):
    upstream_proxy: ProxyUrl | None = None
    no_proxy: Annotated[list[Text], FEW] = []


class Network(WayOut, frozen=True):
    # Only a daemon knows every ecosystem's name, so domains.py checks these two.
    allowed: Annotated[list[str], _RULES] = []
    blocked: Annotated[list[str], _RULES] = []
    allow_urls: Annotated[list[UrlRule], FEW] = []
    allow_addresses: Annotated[list[AddressRange], FEW] = []
    dns_servers: Annotated[list[Address], Meta(max_length=16)] = []
    allow_host_ports: Annotated[list[Annotated[int, Meta(ge=1, le=65535)]], Meta(max_length=50)] = []
    host_gateway_ports: Annotated[list[PortRange], FEW] = []  # reached only as host.docker.internal
    containers: Annotated[list[ContainerName], Meta(max_length=20)] = []


class Credential(Strict, frozen=True):
    host: CredentialHost
    variable: VariableName
    header: HeaderName = field(default_factory=lambda: HeaderName("Authorization"))
    scheme: Word | None = None
    user: Word | None = None
    writes: bool = False

    def __post_init__(self) -> None:
        if self.scheme and self.user:
            raise ValueError("user means Basic authentication; give it or scheme, not both")
