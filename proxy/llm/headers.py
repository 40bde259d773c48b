"""Which headers and query parameters cross the proxy."""

import re
from collections.abc import Iterable
from functools import lru_cache

from firewall.masking import Secrets

_PER_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("content-encoding", "content-length"),
}
_NOT_FORWARDED = _PER_HOP | {
    *("accept-encoding", "expect", "forwarded", "host", "range", "via"),
    # These would pick another account or endpoint for our key.
    *(
        "anthropic-workspace-id",
        "openai-organization",
        "openai-project",
        "x-http-method",
        "x-http-method-override",
        "x-method-override",
    ),
    *("x-original-url", "x-rewrite-url"),
}
_NOT_RETURNED = _PER_HOP | {"alt-svc", "set-cookie"}
_CREDENTIAL = re.compile(
    r"auth|cookie|secret|password|credential|(api|access|subscription)[-_]?key|^key$|token$"
    r"|^x-(forwarded|amz|goog-user|ms)-|^x-amzn-bedrock-(?!guardrail|trace)"
)
# With a salt. Others name sessions, or keys in a gateway's cache.
_SALTED = {
    *("accept", "content-type", "user-agent", "anthropic-beta", "anthropic-version", "x-app", "x-goog-api-client"),
    *("openai-beta", "originator", "x-codex-beta-features", "x-openai-internal-codex-responses-lite"),
    *("copilot-vision-request", "editor-version", "openai-intent", "x-github-api-version", "x-initiator"),
}
# What clients act on, or show in an error. None of it counts the key's use.
_DISCREET = {
    *("content-type", "cache-control", "retry-after", "x-should-retry", "x-amzn-errortype"),
    *("request-id", "x-request-id", "x-amzn-requestid", "x-amzn-bedrock-content-type"),
}
_PARAMETER = re.compile(r"(alt|api-version|beta|client_version|limit|(after|before)_id|page(Size|Token))=[\w.%-]*")


def to_provider(headers: Iterable[tuple[str, str]], ours: dict[str, str], betas: list[str]) -> list[tuple[str, str]]:
    """The client's headers less its credentials, and ours. A reply must be readable to be masked and metered."""
    replaced = {name.lower() for name in ours}
    kept = [(name, value) for name, value in headers if _may_cross(name) and name.lower() not in replaced]
    if betas:
        theirs = [value for name, value in kept if name.lower() == "anthropic-beta"]
        kept = [header for header in kept if header[0].lower() != "anthropic-beta"]
        kept.append(("anthropic-beta", ",".join([*theirs, *betas])))
    return [*kept, *ours.items(), ("Accept-Encoding", "identity")]


def salted(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [header for header in headers if header[0].lower() in _SALTED]


def without_key_usage(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [header for header in headers if header[0].lower() in _DISCREET]


@lru_cache(256)
def _may_cross(name: str) -> bool:
    return name.lower() not in _NOT_FORWARDED and not _CREDENTIAL.search(name.lower())


def query_to_provider(query: str) -> str:
    """Google's APIs take any field of the body from the query too, so only known parameters pass."""
    return "&".join(pair for pair in query.split("&") if _PARAMETER.fullmatch(pair))


def to_client(headers: Iterable[tuple[bytes, bytes]], secrets: Secrets) -> list[tuple[str, str]]:
    kept = b"\n".join(
        b"%b:%b" % header for header in headers if header[0].lower().decode("latin-1") not in _NOT_RETURNED
    )
    fields = (line.partition(":") for line in secrets.mask_with_excerpts(kept).decode(errors="replace").split("\n"))
    return [(name, value) for name, _, value in fields if name and "[" not in name]
