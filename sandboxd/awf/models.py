"""Providers, their targets and credentials, aliases and rate limits."""

import re

from sandboxd.awf.call import Call
from sandboxd.awf.table import SETTINGS

# A provider is on if one of these is set. The daemon reads the first under that name.
KEYS = {
    "openai": ("OPENAI_API_KEY", "CODEX_API_KEY", "OPENAI_KEY"),
    "anthropic": ("ANTHROPIC_API_KEY", "CLAUDE_API_KEY"),
    "copilot": ("COPILOT_GITHUB_TOKEN",),
    "gemini": ("GEMINI_API_KEY",),
    "vertex": ("GOOGLE_API_KEY",),
}
OTHER_KEYS = {"ANTHROPIC_AUTH_TOKEN": "anthropic", "COPILOT_PROVIDER_API_KEY": "copilot"}
# Each provider's variable for its base URL, and its usual host.
URLS = {
    "openai": ("OPENAI_BASE_URL", "api.openai.com"),
    "anthropic": ("ANTHROPIC_BASE_URL", "api.anthropic.com"),
    "copilot": ("COPILOT_API_URL", "api.githubcopilot.com"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "generativelanguage.googleapis.com"),
    "vertex": ("GOOGLE_VERTEX_BASE_URL", "aiplatform.googleapis.com"),
}
NOT_A_KEY = "dummy-byok-key-for-offline-mode"
_OWN_PROVIDER = "COPILOT_PROVIDER_BASE_URL"
_SIDECARS = tuple(f"http://{host}:1000" for host in ("api-proxy", "172.30.0.30", "host.docker.internal"))
_CLOUDS = {"azure": "azure", "aws": "bedrock", "gcp": "vertex", "anthropic": "anthropic"}
_AUTHORITIES = {
    "public": "https://login.microsoftonline.com",
    "usgovernment": "https://login.microsoftonline.us",
    "china": "https://login.chinacloudapi.cn",
}
_RATES = {
    "rateLimiting.requestsPerMinute": ("rate-limit-rpm", 600),
    "rateLimiting.requestsPerHour": ("rate-limit-rph", 10_000),
    "rateLimiting.bytesPerMinute": ("rate-limit-bytes-pm", 50 << 20),
}


def translate(call: Call) -> None:
    settings, environment = call.settings, call.environment
    for name in (_OWN_PROVIDER, *(variable for variable, _ in URLS.values())):
        url = environment.get(name, "")
        if url.startswith(_SIDECARS) and re.match(r"http://[^:]+:1000[0-4](/|$)", url):
            del environment[name]  # it is meant for the agent, and as an upstream would lead nowhere
    providers = _with_keys(environment)
    for provider in URLS:
        _aim(call, provider)
    if settings.get("apiProxy.auth.type"):
        providers = _federate(call, providers)
    call.put("llm", providers)
    for provider in providers:
        if header := settings.get(f"apiProxy.targets.{provider}.authHeader"):
            call.put("llm-auth-headers", [f"{provider}={header}"])
    if aliases := settings.get("apiProxy.models"):
        call.put("models.aliases", [f"{name}={','.join(map(str, to))}" for name, to in aliases.items() if name and to])
    is_limited = settings.get("rateLimiting.enabled", True) and not settings.get("--no-rate-limit")
    if is_limited and any(map(settings.get, _RATES)):
        for name, (key, default) in _RATES.items():
            call.put(key, settings.get(name, default))


def _with_keys(environment: dict[str, str]) -> list[str]:
    def is_set(name: str) -> bool:
        return environment.get(name, "").strip() not in ("", NOT_A_KEY)

    found = {provider for name, provider in OTHER_KEYS.items() if is_set(name)}
    found.update(["copilot"] * is_set(_OWN_PROVIDER))
    for provider, names in KEYS.items():
        if name := next(filter(is_set, names), None):
            environment[names[0]] = environment[name]
            found.add(provider)
    return [provider for provider in KEYS if provider in found]


def _aim(call: Call, provider: str) -> None:
    """By the provider's variable and not the policy, which is on record: a base URL may be a secret."""
    settings, (variable, usual) = call.settings, URLS[provider]
    host, path = (settings.get(f"apiProxy.targets.{provider}.{key}", "").strip() for key in ("host", "basePath"))
    if holder := settings.get(key := f"apiProxy.targets.{provider}.baseUrlEnv"):
        if not call.environment.get(holder, "").strip():
            raise settings.refusal(key, f"{holder} is not set; give it the base URL")
        call.environment[variable] = call.environment[holder]
        call.put("exclude-env", [holder])
    elif host or path:
        scheme, _, rest = (host or call.environment.get(variable) or usual).rpartition("://")
        base = f"/{path.strip('/')}" if path.strip("/") else ""
        call.environment[variable] = f"{scheme or 'https'}://{rest.partition('/')[0]}{base}"


def _federate(call: Call, providers: list[str]) -> list[str]:
    settings, environment = call.settings, call.environment
    for setting in SETTINGS:
        if setting.key.startswith("apiProxy.auth.") and setting.target[:1] == "$" and setting.key in settings.values:
            value = settings.get(setting.key)
            call.put(setting.target, _AUTHORITIES[value] if setting.key.endswith("azureCloud") else value)
    provider = _CLOUDS[settings.get("apiProxy.auth.provider", "azure")]
    if provider == "azure":
        # AWF reaches Azure by its ports for OpenAI and Copilot, which lead there when they have no key of their own.
        own = environment.pop(_OWN_PROVIDER, "")
        if url := own or environment.get("OPENAI_BASE_URL"):
            environment["AZURE_OPENAI_ENDPOINT"] = url.partition("/openai/")[0]
        providers = [each for each in providers if each != "copilot" or not own]
    return [*providers, provider]
