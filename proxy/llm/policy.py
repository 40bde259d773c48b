"""What an LLM proxy is told."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from firewall.upstream_proxy import UpstreamProxy

# What a provider can do for an agent, out of the firewall's sight.
ProviderTool = Literal["web-search", "web-fetch", "mcp", "code", "urls", "other"]
_Dollars = Annotated[float, Meta(ge=0, le=1_000_000)]

MODEL_PLACEHOLDER = "the placeholder for model keys"
# Where AWF has its proxy.
SIDECAR_NAME = "api-proxy"
SIDECAR_PORTS = {"openai": 10000, "anthropic": 10001, "copilot": 10002, "gemini": 10003, "vertex": 10004}


class Upstream(Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # as the policy and the jail know it
    provider: str
    base_url: str
    settings: dict[str, str]  # the provider's variables, credentials among them
    dns_servers: list[str] = []
    proxy: UpstreamProxy | None = None
    auth_header: str | None = None  # takes the bare key, in place of the provider's own header

    def __repr__(self) -> str:  # never the settings
        return f"Upstream({self.name!r})"


class Price(Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """US dollars for a million tokens. Cached tokens cost as much as input unless stated."""

    input: _Dollars
    output: _Dollars
    cache_read: _Dollars | None = None
    cache_write: _Dollars | None = None


# For a model that has no price: above all but a few of the dearest.
DEFAULT_PRICE = Price(input=30, output=150)


class ModelRules(Struct, frozen=True, forbid_unknown_fields=True):
    allowed: list[str] | None = None  # None allows all
    blocked: list[str] = []
    aliases: dict[str, list[str]] = {}
    always_nest: bool = False  # an alias is followed through others even if no pattern lies behind them


class Budgets(Struct, frozen=True, forbid_unknown_fields=True):
    credits: float | None = None
    turns: int | None = None
    daily_credits: float | None = None
    requests_a_minute: int | None = None
    requests_an_hour: int | None = None
    bytes_a_minute: int | None = None
    tokens: int | None = None  # of every kind, in all
    cache_misses: int | None = None  # in a row
    denials: int | None = None  # replies with 401 or 403


class ProxyPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    upstreams: list[Upstream]
    models: ModelRules = field(default_factory=ModelRules)
    budgets: Budgets = field(default_factory=Budgets)
    provider_tools: list[ProviderTool] = []
    prices: dict[str, Price] = {}  # by model pattern
    canaries: dict[str, str] = {}
    salt: str | None = None  # starts every prompt, so that no other holder of the key can find it in a provider's cache
    hides_key_usage: bool = False  # what is left of a key's quota tells what its other holders spent
    warns_within: float | None = None  # the run's seconds, if the model is to be warned of its limits
    is_sidecar: bool = False  # it answers at SIDECAR_PORTS too
