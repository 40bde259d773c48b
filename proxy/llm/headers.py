"""Which headers and query parameters cross the proxy."""

import re
from collections.abc import Iterable
from urllib.parse import unquote_plus

from proxy.masking import Secret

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
    r"auth|cookie|secret|password|credential|(api|access|subscription)[-_]?key|^key$|token$|^x-forwarded-"
)
_DECODED = ("identity", "gzip", "deflate")


def to_provider(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """The client's headers less its credentials. A reply must be readable to be masked and metered."""
    kept = [
        (name, value)
        for name, value in headers
        if (folded := name.lower()) not in _NOT_FORWARDED and not _CREDENTIAL.search(folded)
    ]
    return [*kept, ("Accept-Encoding", "identity")]


def query_to_provider(query: str) -> str:
    pairs = query.split("&")
    return "&".join(pair for pair in pairs if not _CREDENTIAL.search(unquote_plus(pair.partition("=")[0]).lower()))


def to_client(headers: Iterable[tuple[bytes, bytes]], key: Secret) -> list[tuple[str, str]]:
    """Raises ValueError if the body is in a coding that the HTTP client has not undone."""
    kept, codings = [], []
    for raw_name, value in headers:
        name = raw_name.decode("latin-1")
        if name.lower() == "content-encoding":
            codings.append(value.decode("latin-1").lower())
        if name.lower() not in _NOT_RETURNED and key.mask(raw_name) == raw_name:
            kept.append((name, key.mask_with_excerpts(value).decode(errors="replace")))
    if len(codings) > 1 or (codings and codings[0] not in _DECODED):
        raise ValueError("the provider compressed its reply in a way that was not asked for")
    return kept
