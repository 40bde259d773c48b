"""Each provider as data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from proxy.llm.usage import Dialect, anthropic_usage, openai_usage


@dataclass(frozen=True)
class Provider:
    name: str
    base_url: str
    hosts: tuple[str, ...]  # firewall rules for where its API lives
    # The caller's variables that may hold the key, the usual one first, each with the header that carries it.
    key_variables: Mapping[str, tuple[str, str]]
    base_url_variable: str
    base_path: str  # what clients expect a base URL to end in
    placeholder_prefix: str  # clients check a key's shape
    endpoints: re.Pattern[str]  # "METHOD /path" below the base URL
    usage: Dialect
    error_body: Callable[[str, str], object]
    client_settings: Mapping[str, str]


_BEARER = ("Authorization", "Bearer {}")
_MODEL_LISTING = r"GET /models(/[\w-][\w.:-]*)?"

ANTHROPIC = Provider(
    name="anthropic",
    base_url="https://api.anthropic.com",
    hosts=("api.anthropic.com",),
    key_variables={"ANTHROPIC_API_KEY": ("x-api-key", "{}"), "ANTHROPIC_AUTH_TOKEN": _BEARER},
    base_url_variable="ANTHROPIC_BASE_URL",
    base_path="",
    placeholder_prefix="sk-ant-api03-",
    endpoints=re.compile(rf"POST /messages(/count_tokens)?|{_MODEL_LISTING}", re.ASCII),
    usage=anthropic_usage,
    error_body=lambda kind, message: {"type": "error", "error": {"type": kind, "message": message}},
    client_settings={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"},
)

OPENAI = Provider(
    name="openai",
    base_url="https://api.openai.com/v1",
    hosts=("api.openai.com",),
    key_variables={"OPENAI_API_KEY": _BEARER, "CODEX_API_KEY": _BEARER},
    base_url_variable="OPENAI_BASE_URL",
    base_path="/v1",
    placeholder_prefix="sk-proj-",
    endpoints=re.compile(
        rf"POST /(chat/completions|completions|embeddings|responses(/compact|/input_tokens)?)|{_MODEL_LISTING}",
        re.ASCII,
    ),
    usage=openai_usage,
    error_body=lambda kind, message: {"error": {"message": message, "type": kind, "code": kind}},
    client_settings={},
)

PROVIDERS = {provider.name: provider for provider in (ANTHROPIC, OPENAI)}
