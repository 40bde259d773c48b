"""The lab's DNS and web sites. Each remembers what reached it, so a test can show that nothing did."""

import itertools
import socket
import socketserver
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from lab.authority import Authority
from lab.places import DNS_ADDRESS, IPV6_PREFIX, PRIVATE_PREFIX, PUBLIC_PREFIX


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes


@dataclass
class Reply:
    """A body that is not bytes is sent chunk by chunk, as it is produced."""

    body: bytes | Iterable[bytes] = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


Responder = Callable[[Request], Reply]


def files(directory: Path) -> Responder:
    def respond(request: Request) -> Reply:
        path = directory / unquote(request.target.partition("?")[0]).lstrip("/")
        if path.is_dir():
            return Reply((path / "index.html").read_bytes(), headers={"Content-Type": "text/html"})
        return Reply(path.read_bytes()) if path.exists() else Reply(status=404)

    return respond


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], handle: Callable[..., object]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, handle)

    def handle_error(self, *_: object) -> None:
        pass  # clients hang up on purpose here


class Site:
    """One name at an address of its own, on ports 80 and 443."""

    def __init__(self, name: str, address: str, tls: ssl.SSLContext, respond: Responder | None) -> None:
        self.name, self.address = name, address
        self.respond = respond or (lambda request: Reply(f"hello from {name}\n".encode()))
        self.connections = 0
        self.requests: list[Request] = []
        self._servers: list[_Server] = []
        self.listen(80, self.speak_http)
        self.listen(443, lambda sock: self.speak_http(tls.wrap_socket(sock, server_side=True)))

    def listen(self, port: int, serve: Callable[[socket.socket], object]) -> None:
        def handle(sock: socket.socket, *_: object) -> None:
            self.connections += 1
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            serve(sock)

        self._servers.append(server := _Server((self.address, port), handle))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def speak_http(self, sock: socket.socket) -> None:
        with sock:
            _Handler(sock, ("", 0), self)

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def exchange(self) -> None:
        request = Request(self.command, self.path, self.headers, self._read_body())
        self.server.requests.append(request)
        reply = self.server.respond(request)
        self.send_response(reply.status)
        is_whole = isinstance(reply.body, bytes)
        framing = {"Content-Length": str(len(reply.body))} if is_whole else {"Transfer-Encoding": "chunked"}
        for name, value in (reply.headers | framing).items():
            self.send_header(name, value)
        self.end_headers()
        if is_whole:
            self.wfile.write(b"" if self.command == "HEAD" else reply.body)
            return
        for chunk in itertools.chain(filter(None, reply.body), [b""]):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = exchange

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_: object) -> None:
        pass


class NameServer:
    def __init__(self, address: str) -> None:
        self.address = address
        self.zone: dict[str, list[str]] = {}  # a name also stands for its subdomains
        self.aliases: dict[str, str] = {}  # CNAME records
        self.queries: list[str] = []
        self._server = socketserver.UDPServer((address, 53), self._answer)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, datagram: tuple[bytes, socket.socket], sender: tuple[str, int], _: object) -> None:
        packet, sock = datagram
        query = dns.message.from_wire(packet)
        question, reply = query.question[0], dns.message.make_response(query, recursion_available=True)
        name, kind = question.name.to_text(omit_final_dot=True), dns.rdatatype.to_text(question.rdtype)
        self.queries.append(name)
        while name in self.aliases:
            reply.answer.append(dns.rrset.from_text(f"{name}.", 1, "IN", "CNAME", f"{self.aliases[name]}."))
            name = self.aliases[name]
        addresses = self.zone.get(name) or self.zone.get(name.partition(".")[2])
        if not addresses:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif wanted := [address for address in addresses if kind == ("AAAA" if ":" in address else "A")]:
            reply.answer.append(dns.rrset.from_text(f"{name}.", 1, "IN", kind, *wanted))
        sock.sendto(reply.to_wire(want_shuffle=False), sender)


class Internet:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self.authority = Authority(directory)
        names = NameServer(DNS_ADDRESS)
        self.zone, self.aliases, self.queries = names.zone, names.aliases, names.queries
        self._sites: list[Site] = []
        self._numbers = itertools.cycle(range(10, 250))

    def site(self, name: str, respond: Responder | None = None, private: bool = False) -> Site:
        return self._site_at(f"{PRIVATE_PREFIX if private else PUBLIC_PREFIX}{next(self._numbers)}", name, respond)

    def ipv6_site(self, name: str, respond: Responder | None = None) -> Site:
        address = f"{IPV6_PREFIX}{next(self._numbers)}"
        subprocess.run(["ip", "address", "replace", address, "dev", "lo", "nodad"], check=True)
        return self._site_at(address, name, respond)

    def _site_at(self, address: str, name: str, respond: Responder | None) -> Site:
        self.zone[name] = [address]
        self._sites.append(site := Site(name, address, self.authority.server_context(name), respond))
        return site

    def trust_variables(self) -> dict[str, str]:
        names = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT")
        return dict.fromkeys(names, str(self.authority.file))

    def reset(self) -> None:
        while self._sites:
            self._sites.pop().close()
        self.zone.clear()
        self.aliases.clear()
        self.queries.clear()
