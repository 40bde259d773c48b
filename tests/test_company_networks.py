"""Services on the host, and an upstream proxy."""

import socket
import threading

import pytest

from firewall.names import Destination
from firewall.upstream_proxy import UpstreamProxy
from tests.caller import KEY


@pytest.mark.parametrize("host_address", ["127.0.0.1", "::1"])
def test_only_the_named_ports_of_the_host_are_open(anyone, host_address):
    family = socket.AF_INET6 if ":" in host_address else socket.AF_INET
    with (
        socket.create_server((host_address, 47010), family=family) as service,
        socket.create_server(("127.0.0.1", 47011)) as other,
    ):

        def greet():
            for _ in range(2):
                with service.accept()[0] as client:
                    client.sendall(b"hello")

        threading.Thread(target=greet, daemon=True).start()
        code = """
import socket
print(*(socket.create_connection((name, 47010)).recv(9) for name in ("127.0.0.1", "::1")), socket.socket().connect_ex(("localhost", 47011)))
"""
        assert anyone.python(code, "--allow-host-ports=47010") == "b'hello' b'hello' 111\n"
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert [(event["via"], event["port"]) for event in anyone.events("network.verdict")] == [("host-port", 47010)] * 2


def test_settings_that_would_undo_a_guard_are_refused(root):
    flags = ("--llm=openai=http://localhost:47012", "--allow-host-ports=47012")
    assert "past the LLM proxy" in root.run("true", *flags, env={"OPENAI_API_KEY": KEY}).stderr
    (root.workspace / "p.yaml").write_text("network:\n  upstream-proxy: http://u:hunter2@proxy.test")
    assert "an agent may read this file" in root.run("true", "--policy=p.yaml").stderr
    assert "sandboxd uses that port" in root.run("true", "--allow-host-ports=61002").stderr


@pytest.mark.parametrize(
    ("entry", "direct", "proxied"),
    [
        ("corp.test", "corp.test a.corp.test", "notcorp.test"),
        (".Corp.test", "a.corp.test", "corp.test.evil.test"),
        ("corp.test:443", "corp.test", "other.test"),
        ("corp.test:8080", "localhost 127.0.0.1", "corp.test"),
        ("10.0.0.0/8", "10.1.2.3", "203.0.113.5 a.test"),
        ("*", "a.test 203.0.113.5", ""),
    ],
)
def test_no_proxy(entry, direct, proxied):
    proxy = UpstreamProxy.parse("proxy.test:3128", [entry])
    assert [host for host in f"{direct} {proxied}".split() if proxy.carries(Destination(host, 443))] == proxied.split()


@pytest.mark.parametrize("url", ["socks5://u:hunter2@proxy.test", "http://u:hunter2/x@proxy.test"])
def test_a_proxy_that_cannot_be_used_is_refused_without_quoting_its_password(root, url):
    for done in (root.run("true", f"--upstream-proxy={url}"), root.run("true", env={"HTTPS_PROXY": url})):
        assert (done.returncode, "http(s)://" in done.stderr, "hunter2" in done.stderr) == (125, True, False)
