"""Credentials in a request, by their issuers' own formats.

A match stops real work, so a mere `password=`, or a JWT such as a registry hands out, is none.
"""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote_to_bytes

# Each begins with a literal, which `re` finds many times faster than it tries alternatives.
_SHAPES = [
    (re.compile(pattern), name)
    for name, pattern in {
        "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{30}",
        "a GitHub App's token": rb"ghs_[0-9]{1,12}_eyJ",
        "a fine-grained GitHub token": rb"github_pat_[A-Za-z0-9]{20}",
        "a GitLab token": rb"glpat-[\w-]{20}",
        "a model provider's key": rb"sk-(?:ant|proj|svcacct|admin)-(?![a-z-]{32}[a-z]*-)[\w-]{32}",
        "an older OpenAI key": rb"sk-(?![0-9a-f]{40})[A-Za-z0-9]{40}",  # and not flask-COMMIT or task-DIGEST
        "a Stripe key": rb"k_live_[A-Za-z0-9]{20}",
        # A link that a server has signed names its key there, and holds no secret.
        "an AWS access key": rb"AKIA(?<!X-Amz-Credential=AKIA)(?<!AWSAccessKeyId=AKIA)[A-Z0-9]{16}(?![A-Z0-9])",
        "a temporary AWS key": rb"ASIA(?<!X-Amz-Credential=ASIA)(?<!AWSAccessKeyId=ASIA)[A-Z2-7]{16}(?![A-Z0-9])",
        "a Google API key": rb"AIza[\w-]{35}(?![\w+-])",
        "a Google access token": rb"ya29\.[\w-]{40}",
        "a Slack token": rb"xox[abprs]-[0-9][\w-]{20}",
        "an npm token": rb"npm_[A-Za-z0-9]{36}",
        "a Hugging Face token": rb"hf_(?<![A-Za-z0-9]hf_)[A-Za-z]{34}(?![A-Za-z0-9])",
        "a package index's token": rb"pypi-Ag[\w-]{30}",
        "a Docker token": rb"dckr_pat_[\w-]{20}",
        "a Vault token": rb"hv[sb]\.[\w-]{24}",
        "an age key": rb"AGE-SECRET-KEY-1\w{20}",
        "a private key": rb"BEGIN[ +][A-Z +]{0,30}PRIVATE[ +]KEY",
    }.items()
]
_BASIC = re.compile(rb"(?i)basic +([A-Za-z0-9+/]+)")
_MAX_UNESCAPED_BYTES = 8 << 20  # unescaping is slow, and no form is this long


def find_credential(target: bytes, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> str | None:
    """What was found and where, as in "a GitHub token in its URL". It never quotes the request."""
    fields = b"\n".join(b"%b: %b" % field for field in headers)
    for encoded in _BASIC.findall(fields):
        with suppress(ValueError):
            fields += b"\n" + base64.b64decode(encoded + b"==")
    for place, text in (("URL", target), ("headers", fields), ("body", body)):
        is_escaped = len(text) <= _MAX_UNESCAPED_BYTES and b"%" in text
        for spelling in (text, unquote_to_bytes(text)) if is_escaped else (text,):
            for shape, name in _SHAPES:
                if shape.search(spelling):
                    return f"{name} in its {place}"
    return None
