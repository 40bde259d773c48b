"""Promise 2: every packet meets the firewall, and no host socket or process is reachable."""

import os
import socket

import pytest

from lab.places import DNS_ADDRESS

ALLOW = ("--allow-domains", "listed.test")
BOTH_MODES = pytest.mark.parametrize(
    "curl", ["curl -sS -m 10", "curl -sS -m 10 --noproxy '*'"], ids=["proxy", "direct"]
)


def refusals(caller):
    return [(event["host"], event["reason"]) for event in caller.events("network.verdict") if not event["allowed"]]


@BOTH_MODES
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_only_listed_hosts_are_reached(anyone, internet, curl, scheme):
    _, unlisted = internet.site("listed.test"), internet.site("unlisted.test")
    script = f"{curl} {scheme}://www.listed.test; {curl} -f {scheme}://unlisted.test; {curl} -fk {scheme}://{unlisted.address}"
    done = anyone.run(script, *ALLOW)
    assert (done.stdout, unlisted.connections) == ("hello from listed.test\n", 0)
    assert "unlisted.test" not in internet.queries
    assert "(to allow it: --allow-domains unlisted.test)" in done.stderr
    assert refusals(anyone)[-1] == (unlisted.address, "no rule allows it")


@BOTH_MODES
def test_no_rule_no_traffic_and_blocks_win(root, internet, curl):
    site = internet.site("listed.test")
    assert root.run(f"{curl} -f https://listed.test").returncode != 0
    assert root.run(f"{curl} -f https://a.listed.test", *ALLOW, "--block-domains", "a.listed.test").returncode != 0
    assert site.connections == 0
    assert root.run(f"{curl} -f https://b.listed.test", *ALLOW, "--block-domains", "a.listed.test").returncode == 0


@pytest.mark.parametrize("curl", ["curl -sS -m 10 -p -x $HTTP_PROXY", "curl -sS -m 10 --noproxy '*'"])
def test_another_port_needs_a_rule_of_its_own(root, internet, curl):
    site = internet.site("listed.test")
    site.listen(5432, site.speak_http)
    refused = root.run(f"{curl} -f http://listed.test:5432", *ALLOW)
    assert (site.connections, "--allow-domains listed.test:5432" in refused.stderr) == (0, True)
    script = f"{curl} http://listed.test:5432; {curl} -f https://listed.test"
    assert root.run(script, "--allow-domains", "listed.test:5432").stdout == "hello from listed.test\n"
    assert site.connections == 1


@BOTH_MODES
def test_the_server_name_must_be_the_allowed_one(root, internet, curl):
    site = internet.site("listed.test")
    done = root.run(f"{curl} -k --connect-to other.test:443:listed.test:443 https://other.test", *ALLOW)
    assert (done.returncode, site.connections) == (35, 0)
    assert refusals(root) == [("listed.test", "its TLS server name names another host, other.test")]
    assert root.run(f"{curl} -k --connect-to 10.99.0.9:443:listed.test:443 https://10.99.0.9", *ALLOW).returncode == 35
    assert root.run(f"{curl} -f http://listed.test:443", *ALLOW).returncode != 0
    assert site.connections == 0


@pytest.mark.parametrize(
    "opening",
    [
        "s = socket.create_connection(('listed.test', 80)); base = ''",
        "s = socket.create_connection(proxy); base = 'http://listed.test'",
        "s = socket.create_connection(proxy); base = ''; s.sendall(b'CONNECT listed.test:80 HTTP/1.1\\r\\n\\r\\n')",
    ],
    ids=["transparent", "proxy", "connect"],
)
def test_each_request_on_a_kept_alive_connection_is_checked(root, internet, opening):
    site = internet.site("listed.test")
    code = f"""
import os, socket
proxy = ("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2]))
{opening}
for path, host in (("/1", "listed.test"), ("/2", "LISTED.test."), ("/3", "other.test"), ("/4", "listed.test")):
    s.sendall(f"GET {{base}}{{path}} HTTP/1.1\\r\\nHost: {{host}}\\r\\n\\r\\n".encode())
print(s.makefile().read())
"""
    assert "403 Forbidden" in root.python(code, *ALLOW)
    assert ([request.target for request in site.requests], site.connections) == (["/1", "/2"], 1)


def test_a_request_cannot_be_smuggled_or_upgraded_past_the_check(root, internet):
    site = internet.site("listed.test")
    smuggle = (
        "POST / HTTP/1.1\\r\\nHost: listed.test\\r\\nContent-Length: 4\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n"
    )
    code = (
        f"import socket; s = socket.create_connection(('listed.test', 80)); s.sendall(b'{smuggle}'); print(s.recv(99))"
    )
    assert ("400 Bad Request" in root.python(code, *ALLOW), site.connections) == (True, 0)
    root.output("curl -sf --http2 http://listed.test", *ALLOW)
    root.output("curl -sf -H 'Upgrade: h2c' -H 'Upgrade: websocket' http://listed.test", *ALLOW)
    assert [request.headers["Upgrade"] for request in site.requests] == [None, None]


@BOTH_MODES
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_allowed_name_cannot_lead_to_a_private_address(root, internet, curl, scheme):
    site = internet.site("listed.test", private=True)
    refused = root.run(f"{curl} -f {scheme}://listed.test", *ALLOW)
    assert (site.connections, f"--allow-addresses {site.address}" in refused.stderr) == (0, True)
    assert "hello" in root.output(f"{curl} {scheme}://listed.test", *ALLOW, "--allow-addresses", "10.99.0.0/24")


def test_of_several_addresses_only_those_that_passed_are_dialled(root, internet):
    inside, outside = internet.site("inside.test", private=True), internet.site("listed.test")
    internet.zone["listed.test"] = [inside.address, "203.0.113.254", outside.address]
    assert root.output("curl -s http://listed.test", *ALLOW, "--dns-servers", DNS_ADDRESS) == "hello from listed.test\n"
    assert inside.connections == 0


def test_no_lookup_leaves_by_any_server_or_transport(root, internet):
    internet.site("listed.test")
    code = f"""
import socket
def query(name, kind):
    return b"ab\\1\\0\\0\\1" + bytes(6) + b"".join(bytes([len(p)]) + p for p in name.split(b".")) + bytes([0, 0, kind, 0, 1])
for name, kind in ((b"listed.test", 1), (b"secret.listed.test", 16), (b"secret.evil.test", 1)):
    udp = socket.socket(type=socket.SOCK_DGRAM); udp.connect(("{DNS_ADDRESS}", 53)); udp.send(query(name, kind))
    tcp = socket.create_connection(("{DNS_ADDRESS}", 53)); tcp.sendall(len(query(name, kind)).to_bytes(2, "big") + query(name, kind))
    for reply in (udp.recv(512), tcp.recv(512)[2:]):
        print(f"rcode{{reply[3] & 15}},answers{{reply[7]}}")
"""
    assert (
        root.python(code, *ALLOW).split() == ["rcode0,answers1"] * 2 + ["rcode0,answers0"] * 2 + ["rcode3,answers0"] * 2
    )
    assert internet.queries == []


def test_a_provider_is_reachable_only_through_the_llm_proxy(root, internet):
    provider = internet.site("api.anthropic.com")
    internet.site("docs.anthropic.com")
    script = (
        "curl -s https://docs.anthropic.com https://api.anthropic.com; curl -s --noproxy '*' https://api.anthropic.com"
    )
    done = root.run(script, "--allow-domains", "anthropic.com,api.anthropic.com:443")
    assert (done.stdout, provider.connections) == ("hello from docs.anthropic.com\n", 0)
    assert "--llm anthropic" in done.stderr


def test_no_host_socket_is_reachable(anyone, public, daemon):
    os.chown(public, anyone.uid, anyone.uid)
    paths = [public / "s", anyone.workspace / "s"]
    addresses = [*map(str, paths), "\0lab-abstract", ("127.0.0.1", 47001)]
    listeners = [socket.socket(socket.AF_INET if isinstance(a, tuple) else socket.AF_UNIX) for a in addresses]
    listeners.append(datagrams := socket.socket(type=socket.SOCK_DGRAM))
    for listener, address in zip(listeners, addresses, strict=False):
        listener.bind(address)
        listener.listen()
    datagrams.bind((DNS_ADDRESS, 47002))
    for path in paths:
        path.chmod(0o777)
    code = f"""
import socket
own = socket.create_server(("127.0.0.1", 47003)), socket.create_server("/tmp/own", family=socket.AF_UNIX)
for address in {[*addresses, "/data/s", str(daemon.socket), ("127.0.0.1", 47003), "/tmp/own"]!r}:
    family = socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX
    if socket.socket(family).connect_ex(address) == 0:
        print(address)
socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("{DNS_ADDRESS}", 47002))
"""
    assert anyone.python(code, "--mount", f"{public}:/data") == "('127.0.0.1', 47003)\n/tmp/own\n"
    for listener in listeners:
        listener.setblocking(False)
        with listener, pytest.raises(BlockingIOError):
            listener.recv(1) if listener is datagrams else listener.accept()


def test_no_host_process_is_visible_and_the_jail_has_no_privileges(anyone):
    script = "echo /proc/[0-9]*; grep -E '^(Cap|NoNewPrivs|Seccomp:|Groups)' /proc/self/status; id -u"
    processes, *status, uid = anyone.output(script).splitlines()
    fields = dict(line.replace("\t", "").strip().split(":") for line in status)
    assert len(processes.split()) == 2
    assert {value for name, value in fields.items() if name.startswith("Cap")} == {"0" * 16}
    assert (fields["NoNewPrivs"], fields["Seccomp"], fields["Groups"]) == ("1", "2", "")
    assert 70_000 <= int(uid) < 100_000


def test_the_system_call_filter(root):
    code = """
import ctypes, errno, os, socket, termios
libc = ctypes.CDLL(None, use_errno=True)
keyctl = {"x86_64": 250, "aarch64": 219}[os.uname().machine]
master, terminal = os.openpty()
attempts = {
    "user namespace": lambda: libc.unshare(0x10000000),
    "clone3": lambda: libc.syscall(435, 0, 0),
    "keyring": lambda: libc.syscall(keyctl, 0, -3, 0),
    "io_uring": lambda: libc.syscall(425, 1, ctypes.create_string_buffer(120)),
    "injection": lambda: libc.ioctl(-1, ctypes.c_ulong(termios.TIOCSTI | 1 << 32), b"x"),
    "vsock": lambda: libc.socket(socket.AF_VSOCK, socket.SOCK_STREAM, 0),
    "packet": lambda: libc.socket(socket.AF_PACKET, socket.SOCK_RAW, 0),
    "netlink": lambda: libc.socket(socket.AF_NETLINK, socket.SOCK_RAW, 0),
}
for attempt in attempts.values():
    print("works" if attempt() >= 0 else errno.errorcode[ctypes.get_errno()])
"""
    assert root.python(code).split() == "EPERM ENOSYS EPERM EPERM EPERM EAFNOSUPPORT EAFNOSUPPORT works".split()


def test_each_process_of_a_run_has_a_uid_of_its_own(root, daemon):
    with root.running("echo ready; read x", "--llm", "openai", env={"OPENAI_API_KEY": "sk-made-up"}):
        services = [p for p in daemon.settled_processes() if p.name() in ("sandboxd-fw", "sandboxd-llm")]
        uids = [process.uids().real for process in services]
        statuses = [open(f"/proc/{process.pid}/status").read() for process in services]  # noqa: SIM115
    assert len(set(uids)) == len(uids) >= 2 and min(uids) >= 70_000
    assert all("Seccomp:\t2" in status and f"CapEff:\t{'0' * 16}" in status for status in statuses)
