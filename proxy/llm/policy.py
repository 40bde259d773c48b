"""What an LLM proxy is told."""

from msgspec import Struct


class Upstream(Struct, frozen=True, forbid_unknown_fields=True):
    provider: str
    base_url: str
    key_variable: str  # where the caller kept the key, which decides the header that carries it
    key: str

    def __repr__(self) -> str:  # never the key
        return f"Upstream({self.provider!r})"


class ProxyPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    upstreams: list[Upstream]
    dns_servers: list[str] = []
