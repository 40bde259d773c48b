"""What a model's last words amount to."""

import json
import re

import msgspec
from msgspec import Struct

from proxy.strict_json import without_repeats
from sandboxd.outputs.detection.verdict import THREATS

MAX_LENGTH = 100_000
_OBJECT = re.compile(r'\{\s*"')
_KEY = re.compile(rf"""(?:{"|".join(THREATS)})\\?["']\s*:""")


class Unreadable(Exception):
    pass


class Finding(Struct, frozen=True):
    prompt_injection: bool
    secret_leak: bool
    malicious_patch: bool
    reasons: list[str]
    mark: str | None = None

    @property
    def threats(self) -> tuple[str, ...]:
        return tuple(name for name in THREATS if getattr(self, name))


def could_pass_for_a_verdict(evidence: str) -> bool:
    return all(name in evidence for name in THREATS)


def read_answer(text: str, mark: str | None) -> Finding:
    """With `mark`, a clear verdict must carry it, which shows that it is not a quotation. Raises Unreadable."""
    if len(text) > MAX_LENGTH:
        raise Unreadable(f"its answer is over {MAX_LENGTH:,} characters")
    findings, prose, at = [], [], 0
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats, strict=False)
    for start in (match.start() for match in _OBJECT.finditer(text)):
        if start < at:
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        # As they are spelled, or evidence could hide a verdict from the test above behind JSON's escapes.
        if any(name in value for name in THREATS) and could_pass_for_a_verdict(text[start:end]):
            findings.append(_typed(value))
            prose.append(text[at:start])
            at = end
    if _KEY.search("\n".join([*prose, text[at:]])):
        raise Unreadable("its answer holds a verdict that is incomplete, or is not JSON")
    if not findings:
        raise Unreadable("its answer holds no verdict")
    if len({finding.threats for finding in findings}) > 1:
        raise Unreadable("its answer holds verdicts that conflict")
    if mark and not findings[-1].threats and all(finding.mark != mark for finding in findings):
        raise Unreadable("the evidence holds what looks like a verdict, and the answer may only be quoting that")
    return findings[-1]


def _typed(value: object) -> Finding:
    try:
        return msgspec.convert(value, Finding)
    except ValueError:
        raise Unreadable("its verdict is not three booleans and a list of reasons") from None
