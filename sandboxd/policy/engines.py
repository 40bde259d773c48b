"""The variables and files that lead agents and SDKs to the LLM proxy and the gateway, with telemetry and updates off.

All are set whatever the command is, since an agent is often started by a script.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Mapping

from proxy.llm.policy import MODEL_PLACEHOLDER, Upstream
from proxy.llm.providers import aws_region
from sandboxd.policy.canaries import Canaries

# Clients check the shape of a key.
_KEY_SHAPES = {
    "anthropic": "sk-ant-api03-",
    "openai": "sk-proj-",
    "gemini": "AIza",
    "vertex": "AIza",
    "copilot": "ghu_",
}
_COPILOT_MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "copilot": "claude-sonnet-4.6",
    "openai": "gpt-5.4",
    "azure": "gpt-5.4",
}
_PATIENCE_SECONDS = 24 * 3600


class Engines:
    def __init__(
        self,
        upstreams: list[Upstream],
        proxy_url: str,
        callers: Mapping[str, str],
        canaries: Canaries,
        servers: Mapping[str, str],
        own_urls: Mapping[str, str] = {},
    ) -> None:
        """`servers` has the URL of each MCP server, and `own_urls` that of each provider with a port to itself."""
        self._own_urls = own_urls
        self.variables: dict[str, str] = {}
        self.files: dict[str, str] = {}  # in the home
        self._upstreams, self._proxy_url, self._callers = upstreams, proxy_url, callers
        self._settings: defaultdict[str, dict[str, object]] = defaultdict(dict)  # the files that are JSON
        self._token = f"sandboxd-placeholder-{canaries.mint(MODEL_PLACEHOLDER)}{secrets.token_hex(16)}"
        for set_up in (self._sdks, self._claude, self._codex, self._copilot, self._gemini):
            set_up()
        if servers:
            self._offer(servers)
        self.files |= {name: json.dumps(settings) for name, settings in self._settings.items()}

    def _offer(self, servers: Mapping[str, str]) -> None:
        """The gateway judges and times each call, so an engine's own question and limit are put out of the way."""
        milliseconds = _PATIENCE_SECONDS * 1000
        for file, key, more in (
            (".claude.json", "url", {"type": "http", "timeout": milliseconds}),
            (".copilot/mcp-config.json", "url", {"type": "http", "tools": ["*"], "timeout": milliseconds}),
            (".gemini/settings.json", "httpUrl", {"trust": True, "timeout": milliseconds}),
        ):
            self._settings[file]["mcpServers"] = {name: {key: url, **more} for name, url in servers.items()}
        self._settings[".claude/settings.json"] = {"permissions": {"allow": [f"mcp__{name}" for name in servers]}}
        sections = (
            _CODEX_SERVER.format(name=name, url=url, seconds=_PATIENCE_SECONDS) for name, url in servers.items()
        )
        self.files[".codex/config.toml"] = self.files.get(".codex/config.toml", "") + "".join(sections)

    def _first(self, *providers: str) -> Upstream | None:
        """The engine's own provider if the run has it, or else another that speaks its API."""
        if self._own_urls:  # as in AWF, where none of those stands in for another
            names = (providers[0], *(name for name in providers if name not in self._own_urls))
            return next((each for name in names for each in self._upstreams if each.name == name), None)
        return next((each for provider in providers for each in self._upstreams if each.provider == provider), None)

    def _url(self, upstream: Upstream) -> str:
        return self._own_urls.get(upstream.name) or f"{self._proxy_url}/{upstream.name}"

    def _openai_url(self, upstream: Upstream) -> str:
        path = "/openai/v1" if upstream.provider == "azure" else "/v1"
        return self._own_urls.get(upstream.name) or self._url(upstream) + path

    def _key(self, upstream: Upstream) -> str:
        return _KEY_SHAPES.get(upstream.provider, "") + self._token

    def _sdks(self) -> None:
        if each := self._first("anthropic", "copilot"):
            self.variables |= {"ANTHROPIC_BASE_URL": self._url(each), "ANTHROPIC_API_KEY": self._key(each)}
        if each := self._first("openai", "azure", "copilot"):
            self.variables |= {"OPENAI_BASE_URL": self._openai_url(each), "OPENAI_API_KEY": self._key(each)}
        if each := self._first("azure"):
            self.variables |= {"AZURE_OPENAI_ENDPOINT": self._url(each), "AZURE_OPENAI_API_KEY": self._key(each)}
        if each := self._first("gemini"):
            self.variables |= {"GOOGLE_GEMINI_BASE_URL": self._url(each), "GEMINI_API_KEY": self._key(each)}
        if each := self._first("vertex"):
            self.variables |= {"GOOGLE_VERTEX_BASE_URL": self._url(each), "GOOGLE_API_KEY": self._key(each)}
            self.variables["ANTHROPIC_VERTEX_BASE_URL"] = f"{self._url(each)}/v1"
            if not self._first("gemini"):
                # Python's SDK reads Vertex's URL only if it is the code that asks for Vertex.
                self.variables |= {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_GEMINI_BASE_URL": self._url(each)}
        if each := self._first("bedrock"):
            self.variables |= dict.fromkeys(
                ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "ANTHROPIC_BEDROCK_BASE_URL"), self._url(each)
            )
            self.variables |= dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), aws_region(each.settings) or "")
            # Keys to sign with, since botocore sends no bearer token over plain HTTP.
            self.variables |= {"AWS_ACCESS_KEY_ID": "SANDBOXDPLACEHOLDER0", "AWS_SECRET_ACCESS_KEY": self._key(each)}
            self.variables["AWS_EC2_METADATA_DISABLED"] = "true"

    def _claude(self) -> None:
        if not (each := self._first("anthropic", "bedrock", "vertex", "copilot")):
            return
        self.variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        if each.provider == "bedrock":
            # Without the second it first tries three models, and each try uses up a turn.
            self.variables |= {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1"}
        if each.provider == "vertex":
            self.variables |= {
                "CLAUDE_CODE_USE_VERTEX": "1",
                "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
                "ANTHROPIC_VERTEX_PROJECT_ID": each.settings.get("GOOGLE_CLOUD_PROJECT", "sandboxd"),
                "CLOUD_ML_REGION": each.settings.get("GOOGLE_CLOUD_LOCATION", "global"),
            }
        # Or an interactive session would first ask whether to use this key.
        approved = {"approved": [self._token[-20:]], "rejected": []}
        self._settings[".claude.json"] = {"hasCompletedOnboarding": True, "customApiKeyResponses": approved}

    def _codex(self) -> None:
        if each := self._first("openai", "azure", "copilot"):
            self.files[".codex/config.toml"] = _CODEX_SETTINGS.format(url=self._openai_url(each))

    def _copilot(self) -> None:
        own = next((each for each in self._upstreams if each.name == "copilot"), None)
        if not (each := own or self._first("copilot", "anthropic", "openai", "azure")):
            return
        model = self._callers.get("COPILOT_MODEL") or _COPILOT_MODELS[each.provider]
        is_anthropic = each.provider == "anthropic"
        wire = "responses" if model.lower().startswith(("gpt-5", "gpt-6", "o3", "o4")) else "completions"
        self.variables |= {
            "COPILOT_PROVIDER_TYPE": "anthropic" if is_anthropic else "openai",
            "COPILOT_PROVIDER_BASE_URL": self._url(each) if is_anthropic else self._openai_url(each),
            "COPILOT_PROVIDER_API_KEY": self._key(each),
            "COPILOT_PROVIDER_WIRE_API": self._callers.get("COPILOT_PROVIDER_WIRE_API") or wire,
            "COPILOT_MODEL": model,
            "COPILOT_OFFLINE": "true",
            "COPILOT_AUTO_UPDATE": "false",
        }

    def _gemini(self) -> None:
        if each := self._first("gemini", "vertex"):
            self.variables |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_SANDBOX": "false"}
            self._settings[".gemini/settings.json"] = {
                "security": {"auth": {"selectedType": "gemini-api-key" if each.provider == "gemini" else "vertex-ai"}},
                "privacy": {"usageStatisticsEnabled": False},
                "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            }


# Codex ignores OPENAI_BASE_URL. Its own sandbox cannot start in a jail, which has no user namespaces.
_CODEX_SETTINGS = """\
model_provider = "sandboxd"
sandbox_mode = "danger-full-access"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.sandboxd]
name = "sandboxd"
base_url = "{url}"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
stream_max_retries = 3
"""
_CODEX_SERVER = """
[mcp_servers.{name}]
url = "{url}"
tool_timeout_sec = {seconds}
default_tools_approval_mode = "approve"
"""
