"""What `awf-sidecars` adds to a jail: the names, addresses and variables by which AWF's steps find its proxies."""

from proxy.llm.policy import SIDECAR_NAME, SIDECAR_PORTS

API_ADDRESS = "172.30.0.30"
SQUID_NAME, SQUID_ADDRESS, SQUID_PORT = "squid-proxy", "172.30.0.10", 3128
HOSTS = {SIDECAR_NAME: API_ADDRESS, SQUID_NAME: SQUID_ADDRESS}
URLS = {name: f"http://{API_ADDRESS}:{port}" for name, port in SIDECAR_PORTS.items()}
LISTENERS = [(API_ADDRESS, port) for port in SIDECAR_PORTS.values()]
SQUID_URL = f"http://{SQUID_ADDRESS}:{SQUID_PORT}"
UNPROXIED = (SIDECAR_NAME, API_ADDRESS)
VARIABLES = {"SQUID_PROXY_HOST": SQUID_NAME, "SQUID_PROXY_PORT": str(SQUID_PORT)}
TIMEOUT_GRACE_SECONDS = 10  # from SIGTERM to SIGKILL, as AWF gives a command that times out
KEY_HELPER = "/usr/local/bin/get-claude-key.sh"
# AWF sets each of these too, to the value of the variable that it stands under.
_ALSO = {
    "ANTHROPIC_API_KEY": ("ANTHROPIC_AUTH_TOKEN",),
    "OPENAI_API_KEY": ("CODEX_API_KEY",),
    "COPILOT_PROVIDER_BASE_URL": ("COPILOT_API_URL",),
    "COPILOT_PROVIDER_API_KEY": ("COPILOT_TOKEN", "COPILOT_GITHUB_TOKEN"),
    "GOOGLE_GEMINI_BASE_URL": ("GEMINI_API_BASE_URL",),
}


def more_variables(engines: dict[str, str]) -> dict[str, str]:
    helper = {"CLAUDE_CODE_API_KEY_HELPER": KEY_HELPER} if files(engines) else {}
    return VARIABLES | helper | {other: value for name, value in engines.items() for other in _ALSO.get(name, ())}


def files(engines: dict[str, str]) -> dict[str, str]:
    placeholder = engines.get("ANTHROPIC_API_KEY")
    return {KEY_HELPER: f"#!/bin/sh\necho {placeholder}\n"} if placeholder else {}
