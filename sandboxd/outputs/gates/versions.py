"""Ranges of versions, as manifests and advisories write them. Only a version's numbers are compared."""

import re
from typing import NamedTuple

Numbers = tuple[int, ...]
LOWEST: Numbers = (0,) * 6
HIGHEST: Numbers = (1 << 128,)

_TERM = re.compile(r"(~>|[~!<>]=|={1,3}|[\^~<>]|) *v?([0-9]{1,20}(?:\.[0-9]{1,20}){0,4})(\.[xX*+])*([\w.+!@-]*+)[ ,]*")
_INTERVAL = re.compile(r"([\[(\]])([^,]*),([^,]*)([\])\[])")


class Span(NamedTuple):
    low: Numbers = LOWEST
    high: Numbers = HIGHEST  # the first that is outside

    def meets(self, other: "Span") -> bool:
        return self.low < other.high and other.low < self.high


def exact(spec: str) -> str | None:
    """Also Maven's `[1.0]` and Gradle's `1.0!!`. It leaves out `+build` and `@jar`, which no advisory has."""
    term = _TERM.fullmatch(spec[1:-1].strip() if spec.startswith("[") and spec.endswith("]") else spec)
    is_exact = term and term[1] in ("", "=", "==", "===") and not term[3]
    return re.split("[+@]|!!", term[2] + term[4])[0] if term and is_exact else None


def span(spec: str) -> Span:
    """What is no range, such as a tag or a URL, may be any version."""
    if interval := _INTERVAL.fullmatch(spec.replace(" ", "")):
        ends = (">=" if interval[1] == "[" else ">", interval[2]), ("<=" if interval[4] == "]" else "<", interval[3])
        spec = " ".join(operator + version for operator, version in ends if version)
    elif " - " in spec:
        spec = ">=" + spec.replace(" - ", " <=")
    if _TERM.sub("", spec):
        return Span()
    spans = [Span(), *map(_term, _TERM.finditer(spec))]
    return Span(max(each.low for each in spans), min(each.high for each in spans))


def _term(term: re.Match[str]) -> Span:
    operator, given = term[1], tuple(map(int, term[2].split(".")))

    def after(kept: int) -> Numbers:
        return (*given[: kept - 1], given[kept - 1] + 1, *LOWEST)[:6]

    at = (*given, *LOWEST)[:6]
    past = after(len(given)) if term[3] else (*at[:5], 1)
    match operator:
        case "^":
            return Span(at, after(next((place for place, number in enumerate(given, 1) if number), len(given))))
        case "~":
            return Span(at, after(min(2, len(given))))
        case "~>" | "~=":
            return Span(at, after(max(1, len(given) - 1)))
    others = {">=": Span(at), ">": Span(past), "<": Span(high=at), "<=": Span(high=past), "!=": Span()}
    return others.get(operator, Span(at, past))
