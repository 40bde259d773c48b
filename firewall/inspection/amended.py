"""Where mitmproxy's layers fall short: what they do not implement, do not bound, or would pass on unmasked."""

import encodings.punycode  # noqa: F401  an xn-- name would import it after privileges are gone
import re
from contextlib import suppress

import h11
from h11._readers import ChunkedReader
from h11._receivebuffer import ReceiveBuffer
from mitmproxy import http
from mitmproxy.proxy import commands, events, layer, layers
from mitmproxy.proxy.layers.http import _hooks, _http1
from mitmproxy.proxy.layers.http._events import ErrorCode, ResponseData, ResponseProtocolError
from mitmproxy.proxy.layers.http._http2 import Http2Server
from OpenSSL import SSL

from firewall.masking import Secrets

MAX_UNPARSED_BYTES = 1 << 20

_INTERIM = re.compile(rb"(?s)HTTP/1\.[01] 1(?!01)[0-9]{2}.*?\n\r?\n")


class Http(layers.HttpLayer):
    secrets: Secrets | None = None

    def event_to_child(self, child: layer.Layer, event: events.Event) -> layer.CommandGenerator[None]:
        if self.secrets:
            # mitmproxy's error pages quote what a server sent, and could cut a secret in two.
            if isinstance(event, ResponseProtocolError) and event.code != ErrorCode.CONNECT_FAILED:
                event.message = "the exchange with the server broke off or was not valid HTTP"
            # A whole WebSocket frame: no hook sees a ping, or the reason for closing.
            elif isinstance(event, ResponseData) and isinstance(child, _Http1Server) and child.is_upgraded:
                event.data = self.secrets.mask(event.data)
        yield from super().event_to_child(child, event)

    def backlog(self) -> int:
        """How much of its replies an HTTP/2 client has yet to make room for."""
        client = self.connections.get(self.context.client)
        if not isinstance(client, Http2Server):
            return 0
        return sum(len(piece.data) for pieces in client.h2_conn.stream_buffers.values() for piece in pieces)


class ClientTls(layers.ClientTLSLayer):
    is_cut_short = False

    def send_close(self, command: commands.CloseConnection) -> layer.CommandGenerator[None]:
        """Without TLS's own goodbye, a client takes a reply of no stated length to be incomplete."""
        if self.conn.tls_established and not self.is_cut_short:
            with suppress(SSL.Error):
                self.tls.shutdown()
            yield from self.tls_interact()
        yield from super().send_close(command)


class _Bounded(_http1.Http1Connection):
    def _handle_event(self, event: events.Event) -> layer.CommandGenerator[None]:
        yield from super()._handle_event(event)
        if len(self.buf) > MAX_UNPARSED_BYTES:
            raise ValueError(f"its exchange has over {MAX_UNPARSED_BYTES >> 20} MiB outside any body")


class _Http1Server(_Bounded, _http1.Http1Server):
    @property
    def is_upgraded(self) -> bool:
        return self.state == self.passthrough


class _Http1Client(_Bounded, _http1.Http1Client):
    def read_headers(self, event: events.ConnectionEvent) -> layer.CommandGenerator[None]:
        """mitmproxy would take a 100 or a 103 for the reply itself."""
        while interim := _INTERIM.match(self.buf._data):
            self.buf.maybe_extract_at_most(interim.end())
        yield from super().read_headers(event)


class _WithoutTrailers(ChunkedReader):
    def __call__(self, buf: ReceiveBuffer) -> h11.Data | h11.EndOfMessage | None:
        event = super().__call__(buf)
        return h11.EndOfMessage() if isinstance(event, h11.EndOfMessage) else event


# mitmproxy makes these itself, by name.
vars(layers.http).update(Http1Server=_Http1Server, Http1Client=_Http1Client)
vars(_http1).update(ChunkedReader=_WithoutTrailers)
# The driver acts on a hook before it lets the layer go on, so the layer need not be parked and woken through all the
# others. That of a request's head still parks it, so all heads in one read are counted before any body is released.
for _hook in (_hooks.HttpRequestHook, _hooks.HttpResponseHeadersHook, _hooks.HttpResponseHook):
    _hook.blocking = False
# A debugging aid, which checks the Python types of a message's fields and takes an eighth of a request's time.
http.MessageData.__post_init__ = lambda _: None  # type: ignore[method-assign]
