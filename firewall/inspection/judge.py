"""The verdict on one whole request to an inspected host. No I/O."""

import base64
import re
from typing import NamedTuple

from firewall.codings import decode_whole
from firewall.inspection.reads import is_for_git, is_read
from firewall.inspection.shapes import find_credential
from firewall.inspection.urls import READ, WEBSOCKET, Path, Scheme, option_for, read_path
from firewall.limits import MAX_BODY_BYTES, MAX_HEAD_BYTES, RECORDED_PATH_LENGTH
from firewall.masking import Secrets
from firewall.names import Destination, parse_authority
from firewall.policy import Credential
from firewall.rules import Rules, Verdict, decide_claim

Headers = list[tuple[bytes, bytes]]

_METHOD = re.compile(rb"[A-Z]{1,20}")
_TARGET = re.compile(rb"/[!-\"$-~\x80-\xff]*")
_BAD_IN_A_VALUE = re.compile(rb"[\0-\x08\n-\x1f\x7f]")
# With one of these, a server may act on another method, path or host than the one that was judged.
_OVERRIDES = frozenset(
    b"""
    x-http-method x-http-method-override x-method-override x-original-method x-original-url x-original-uri
    x-rewrite-url x-forwarded-uri x-forwarded-host x-forwarded-prefix x-host forwarded
    """.split()
)
_SINGLE = (b"host", b"content-type", b"content-encoding", b"upgrade")
# The verdict rests on these, so the server must read them as they are read here.
_RELIED_ON = frozenset(b"host content-type content-encoding content-length transfer-encoding".split())
_GIT_USER = "x-access-token"  # GitHub asks for it, and other forges take any


def _escaped_or_not(word: str) -> str:
    return "".join(f"(?:{each}|%{ord(each):x}|%{ord(each.upper()):x})" for each in word)


# As Rails, PHP, Google and Salesforce spell it. It is sought undecoded, since decoding a long body is slow and large.
_METHOD_PARAMETER = re.compile(
    f"(?i)[&;](?:[_.+ $]|%(?:5f|2[e04]))(?:{_escaped_or_not('http')})?{_escaped_or_not('method')}(?:[=[]|%5b)".encode()
)
_METHOD_PART = re.compile(rb"""(?i)name=["']?_method\b|"_method"\s*:""")


class Request(NamedTuple):
    method: bytes
    target: bytes
    headers: Headers  # with Host, whichever version of HTTP brought them
    body: bytes


class Ruling(NamedTuple):
    verdict: Verdict
    summary: str | None = None  # for the record
    added: tuple[tuple[bytes, bytes], ...] = ()  # headers, in place of any that the client sent


def judge(rules: Rules, scheme: Scheme, to: Destination, request: Request) -> Ruling:
    try:
        return _judge(rules, scheme, to, request)
    except ValueError as error:
        return Ruling(Verdict(False, str(error)))


def _judge(rules: Rules, scheme: Scheme, to: Destination, request: Request) -> Ruling:
    fields = _well_formed(request)
    credentials = rules.credentials_for(to)
    replaced = {credential.header.lower().encode() for credential in credentials}
    body = decode_whole(request.body, fields.get(b"content-encoding", b""), MAX_BODY_BYTES)
    if found := find_credential(request.target, (f for f in request.headers if f[0].lower() not in replaced), body):
        raise ValueError(f"it carries the shape of {found}; sandboxd can add one itself, with --credential")

    # The query is left out of the record: tokens travel there.
    raw_path, _, query = request.target.decode(errors="surrogateescape").partition("?")
    shown = request.target.partition(b"?")[0][:RECORDED_PATH_LENGTH].decode("ascii", "backslashreplace")
    is_upgrade = _is_upgrade(fields)
    method = WEBSOCKET if is_upgrade else request.method.decode()
    summary = f"{method} {shown}"
    try:
        _check_undisguised(to, fields, query, body if method == "POST" else b"")  # no other body overrides it
        path = read_path(raw_path)
    except ValueError as error:
        return Ruling(Verdict(False, str(error)), summary)

    reads = is_read(method, path, query, fields.get(b"content-type", b"").decode("latin-1"), body)
    names = {method, *([READ] if reads else []), *(["GET"] if method == "HEAD" else [])}
    candidates = [rule for rule in rules.url_rules_for(to.host) if (rule.scheme, rule.port) == (scheme, to.port)]
    matching = (rule for rule in candidates if (not rule.methods or rule.methods & names) and rule.covers(path, query))
    rule = next(matching, None)
    for credential in credentials:
        if not reads and not credential.writes:
            return Ruling(Verdict(False, f"{summary} is not a read, and {credential.variable} only reads"), summary)
    if not rule and rules.url_rules_for(to.host):
        fix = option_for(READ if reads else method, scheme, to, raw_path[:RECORDED_PATH_LENGTH])
        return Ruling(Verdict(False, f"no URL rule allows {summary}", fix=fix), summary)
    reason = f"allowed by {rule.text}" if rule else "allowed"
    if credentials:
        reason += f", with {' and '.join(credential.variable for credential in credentials)} added"
    added = tuple((each.header.encode(), _spell(each, path).encode()) for each in credentials)
    return Ruling(Verdict(True, reason, rule.text if rule else None), summary, added)


def _well_formed(request: Request) -> dict[bytes, bytes]:
    """HTTP/2 can carry what would be a second request once it is written as HTTP/1."""
    if not _METHOD.fullmatch(request.method) or not _TARGET.fullmatch(request.target):
        raise ValueError("its method or its path is not valid HTTP")
    if request.method in (b"TRACE", b"TRACK", b"CONNECT", READ.encode(), WEBSOCKET.encode()):
        raise ValueError(f"{request.method.decode()} is never passed to an inspected host")
    if len(request.target) + sum(len(name) + len(value) for name, value in request.headers) > MAX_HEAD_BYTES:
        raise ValueError(f"its head is over {MAX_HEAD_BYTES >> 10} KiB")
    fields: dict[bytes, bytes] = {}
    for spelling, value in request.headers:
        name = spelling.lower().replace(b"_", b"-")  # as CGI reads it
        if name in _RELIED_ON and b"_" in spelling:
            raise ValueError(f"it spells {name.decode()} with _, which only some servers read")
        if name == b"connection" and (dropped := _RELIED_ON.intersection(re.split(rb"[, \t]+", value.lower()))):
            raise ValueError(f"its Connection header would have a proxy drop {min(dropped).decode()}")
        if _BAD_IN_A_VALUE.search(value):
            raise ValueError("a header holds a control character")
        if fields.setdefault(name, value) != value and name in _SINGLE:
            raise ValueError(f"it has two {name.decode()} headers")
    if _is_upgrade(fields) and (request.method != b"GET" or request.body):  # a server may ignore the header
        raise ValueError("a WebSocket begins with a GET that has no body")
    return fields


def _is_upgrade(fields: dict[bytes, bytes]) -> bool:
    return fields.get(b"upgrade", b"").lower() == b"websocket"


def _check_undisguised(to: Destination, fields: dict[bytes, bytes], query: str, body: bytes) -> None:
    host, port = parse_authority(fields[b"host"].decode("latin-1")) if b"host" in fields else (None, None)
    if (mismatch := decide_claim(to, host, "Host header")) is not None:
        raise ValueError(mismatch.reason)
    if port not in (None, to.port):
        raise ValueError(f"its Host header names another port, {port}")
    if overrides := _OVERRIDES.intersection(fields):
        raise ValueError(f"its {min(overrides).decode()} header could make it another request")
    content_type = (fields.get(b"content-type") or b"form").lower()  # Rack takes a body with no type for a form
    is_multipart = content_type.lstrip().startswith(b"multipart/") and b"boundary=" in content_type
    form = body if b"form" in content_type and not is_multipart else b""
    is_nested = is_multipart or b"json" in content_type
    parameters = b"&%b&%b" % (query.encode(errors="surrogateescape"), form)
    if _METHOD_PARAMETER.search(parameters) or (is_nested and _METHOD_PART.search(body)):
        raise ValueError("its _method parameter could make it another request")


def _spell(credential: Credential, path: Path) -> str:
    is_plain = credential.header.lower() == "authorization" and not credential.scheme and " " not in credential.secret
    if user := credential.user or (is_plain and is_for_git(path) and _GIT_USER):
        return f"Basic {_basic(user, credential.secret)}"
    scheme = "Bearer" if is_plain else credential.scheme
    return f"{scheme} {credential.secret}" if scheme else credential.secret


def secrets_of(credentials: list[Credential]) -> Secrets:
    """What a reply must not repeat."""
    basic = (_basic(each.user or _GIT_USER, each.secret).rstrip("=").encode() for each in credentials)
    return Secrets([each.secret.rpartition(" ")[2] for each in credentials], keeps_length=True, verbatim=basic)


def _basic(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()
