"""Takes out of a reply's body what tells how much of the key's quota others have used. No I/O."""

import re
from typing import Any

import msgspec

from proxy.llm.body import serialise

LIMITED = "the provider's rate limit or quota is reached"

_SNAPSHOTS, _LIMIT_CODE = "copilot_quota_snapshots", "rate_limit_exceeded"
_TELLING = re.compile(f'"({_SNAPSHOTS}|{_LIMIT_CODE})"'.encode())
_DATA = re.compile(rb"(?m)(?<=^data:)[^\r\n]+")


def without_quota(text: bytes, is_events: bool) -> bytes:
    """`text` is a whole reply, or whole lines of a stream."""
    if not _TELLING.search(text):
        return text
    if is_events:
        return _DATA.sub(lambda data: b" " + without_quota(data[0].lstrip(), is_events=False), text)
    try:
        document: dict[str, Any] = msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return b"{}"
    document.pop(_SNAPSHOTS, None)
    # A stream that has begun reports a rate limit in an event, with the number of tokens used.
    for place in (document, document.get("response")):
        for error in (place, place.get("error")) if isinstance(place, dict) else ():
            if isinstance(error, dict) and error.get("code") == _LIMIT_CODE:
                error["message"] = LIMITED
    return serialise(document)
