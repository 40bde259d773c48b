"""What a gateway is told. The daemon loads this, so it does not import the SDK."""

from typing import Any, Literal

from msgspec import Struct

from firewall.upstream_proxy import UpstreamProxy
from proxy.mcp.flow import Flow
from proxy.mcp.github.rules import GitHubRules

BUILT_IN = GITHUB, SCRIPTS, OUTPUTS, ENCLAVE = "github", "mcpscripts", "safeoutputs", "enclave"
RESULTS_DIRECTORY = "/run/mcp/results"  # in the agent's jail

Language = Literal["run", "py", "script", "go"]


class Remote(Struct, frozen=True):
    url: str
    headers: dict[str, str]
    transport: Literal["http", "sse"] | None  # with none, each in turn

    def __repr__(self) -> str:  # never the credentials
        return "Remote(...)"


class Script(Struct, frozen=True):
    name: str
    job: str
    description: str
    schema: dict[str, Any]
    language: Language
    source: str
    timeout: float


class Server(Struct, frozen=True, kw_only=True):
    """It has a job, which the daemon runs confined; or a URL; or scripts. With none, its code is built in."""

    name: str
    job: str | None = None
    remote: Remote | None = None
    scripts: list[Script] = []
    allowed: list[str] | None = None  # None allows all
    max_calls: int | None = None
    max_calls_by_tool: dict[str, int] = {}
    timeout: float
    startup_timeout: float
    required: bool = True

    @property
    def is_our_own(self) -> bool:
        return not (self.job or self.remote)


class GatewayPolicy(Struct, frozen=True, kw_only=True):
    servers: list[Server]
    github: GitHubRules | None
    flow: Flow
    secrets: list[str]
    agents_secrets: list[str] = []  # those that the caller passes in, to be kept out of the record
    canaries: dict[str, str]
    large_result_bytes: int
    scripts_at_once: int
    dns_servers: list[str]
    proxy: UpstreamProxy | None

    def __repr__(self) -> str:  # never the secrets
        return "GatewayPolicy(...)"


def script_variable(name: str) -> str:
    return "INPUT_" + name.upper().replace("-", "_")
