"""TLS to an inspected host: each request is held until it is judged, and replies stream back."""

import time
from collections.abc import Callable
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

from mitmproxy import connection, http, options, tls
from mitmproxy.proxy import commands, layers
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers.http import HTTPMode

from firewall.canaries import head_of
from firewall.codings import CODINGS, Decoder
from firewall.events import Via
from firewall.gate import Gate, Route, Unreachable, Upstream
from firewall.http import refusal_text
from firewall.inspection.amended import ClientTls, Http
from firewall.inspection.driver import Driver
from firewall.inspection.judge import Request, judge, secrets_of
from firewall.inspection.shapes import find_credential
from firewall.inspection.tls import HTTP1, HTTP2, Roots, own_authority
from firewall.limits import IDLE_SECONDS
from firewall.masking import Secrets, StreamMask
from firewall.reactor import Stream
from firewall.rules import Verdict

_DECLARED: Any = options.Options(rawtcp=False, http2_ping_keepalive=0)
# Plain values, since mitmproxy's own options are copied at each reading. Its server would have declared the last five.
_OPTIONS: Any = SimpleNamespace(
    **{name: each.current() for name, each in _DECLARED.items()},
    body_size_limit="",
    stream_large_bodies="",
    store_streamed_bodies=False,
    normalize_outbound_headers=True,
    validate_inbound_headers=True,
)

# A WebSocket gets no extension, since a compressed message would be unpacked with no limit.
_DROPPED = frozenset(
    b"transfer-encoding trailer proxy-authorization proxy-connection http2-settings sec-websocket-extensions".split()
)


class Inspector:
    def __init__(self, roots: Roots, gate: Gate) -> None:
        self.roots, self.gate, self.authority = roots, gate, own_authority()
        self.certificate = self.authority.pem

    async def serve(self, via: Via, client: Stream, route: Route, hello: bytes) -> None:
        session = _Session(self, via, client, route)
        try:
            await session.serve(hello)
        finally:
            session.release()


class _Session(Driver):
    def __init__(self, inspector: Inspector, via: Via, client: Stream, route: Route) -> None:
        self._inspector, self._via, self._to = inspector, via, route.to
        credentials = inspector.gate.rules.credentials_for(route.to)
        self._secrets = secrets_of(credentials) if credentials else None
        self._own_canaries = [credential.canary for credential in credentials]
        self._unjudged: set[str] = set()
        self._unanswered: set[str] = set()

        anywhere = ("jail", 0)
        jail = connection.Client(
            peername=anywhere, sockname=anywhere, timestamp_start=time.time(), state=connection.ConnectionState.OPEN
        )
        context = Context(jail, _OPTIONS)
        context.server.address, context.server.tls = route.to, True
        layers.modes.TransparentProxy(context)  # never run, but ClientTLSLayer looks at the layer before it
        self._tls = ClientTls(context)
        self._tls.child_layer = self._http = Http(context, HTTPMode.transparent)
        self._http.secrets = self._secrets
        super().__init__(inspector.gate, client, self._tls)

    def release(self) -> None:
        for holder in (self, *self._unanswered):
            self.gate.holding.release(holder)

    def backlog(self) -> int:
        return self._http.backlog()

    def broke_off(self) -> None:
        self._tls.is_cut_short = True

    async def dial(self) -> Upstream:
        route = await self.gate.route(self._to)  # a session outlives a lookup
        if not route.verdict:
            self.gate.record(self._via, *self._to, route.verdict)
            raise Unreachable(route.verdict.reason)
        return await self.gate.dial(self._via, route)

    def arriving(self, size: int) -> None:
        self.gate.holding.add(self, size)
        self._watch_idleness()

    def give_up(self, reason: str) -> None:
        self.gate.record("https", *self._to, Verdict(False, reason))

    def hook(self, hook: commands.StartHook) -> None:
        if handler := getattr(self, f"_on_{hook.name}", None):
            handler(*hook.args())

    def _watch_idleness(self) -> None:
        self.client.stream.expire_in(None if self._unanswered else IDLE_SECONDS)

    def _on_tls_start_client(self, data: tls.TlsData) -> None:
        data.ssl_conn = self._inspector.authority.accept_as(self._to.host)

    def _on_tls_failed_client(self, data: tls.TlsData) -> None:
        if "closed" not in (data.conn.error or ""):
            self.give_up("the program did not accept the run's certificate; one that pins its own cannot be inspected")

    def _on_tls_start_server(self, data: tls.TlsData) -> None:
        offers = [HTTP2, HTTP1] if data.context.client.alpn == HTTP2 else [HTTP1]
        data.ssl_conn = self._inspector.roots.connect_to(self._to.host, offers)

    def _on_tls_failed_server(self, data: tls.TlsData) -> None:
        if (link := self.links.get(data.conn)) and link.upstream:
            link.upstream.error = f"its TLS failed: {data.conn.error}"[:200]

    def _on_requestheaders(self, flow: http.HTTPFlow) -> None:
        self._unjudged.add(flow.id)

    def _on_request(self, flow: http.HTTPFlow) -> None:
        request, body = flow.request, flow.request.raw_content or b""
        self._unjudged.discard(flow.id)
        self.gate.holding.release(self, len(body) if self._unjudged else None)
        authority = [(b"host", request.data.authority)] if request.data.authority else []
        asked = Request(request.data.method, request.data.path, [*authority, *request.headers.fields], body)
        for part in (head_of(asked.target, asked.headers), body):
            self.gate.canaries.check(part, f"a request to {self._to.host}", at_home=self._own_canaries)
        verdict, summary, added = judge(self.gate.rules, "https", self._to, asked)
        self.gate.record("https", *self._to, verdict, request=summary)
        if not verdict:
            text = f"sandboxd: {refusal_text(self._to, verdict)}\n"
            flow.response = http.Response.make(HTTPStatus.FORBIDDEN, text, {"Content-Type": "text/plain"})
            if request.method == "HEAD":
                flow.response.raw_content = b""
            return
        self._unanswered.add(flow.id)
        self.gate.holding.add(flow.id, len(body))  # mitmproxy keeps it until the reply is over
        self._watch_idleness()
        changes: dict[bytes, bytes | None] = dict(added)
        if self._secrets:
            is_wanted = "gzip" in request.headers.get("accept-encoding", "")
            changes[b"Accept-Encoding"] = b"gzip" if is_wanted else b"identity"
            changes[b"Range"] = None  # or a secret could come back a slice at a time
        _rewrite(request, body, changes)

    def _on_responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        response = flow.response
        if flow.id not in self._unanswered:
            return
        response.headers.pop("alt-svc", None)  # it would only send a client to UDP, or to another host
        response.stream = _masking(flow, self._secrets) if self._secrets else True

    def _on_response(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        response = flow.response
        if self._secrets and response.trailers:
            response.trailers = _masked(response.trailers, self._secrets)
        if not flow.websocket:
            self._on_error(flow)

    def _on_error(self, flow: http.HTTPFlow) -> None:
        if flow.id in self._unjudged and flow.error and flow.error.msg.startswith(("Received", "mitmproxy received")):
            self.give_up("it is not valid HTTP")
        self._unjudged.discard(flow.id)
        self._unanswered.discard(flow.id)
        self.gate.holding.release(flow.id)
        self._watch_idleness()

    def _on_websocket_message(self, flow: http.HTTPFlow) -> None:
        assert flow.websocket
        message = flow.websocket.messages.pop()
        if not message.from_client:
            message.content = self._secrets.mask(message.content) if self._secrets else message.content
            return
        self.gate.canaries.check(message.content, f"a request to {self._to.host}", at_home=self._own_canaries)
        if found := find_credential(b"", (), message.content):
            raise ValueError(f"a WebSocket message carries the shape of {found}")
        self.gate.holding.release(self)


def _rewrite(request: http.Request, body: bytes, changes: dict[bytes, bytes | None]) -> None:
    """It is framed anew, so that the server finds the body that was judged and nothing after it."""
    fields = {name.lower(): value for name, value in request.headers.fields}
    dropped = _DROPPED if fields.get(b"upgrade", b"").lower() == b"websocket" else _DROPPED | {b"upgrade"}
    if body or b"content-length" in fields or b"transfer-encoding" in fields:
        changes[b"Content-Length"] = b"%d" % len(body)
    dropped |= {name.lower() for name in changes}
    kept = [field for field in request.headers.fields if field[0].lower() not in dropped]
    request.headers.fields = (*kept, *((name, value) for name, value in changes.items() if value is not None))
    request.trailers = None


def _masked(headers: http.Headers, secrets: Secrets) -> http.Headers:
    if secrets.mask_with_excerpts(whole := b"\n".join(map(b": ".join, headers.fields))) == whole:
        return headers
    return http.Headers((secrets.mask(name), secrets.mask_with_excerpts(value)) for name, value in headers.fields)


def _masking(flow: http.HTTPFlow, secrets: Secrets) -> Callable[[bytes], list[bytes]]:
    """Masks the reply's head, and returns what masks its body."""
    assert flow.response
    response = flow.response
    response.headers = headers = _masked(response.headers, secrets)
    headers.pop("accept-ranges", None)
    response.data.reason = secrets.mask(response.data.reason)
    coding = headers.get("content-encoding", "identity").strip().lower().encode(errors="replace")
    if coding not in (b"identity", b"", *CODINGS) or headers.get("transfer-encoding", "chunked").lower() != "chunked":
        raise ValueError("its reply is compressed in a way that cannot be checked for the credential")
    decoder = Decoder(coding) if coding in CODINGS else None
    has_body = flow.request.method != "HEAD" and response.status_code not in (204, 304)
    if decoder and has_body and headers.get("content-length") != "0":
        del headers["content-encoding"]
        headers.pop("content-length", None)
        if response.is_http11 and not flow.request.is_http10:
            headers["transfer-encoding"] = "chunked"
    # Only in an error: elsewhere "ghp_..." is some file's own text.
    mask = StreamMask(secrets, is_error=lambda _: response.status_code >= HTTPStatus.BAD_REQUEST)

    def transform(chunk: bytes) -> list[bytes]:
        if not chunk and decoder and not decoder.is_whole:
            raise ValueError("its compressed reply is cut short")
        clear = mask.feed(decoder.decode(chunk) if decoder else chunk) if chunk else mask.finish()
        return [clear] if clear else []  # an empty chunk would end the body

    return transform
