"""URL rules. Servers differ in how they read a path, so it must match in the strictest reading and the laxest."""

import re
import shlex
import unicodedata
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from msgspec import Struct

from firewall.names import Destination, bracketed, is_address, parse_authority

Scheme = Literal["http", "https"]

DEFAULT_PORTS: dict[Scheme, int] = {"http": 80, "https": 443}
READ = "READ"
WEBSOCKET = "WEBSOCKET"
MAX_RULE_LENGTH = 2048

_METHODS = f"""
    {READ} {WEBSOCKET} GET HEAD POST PUT PATCH DELETE OPTIONS PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT
    SEARCH QUERY
""".split()
_RULE = re.compile(r"(?:([A-Za-z| ]+) )?(?:([A-Za-z]+)://)?(\*\.)?([^/?#@*\s]+)(?<!:)(/[^?#\s]*)?(?:\?([^#\s]*))?")
_STAR = "\0"  # which no path that is judged can hold
_CONTROL = re.compile("[\0-\x1f\x7f\udcc0\udcc1]|[\udce0\udcf0]\udc80")  # and overlong spellings of ASCII
_WIDE_ESCAPE = re.compile("(?i)%u00(?=[0-7][0-9a-f])")  # which IIS reads
_DOT_SEGMENT = re.compile(r"/\.\.? *(?:[/;?#]|\Z)")
_MAX_DECODINGS = 3


class Path(NamedTuple):
    strict: str  # decoded once, with %2F no separator
    lax: str  # decoded to the end, with \ a separator, and without ;parameters or empty segments


def read_path(raw: str) -> Path:
    """Raises ValueError for a path by which some server would climb out of a directory."""
    lax = _decoded(raw)
    if _CONTROL.search(lax):
        raise ValueError("its path holds a control character")
    return _readings(raw, lax)


def _decoded(text: str) -> str:
    for _ in range(_MAX_DECODINGS + 1):
        before = text
        text = unicodedata.normalize("NFKC", unquote(_WIDE_ESCAPE.sub("%", text), errors="surrogateescape"))
        if text == before:
            return text.replace("\\", "/")
    raise ValueError(f"its path is encoded more than {_MAX_DECODINGS} times over")


def _readings(raw: str, lax: str) -> Path:
    if _DOT_SEGMENT.search(lax):
        raise ValueError("its path holds a . or .. segment")
    strict = "/".join(unquote(part, errors="surrogateescape").replace("/", "%2F") for part in raw.split("/"))
    return Path(strict, re.sub("//+", "/", re.sub(";[^/]*|[?#].*", "", lax)))


class UrlRule(Struct, frozen=True):
    text: str
    methods: frozenset[str]  # none is any
    scheme: Scheme
    host: str  # or *.host
    port: int
    path: Path
    query: str | None  # None is any

    def covers(self, path: Path, query: str) -> bool:
        return all(map(_matches, self.path, path)) and (self.query is None or _matches(self.query, query))


def parse_url_rule(text: str) -> UrlRule:
    parts = len(text) <= MAX_RULE_LENGTH and text.isprintable() and _RULE.fullmatch(text)
    if not parts or (parts[2] or "https").lower() not in DEFAULT_PORTS:
        raise ValueError(
            "expected [METHODS ]https://HOST[:PORT]/PATH with no password and no #, as in 'GET|HEAD https://a.com/docs/*'"
        )
    methods = frozenset((parts[1] or "").upper().replace("|", " ").split())
    if unknown := methods.difference(_METHODS):
        raise ValueError(f"{min(unknown)[:30]!r} is not a method; choose from {', '.join(_METHODS)}")
    scheme: Scheme = "http" if (parts[2] or "").lower() == "http" else "https"
    host, port = parse_authority(parts[4])
    if parts[3] and is_address(host):
        raise ValueError(f"{host} is an address, which has no subdomains")
    if not parts[5]:
        raise ValueError(
            f"{text!a} has no path; end it with /* for the whole host, and join methods with |, as in GET|HEAD"
        )
    if port == DEFAULT_PORTS["http" if scheme == "https" else "https"]:
        raise ValueError(f"port {port} does not carry {scheme}")
    read_path(parts[5])
    path = parts[5].replace("*", _STAR)
    query = parts[6] and parts[6].replace("*", _STAR)
    host = (parts[3] or "") + host
    return UrlRule(text, methods, scheme, host, port or DEFAULT_PORTS[scheme], _readings(path, _decoded(path)), query)


def _matches(pattern: str, text: str) -> bool:
    """In linear time, however many stars there are."""
    first, *others = pattern.split(_STAR)
    if not others:
        return text == first
    at, end = len(first), len(text) - len(others[-1])
    if at > end or not text.startswith(first) or not text.endswith(others[-1]):
        return False
    for piece in others[:-1]:
        if (at := text.find(piece, at, end)) < 0:
            return False
        at += len(piece)
    return True


def option_for(method: str, scheme: Scheme, to: Destination, path: str) -> str:
    """The option that allows just this."""
    authority = bracketed(to.host) if to.port == DEFAULT_PORTS[scheme] else to
    url = f"{scheme}://{authority}{quote(path, '/%@+=:', errors='surrogateescape') if path else '/*'}"
    return f"--allow-urls {shlex.quote(f'{method} {url}' if method in _METHODS else url)}"
