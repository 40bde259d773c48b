"""What the firewall allows arrives whole."""

import hashlib
import random
import socket
import struct

import pytest

from lab.internet import Reply, files
from tests.caller import eventually

ALLOW = ("--allow-domains", "listed.test")
WITH_AND_WITHOUT_PROXY = pytest.mark.parametrize(
    "setup", ["", "unset HTTP_PROXY HTTPS_PROXY http_proxy https_proxy;"], ids=["proxy", "direct"]
)


@WITH_AND_WITHOUT_PROXY
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("framing", ["", "-H 'Transfer-Encoding: chunked'"], ids=["sized", "chunked"])
def test_large_bodies_go_both_ways(root, internet, setup, scheme, framing):
    data = random.Random(2).randbytes(20_000_000)
    internet.site("listed.test", lambda request: Reply([request.body] if framing else request.body))
    script = f"{setup} curl -sS {framing} --data-binary @- {scheme}://listed.test | sha256sum"
    assert root.run(script, *ALLOW, input=data, text=False).stdout[:64].decode() == hashlib.sha256(data).hexdigest()
    [closed] = root.events("network.closed")
    assert len(data) < closed["sent"] < len(data) * 1.01 and len(data) < closed["received"] < len(data) * 1.01


@WITH_AND_WITHOUT_PROXY
def test_git_clones(anyone, internet, setup):
    anyone.on_host(
        "cd ..; git init -q made; cd made; echo hi > file; git add .;"
        "git -c user.name=T -c user.email=t@example.test commit -qm m; git update-server-info"
    )
    internet.site("listed.test", files(anyone.top / "made"))
    anyone.output(f"{setup} git clone -q https://listed.test/.git clone", *ALLOW)
    assert anyone.on_host("git -C clone show HEAD:file") == "hi\n"


def test_a_raw_tunnel_carries_a_greeting_and_a_half_close(root, internet):
    def serve(sock):
        sock.sendall(b"hello ")
        sock.sendall(sock.makefile("rb").read().upper())

    internet.site("listed.test").listen(2222, serve)
    code = """
import socket
s = socket.create_connection(("listed.test", 2222))
greeting = s.recv(6); s.sendall(b"done"); s.shutdown(socket.SHUT_WR)
print((greeting + s.makefile("rb").read()).decode())
"""
    assert root.python(code, "--allow-domains", "listed.test:2222") == "hello DONE\n"


def test_a_websocket_upgrade_becomes_a_tunnel(root, internet):
    def serve(sock):
        while not sock.recv(1000).endswith(b"\r\n\r\n"):
            pass
        sock.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\nfirst ")
        sock.sendall(sock.recv(10))

    internet.site("listed.test").listen(8080, serve)
    code = """
import os, socket
s = socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2])))
s.sendall(b"GET http://listed.test:8080/ HTTP/1.1\\r\\nHost: listed.test\\r\\nUpgrade: websocket\\r\\nConnection: upgrade\\r\\n\\r\\n")
reply = s.makefile("rb")
while reply.readline().strip(): pass
s.sendall(b"second"); print(reply.read().decode())
"""
    assert root.python(code, "--allow-domains", "listed.test:8080") == "first second\n"


def test_many_connections_at_once_do_not_mix(root, internet):
    internet.site("listed.test", lambda request: Reply(request.target.encode() * 20_000))
    code = """
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen
import ssl
trust = ssl.create_default_context()
def fetch(n):
    return urlopen(f"https://listed.test/{n}", context=trust).read() == f"/{n}".encode() * 20_000
print(sum(ThreadPoolExecutor(50).map(fetch, range(200))))
"""
    assert root.python(code, *ALLOW) == "200\n"


@WITH_AND_WITHOUT_PROXY
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_host_that_is_down_is_told_from_one_that_is_refused(root, internet, setup, scheme):
    internet.zone["down.test"] = ["203.0.113.254"]
    script = f"{setup} curl -sf {scheme}://down.test || curl -sf {scheme}://unknown.test"
    done = root.run(script, "--allow-domains", "down.test,unknown.test")
    assert done.returncode != 0 and "sandboxd: refused" not in done.stderr
    assert "Connection refused" in done.stderr and "cannot resolve unknown.test" in done.stderr


def test_rubbish_does_not_stop_the_firewall(root, internet):
    internet.site("listed.test")
    code = """
import os, random, socket, urllib.request
proxy = ("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2]))
seeds = [b"CONNECT listed.test:443 HTTP/1.1\\r\\n\\r\\n\\x16\\3\\1\\0\\5\\1\\0\\0\\1x", b"ab\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\1a\\4test\\0\\0\\1\\0\\1",
         b"POST http://listed.test/ HTTP/1.1\\r\\nHost: listed.test\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n1\\r\\nx\\r\\n0\\r\\n\\r\\n"]
random.seed(3)
for _ in range(400):
    data = bytearray(random.choice(seeds))
    for _ in range(random.randrange(3)):
        data[random.randrange(len(data))] = random.randrange(256)
    socket.socket(type=socket.SOCK_DGRAM).sendto(data, ("198.18.0.1", 53))
    for address in (proxy, ("listed.test", 80), ("listed.test", 443), ("198.18.0.9", 53)):
        with socket.create_connection(address) as s:
            s.sendall(data)
print(urllib.request.urlopen("https://listed.test").read().decode(), end="")
"""
    assert root.python(code, *ALLOW) == "hello from listed.test\n"


def test_a_reset_arrives_as_a_reset(root, internet):
    def serve(sock):
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()

    internet.site("listed.test").listen(2222, serve)
    code = "import socket; s = socket.create_connection(('listed.test', 2222)); s.send(b'x'); s.recv(1)"
    assert "ConnectionResetError" in root.run("python3 -", "--allow-domains", "listed.test:2222", input=code).stderr


def test_a_reply_that_comes_before_the_upload_ends_is_not_lost(root, internet):
    def serve(sock):
        sock.sendall(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")
        while sock.recv(1 << 20):
            pass

    internet.site("listed.test").listen(8080, serve)
    code = """
import urllib.request, urllib.error
try: urllib.request.urlopen("http://listed.test:8080", bytes(20_000_000))
except urllib.error.HTTPError as error: print(error.code)
"""
    assert root.python(code, "--allow-domains", "listed.test:8080") == "401\n"


def test_a_client_that_gives_up_frees_its_connection(root, internet):
    internet.site("listed.test").listen(8080, lambda sock: sock.makefile("rb").read())
    with root.running("curl -sm 0.3 http://listed.test:8080; echo gone; read x", "--allow-domains", "listed.test:8080"):
        assert eventually(lambda: root.events("network.closed"), seconds=3)
