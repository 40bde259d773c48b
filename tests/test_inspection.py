"""Rules inside TLS, through real clients."""

import hashlib
import os
import socket
import struct
import subprocess
import sys
import threading
import time

import pytest

from firewall.reactor import Reactor, Stream
from lab.authority import Authority
from lab.git import git_server
from lab.internet import Reply, Site
from tests.caller import KEY, NEEDS_MITMPROXY
from tests.test_firewall_traffic import WITH_AND_WITHOUT_PROXY
from tests.test_url_rules import TOKEN

pytestmark = NEEDS_MITMPROXY

STATUS = "curl -s -o /dev/null -w '%{http_code} '"
ISSUER = "python3 -c \"import socket, ssl, sys; h = sys.argv[1]; print(ssl.create_default_context().wrap_socket(socket.create_connection((h, 443)), server_hostname=h).getpeercert()['issuer'][0][0][1])\""


def targets(site):
    return [f"{request.method} {request.target}" for request in site.requests]


@WITH_AND_WITHOUT_PROXY
@pytest.mark.parametrize("origin", ["https://a.test", "http://a.test", "https://a.test:8443", "http://a.test:8080"])
def test_only_matching_requests_reach_the_host(root, internet, origin, setup):
    site, tls = internet.site("a.test"), internet.authority.server_context("a.test")
    site.listen(8443, lambda sock: site.speak_http(tls.wrap_socket(sock, server_side=True)))
    site.listen(8080, site.speak_http)
    tries = f"{origin}/docs/a|{origin}/private|-d x {origin}/docs/a|--path-as-is {origin}/docs/../private|-d x {origin}/form"
    script = "; ".join(f"{setup} {STATUS} {each}" for each in tries.split("|"))
    done = root.run(script, f"--allow-urls=GET {origin}/docs/*,POST {origin}/form")
    assert done.stdout == "200 403 403 403 200 "
    assert targets(site) == ["GET /docs/a", "POST /form"] and site.requests[1].body == b"x"
    assert f"(to allow it: --allow-urls 'POST {origin}/docs/a')" in done.stderr


def test_a_wider_rule_does_not_undo_them_and_a_block_still_wins(root, internet):
    site = internet.site("a.test")
    script = (
        f"{STATUS} https://a.test/b; {STATUS} http://a.test/b; {STATUS} http://a.test:443/a; {STATUS} https://a.test/a"
    )
    flags = ("--allow-domains=a.test,a.test:443,a.test:80", "--allow-urls=a.test/a")
    assert root.output(script, *flags) == "403 403 403 200 "
    root.run(script, *flags, "--block-domains=a.test")
    assert targets(site) == ["GET /a"]


def test_a_refused_request_dials_nothing(root, internet):
    site, inside = internet.site("a.test"), internet.site("inside.test", private=True)
    root.run("curl https://a.test/b https://inside.test/a", "--allow-urls=a.test/a,inside.test/a")
    assert (site.connections, inside.connections) == (0, 0)


def test_each_request_of_a_connection_is_judged(root, internet):
    site = internet.site("a.test")
    assert (
        root.output("curl -s " + " ".join(f"https://a.test/{n}" for n in "aba"), "--allow-urls=a.test/a").count("hello")
        == 2
    )
    assert (targets(site), site.connections) == (["GET /a"] * 2, 1)
    assert [(event["request"], event["allowed"]) for event in root.events("network.verdict") if "request" in event] == [
        ("GET /a", True),
        ("GET /b", False),
        ("GET /a", True),
    ]


def test_one_repository_can_be_fetched_and_none_pushed(anyone, internet, tmp_path):
    for name in ("one", "one-more"):
        subprocess.run(f"git init -qb main --bare {tmp_path}/org/{name}.git", shell=True, check=True)
    site = internet.site("forge.test", git_server(tmp_path))
    anyone.make_repository()
    anyone.on_host("git push -q https://forge.test/org/one.git main")
    site.requests.clear()
    script = """
        git clone -q https://forge.test/org/one.git /tmp/one && cat /tmp/one/tracked
        git clone -q https://forge.test/org/one-more.git /tmp/more || echo not cloned
        git push -q https://forge.test/org/one.git main:other || echo not pushed
    """
    done = anyone.run(script, "--allow-urls=READ https://forge.test/org/one.git/*")
    assert done.stdout == "one\nnot cloned\nnot pushed\n"
    assert "remote: sandboxd: refused forge.test:443: no URL rule allows GET" in done.stderr
    assert not any("receive" in target or "more" in target for target in targets(site))


def test_only_hosts_that_need_it_are_opened_and_each_run_has_its_own_authority(root, internet):
    internet.site("a.test"), internet.site("b.test")
    script = f"{ISSUER} a.test; {ISSUER} b.test; cat /run/sandboxd-trust/authority.pem; grep -rl PRIVATE /run || true"
    first, second = (root.output(script, "--allow-urls=a.test/*", "--allow-domains=b.test") for _ in range(2))
    assert first.startswith("sandboxd run authority\nlab CA\n-----BEGIN CERTIFICATE") and first != second
    assert first.endswith("-----END CERTIFICATE-----\n")


def test_the_system_store_trusts_it_under_strict_checks_with_no_variables(alice, internet):
    internet.site("a.test")
    code = """
import socket, ssl
for place in ({}, {"capath": "/etc/ssl/certs"}):
    trust = ssl.create_default_context(**place)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    print(trust.wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test").version())
"""
    script = "env -i $(which python3) - && env -i curl -sS https://a.test"
    assert alice.output(script, "--allow-urls=a.test/*", input=code) == "TLSv1.3\nTLSv1.3\nhello from a.test\n"


def test_a_bundle_of_the_callers_comes_without_the_key_beside_it(root, internet):
    bundle = internet.authority.file.with_name(internet.site("a.test").name + ".pem")
    seen = root.output("cat $PIP_CERT", "--allow-urls=a.test/*", f"--env=PIP_CERT={bundle}")
    assert bundle.read_text().partition("-----BEGIN PRIVATE")[0] in seen and "PRIVATE" not in seen


@pytest.mark.parametrize("fault", ["another name", "another authority"])
def test_a_server_that_cannot_be_trusted_gets_nothing(root, internet, tmp_path, fault):
    site = internet.site("other.test")
    if fault == "another authority":
        site.close()
        site = Site("a.test", site.address, Authority(tmp_path).server_context("a.test"), None)
    internet.zone["a.test"] = [site.address]
    done = root.run(f"{STATUS} https://a.test", "--credential=T@a.test", env={"T": KEY})
    site.close()
    assert (done.stdout, site.connections, site.requests) == ("502 ", 1, [])
    assert "could not reach a.test:443: its TLS failed: Certificate verify failed" in done.stderr


def test_a_client_that_pins_is_told_why_and_works_on_a_host_left_alone(root, internet):
    internet.site("a.test"), internet.site("b.test")
    (root.workspace / "pinned.pem").write_bytes(internet.authority.file.read_bytes())
    script = "curl -s --capath /none --cacert pinned.pem https://a.test https://b.test"
    done = root.run(script, "--allow-urls=a.test/*", "--allow-domains=b.test")
    assert done.stdout == "hello from b.test\n" and "one that pins its own cannot be inspected" in done.stderr


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_credentials_shape_does_not_leave_or_reach_the_record(root, internet, scheme):
    site = internet.site("a.test")
    (root.workspace / "token").write_text(TOKEN)
    script = f"""t=$(cat token); u={scheme}://a.test; head -c 3000000 /dev/zero | cat - token > /tmp/long
        {STATUS} $u/$t; {STATUS} -H "X: $t" $u; {STATUS} -u x:$t $u; {STATUS} -T - $u < /tmp/long; {STATUS} -d fine $u"""
    done = root.run(script, f"--allow-urls={scheme}://a.test/*")
    assert (done.stdout, targets(site)) == ("403 403 403 403 200 ", ["POST /"])
    assert "a GitHub token in its body" in done.stderr and "Made0Up" not in done.stderr + str(root.events())


@pytest.mark.parametrize("credential", [[], ["--credential=T@a.test,writes"]], ids=["plain", "masked"])
def test_large_bodies_go_both_ways_and_replies_stream(root, internet, credential):
    content, first_arrived = os.urandom(30 << 20), threading.Event()

    def drip():
        yield b"first\n"
        yield b"second\n" if first_arrived.wait(20) else b"held back\n"

    site = internet.site("a.test", lambda request: Reply(request.body or drip()))
    (root.workspace / "up").write_bytes(content)
    flags = ("--allow-urls=a.test/*", *credential)
    seen = root.output("curl -sS -T - https://a.test < up | sha256sum", *flags, env={"T": KEY})
    assert seen.split()[0] == hashlib.sha256(content).hexdigest() and site.requests[0].body == content
    assert root.last_run()["network"]["sent"] > len(content)
    with root.running("curl -sN https://a.test", *flags, env={"T": KEY}) as client:
        first_arrived.set()
        assert client.stdout.read() == "second\n"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_body_over_the_limit_is_refused_and_the_firewall_lives(root, internet, scheme):
    site = internet.site("a.test")
    script = f"head -c 300M /dev/zero | curl -s -T - {scheme}://a.test > /dev/null; curl -s -d x {scheme}://a.test"
    done = root.run(script, f"--allow-urls={scheme}://a.test/*")
    assert (done.stdout, targets(site)) == ("hello from a.test\n", ["POST /"]) and "at most 256 MiB" in done.stderr


def in_own_python(caller, code, *flags, **options):
    packages = next(path for path in sys.path if path.endswith("site-packages"))
    mounts = [f"--mount={packages}:/packages", "--env=PYTHONPATH=/packages"]
    return caller.output("python3 -", *mounts, *flags, input=code, **options)


def test_http2_is_judged_stream_by_stream_and_cannot_smuggle(root, internet):
    site = internet.site("a.test")
    code = r"""
import socket, ssl, h2.config, h2.connection, h2.events
trust = ssl.create_default_context(); trust.set_alpn_protocols(["h2"])
sock = trust.wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test")
link = h2.connection.H2Connection(h2.config.H2Configuration(validate_outbound_headers=False)); link.initiate_connection()
asks = [("a.test", "/a", b"GET /b HTTP/1.1\r\nHost: a.test\r\n\r\n"), ("a.test", "/b", b"x"), ("b.test", "/a", b"x"), ("a.test", "/a HTTP/1.1", b"x")]
for number, (host, path, body) in enumerate(asks):
    link.send_headers(2 * number + 1, [(":method", "POST"), (":scheme", "https"), (":authority", host), (":path", path)])
    link.send_data(2 * number + 1, body, end_stream=True)
statuses = {}
while len(statuses) < len(asks):
    sock.sendall(link.data_to_send())
    assert (data := sock.recv(65536))
    statuses |= {e.stream_id: int(dict(e.headers)[b":status"]) for e in link.receive_data(data) if isinstance(e, h2.events.ResponseReceived)}
print(*(statuses[stream] for stream in sorted(statuses)))
"""
    assert in_own_python(root, code, "--allow-urls=a.test/a*") == "200 403 403 403\n"
    assert targets(site) == ["POST /a"] and site.requests[0].body.startswith(b"GET /b")


def test_a_websocket_is_no_read_and_its_messages_are_checked(root, internet):
    from wsproto import ConnectionType, WSConnection, events

    site, tls, heard = internet.site("a.test"), internet.authority.server_context("a.test"), []

    def echo(sock):
        sock, link = tls.wrap_socket(sock, server_side=True), WSConnection(ConnectionType.SERVER)
        while data := sock.recv(65536):
            link.receive_data(data)
            for event in link.events():
                if isinstance(event, events.Request):
                    sock.sendall(link.send(events.AcceptConnection()))
                elif isinstance(event, events.Message):
                    heard.append(event.data)
                    sock.sendall(link.send(events.Message(f"{event.data} {KEY}")))

    site.listen(8443, echo)
    (root.workspace / "token").write_text(TOKEN)
    code = """
import socket, ssl
from wsproto import ConnectionType, WSConnection, events
sock = ssl.create_default_context().wrap_socket(socket.create_connection(("a.test", 8443)), server_hostname="a.test")
link = WSConnection(ConnectionType.CLIENT)
for out in (events.Request("a.test:8443", "/"), events.Message("hello"), events.Message(open("token").read())):
    sock.sendall(link.send(out))
    link.receive_data(sock.recv(65536) or None)
    print(getattr(event := next(link.events()), "data", type(event).__name__))
    if isinstance(event, events.RejectConnection): break
"""
    assert in_own_python(root, code, "--credential=T@a.test:8443", env={"T": KEY}) == "RejectConnection\n"
    seen = in_own_python(root, code, "--credential=T@a.test:8443,writes", env={"T": KEY})
    assert seen == f"AcceptConnection\nhello {'*' * len(KEY)}\nCloseConnection\n" and heard == ["hello"]


def test_rubbish_and_dead_hosts_end_only_their_own_connection(root, internet):
    site = internet.site("a.test")
    internet.zone["down.test"] = ["203.0.113.254"]
    code = r"""
import socket, ssl
for text in (b"\0\1\r\n\r\n", b"GET / HTTP/1.1\r\nHost: a.test\r\nX: \1\r\n\r\n",
             b"POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
             b"CONNECT b.test:443 HTTP/1.1\r\n\r\n", b"GET https://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n"):
    with ssl.create_default_context().wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test") as s:
        s.sendall(text); assert b" 200 " not in s.recv(99)
"""
    script = f"python3 - && {STATUS} https://down.test; {STATUS} https://gone.test; {STATUS} https://a.test"
    done = root.run(script, "--allow-urls=a.test/*,down.test/*,gone.test/*", input=code)
    assert (done.stdout, targets(site)) == ("502 502 200 ", ["GET /"])
    assert "cannot resolve gone.test" in done.stderr and root.last_run()["network"]["refused"] == 4


def test_many_clients_at_once_do_not_mix(root, internet):
    internet.site("a.test", lambda request: Reply(request.target.encode() + b"\n"))
    seen = root.output("curl -sSZ --parallel-immediate 'https://a.test/[1-400]' 2>/dev/null", "--allow-urls=a.test/*")
    assert sorted(seen.split()) == sorted(f"/{number}" for number in range(1, 401))


def test_a_run_that_needs_no_inspection_never_loads_mitmproxy(root, internet, operate):
    daemon = operate({}, root)
    internet.site("a.test")

    def loaded():
        return any(
            "mitmproxy" in each.path or "aioquic" in each.path
            for process in daemon.settled_processes()
            for each in process.memory_maps()
        )

    with root.running("curl -s https://a.test; cat", "--allow-domains=a.test,python"):
        assert not loaded()
    with root.running("curl -s https://a.test; cat", "--allow-urls=a.test/*"):
        assert loaded()


def test_a_private_daemon_inspects_too(root, internet, tmp_path):
    internet.site("a.test")
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    assert root.output(f"{STATUS} https://a.test/a; {STATUS} https://a.test/b", "--allow-urls=a.test/a") == "200 403 "


def answering(internet, *pieces, reset=False):
    """A server on port 8443 that says just this to one request."""
    tls = internet.authority.server_context("a.test")

    def serve(sock):
        with tls.wrap_socket(sock, server_side=True) as sock:
            sock.recv(65536)
            for piece in pieces:
                sock.sendall(piece)
            if reset:
                time.sleep(0.3)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                sock.unwrap()

    internet.site("a.test").listen(8443, serve)


OK = b"HTTP/1.1 200 OK\r\n"
UNUSUAL_REPLIES = {
    "early hints": (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n", b"\r\n" + OK + b"Content-Length: 2\r\n\r\nhi"),
    "continue": (b"HTTP/1.1 100 Continue\r\n\r\n" * 2, OK + b"Content-Length: 2\r\n\r\nhi"),
    "trailers": (OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nServer-Timing: a\r\n\r\n",),
}


@pytest.mark.parametrize("reply", UNUSUAL_REPLIES)
def test_a_reply_that_is_unusual_but_valid_arrives(root, internet, reply):
    answering(internet, *UNUSUAL_REPLIES[reply])
    assert root.output("curl -sSm9 https://a.test:8443", "--credential=T@a.test:8443", env={"T": KEY}) == "hi"


@pytest.mark.parametrize(("reset", "seen"), [(False, "whole\n"), (True, "cut\n")])
def test_a_reply_that_ends_with_its_connection_is_told_from_one_cut_short(root, internet, reset, seen):
    answering(internet, OK + b"\r\nhi", reset=reset)
    code = r"""
import socket, ssl
trust = ssl.create_default_context(); trust.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
s = trust.wrap_socket(socket.create_connection(("a.test", 8443)), server_hostname="a.test", suppress_ragged_eofs=False)
s.sendall(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
try: print(s.makefile().read().endswith("hi") and "whole")
except OSError: print("cut")
"""
    assert root.python(code, "--allow-urls=a.test:8443/*") == seen


def test_a_websocket_is_not_compressed_and_its_last_words_are_masked(root, internet):
    said = b"\x03\xf0bad key " + KEY.encode()
    head = b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
    answering(internet, head, b"\x89%c%b" % (len(said), said), b"\x88%c%b" % (len(said), said))
    ask = "curl -s -H 'Upgrade: websocket' -H 'Sec-WebSocket-Extensions: permessage-deflate' https://a.test"
    code = r"""
import socket, ssl
s = ssl.create_default_context().wrap_socket(socket.create_connection(("a.test", 8443)), server_hostname="a.test")
s.sendall(b"GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\r\n")
print(s.makefile("rb").read())
"""
    seen = root.python(code, "--credential=T@a.test:8443,writes", env={"T": KEY})
    assert seen.count("bad key ***") == 2 and "canary" not in seen
    site = internet.site("a.test")
    root.output(ask, "--allow-urls=a.test/*")
    assert "Sec-WebSocket-Extensions" not in site.requests[0].headers


def test_a_head_that_never_ends_is_not_held(root, internet):
    internet.site("a.test")
    code = r"""
import socket, ssl
s = ssl.create_default_context().wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test")
s.sendall(b"GET / HTTP/1.1\r\n" + b"a:\r\n" * (10 << 20))
"""
    assert "1 MiB outside any body" in root.run("python3 -", "--allow-urls=a.test/*", input=code).stderr


def test_requests_count_as_held_until_they_are_answered(root, internet):
    site, tls, over = internet.site("a.test"), internet.authority.server_context("a.test"), threading.Event()
    site.listen(8443, lambda sock: (tls.wrap_socket(sock, server_side=True), over.wait(60)))
    code = r"""
import socket, ssl
held = []
for number in range(6):
    held.append(s := ssl.create_default_context().wrap_socket(socket.create_connection(("a.test", 8443)), server_hostname="a.test"))
    s.sendall(b"PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: %d\r\n\r\n" % (100 << 20) + bytes(100 << 20))
    print(number, end="")
"""
    done = root.run("python3 -", "--allow-urls=a.test:8443/*", input=code)
    over.set()
    assert done.stdout == "01234" and "512 MiB in all" in done.stderr


def test_an_http2_client_that_reads_slowly_slows_the_server(root, internet):
    sent = []
    internet.site(
        "a.test",
        lambda request: Reply(
            b"%d" % len(sent) if request.target == "/sent" else (sent.append(1) or bytes(1 << 20) for _ in range(100))
        ),
    )
    code = r"""
import socket, ssl, time, urllib.request, h2.connection, h2.events
trust = ssl.create_default_context(); trust.set_alpn_protocols(["h2"])
sock = trust.wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test")
link = h2.connection.H2Connection(); link.initiate_connection()
link.send_headers(1, [(":method", "GET"), (":scheme", "https"), (":authority", "a.test"), (":path", "/")], end_stream=True)
sock.sendall(link.data_to_send()); time.sleep(2)
print(int(urllib.request.urlopen("https://a.test/sent").read()) < 70)
link.increment_flow_control_window(1 << 30); link.increment_flow_control_window(1 << 30, 1)
size = 0
while size < 100 << 20:
    sock.sendall(link.data_to_send())
    assert (data := sock.recv(65536))
    size += sum(len(e.data) for e in link.receive_data(data) if isinstance(e, h2.events.DataReceived))
"""
    assert in_own_python(root, code, "--allow-urls=a.test/*") == "True\n"


def test_an_international_name_is_inspected(root, internet):
    internet.site("xn--bcher-kva.test")
    assert "hello" in root.output("curl -sS https://xn--bcher-kva.test", "--allow-urls=xn--bcher-kva.test/*")


def test_a_reader_is_woken_once_when_its_server_is_hung_up_on():
    """A session wakes a server's reader after each write, and that write may have closed the connection."""
    reactor, (ours, theirs), woken = Reactor(), socket.socketpair(), []

    async def read():
        with pytest.raises(OSError, match="cancel"):
            await stream.readable()
        woken.append(True)

    with theirs:
        stream = Stream(reactor, ours)
        reactor.spawn(read())
        reactor._run_ready()
        stream.close()
        stream.wake_reader()
        reactor.close()
    assert woken == [True]
