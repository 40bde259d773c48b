"""The peers, each set up as its own documentation suggests."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from bench.setting import Setting
from lab.docker import engine, make_image
from lab.places import CHECKOUT

BUBBLEWRAP = "bwrap --ro-bind / / --dev /dev --proc /proc --unshare-all --die-with-parent".split()
SQUID_PORT, NGINX_PORT, MITMDUMP_PORT = 3128, 8080, 8090


def srt(setting: Setting) -> list[str]:
    network = {"allowedDomains": ["bench.test"], "deniedDomains": []}
    filesystem = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    (settings := setting.directory / "srt.json").write_text(json.dumps({"network": network, "filesystem": filesystem}))
    return [f"{CHECKOUT}/.tools/peers/node_modules/.bin/srt", "--settings", str(settings)]


@contextmanager
def docker(setting: Setting) -> Iterator[list[str]]:
    """An engine of the lab's own. Yields `docker run --rm` for an image that holds only `true`."""
    with engine(setting.directory / f"docker-{os.urandom(4).hex()}"):
        make_image("bench", ["/bin/true"])
        yield ["docker", "run", "--rm", "bench"]


@contextmanager
def squid(setting: Setting) -> Iterator[None]:
    (directory := setting.directory / "squid").mkdir(exist_ok=True)
    directory.chmod(0o777)
    (directory / "squid.conf").write_text(f"""
        http_port 127.0.0.1:{SQUID_PORT}
        acl allowed dstdomain .bench.test
        http_access allow allowed
        http_access deny all
        cache deny all
        access_log daemon:{directory}/access.log
        cache_log {directory}/cache.log
        pid_filename none
        pinger_enable off
        shutdown_lifetime 0 seconds
    """)
    with setting.serving("squid", "-N", "-n", f"lab{os.urandom(4).hex()}", "-f", directory / "squid.conf"):
        wait_for_port("127.0.0.1", SQUID_PORT)
        yield


def nginx(setting: Setting, origin: str) -> AbstractContextManager[None]:
    """Streaming, with kept-alive upstream connections. On the next port, a large request is also kept off the disk."""
    forward = "location / { proxy_pass http://provider; }"
    servers = f"""
        upstream provider {{ server {origin}; keepalive 32; keepalive_requests 1000000; }}
        proxy_http_version 1.1; proxy_set_header Connection ""; proxy_set_header x-api-key made-up;
        proxy_buffering off; proxy_buffer_size 128k; proxy_buffers 4 128k;
        server {{ listen 127.0.0.1:{NGINX_PORT}; {forward} }}
        server {{ listen 127.0.0.1:{NGINX_PORT + 1}; {forward} client_body_buffer_size 256k; }}
    """
    return nginx_serving(setting, servers, "127.0.0.1", NGINX_PORT)


@contextmanager
def nginx_serving(setting: Setting, servers: str, address: str, port: int) -> Iterator[None]:
    (directory := setting.directory / f"nginx-{port}").mkdir()
    temporary = " ".join(
        f"{kind}_temp_path {directory}/{kind};" for kind in "client_body proxy fastcgi uwsgi scgi".split()
    )
    (directory / "nginx.conf").write_text(f"""
        daemon off; pid {directory}/pid; events {{}}
        http {{ access_log {directory}/access.log; {temporary} keepalive_requests 1000000; {servers} }}
    """)
    with setting.serving("nginx", "-e", directory / "error.log", "-c", directory / "nginx.conf"):
        wait_for_port(address, port)
        yield


@contextmanager
def mitmdump(setting: Setting) -> Iterator[list[str]]:
    """Streaming, and adding a header. Yields what makes curl use it."""
    directory = setting.directory / "mitmproxy"
    settings = [f"confdir={directory}", f"ssl_verify_upstream_trusted_ca={setting.internet.authority.file}"]
    settings += ["stream_large_bodies=1m", "modify_headers=/~q/Authorization/Bearer made-up"]
    command = [Path(sys.executable).with_name("mitmdump"), "-q", "--listen-host=127.0.0.1", f"-p{MITMDUMP_PORT}"]
    with setting.serving(*command, *(f"--set={each}" for each in settings)):
        wait_for_port("127.0.0.1", MITMDUMP_PORT)
        yield ["--proxy", f"127.0.0.1:{MITMDUMP_PORT}", "--cacert", f"{directory}/mitmproxy-ca-cert.pem"]


def wait_for_port(address: str, port: int) -> None:
    def is_open() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    _wait_for(f"{address}:{port}", is_open)


def _wait_for(what: str, is_up: Callable[[], bool]) -> None:
    for _ in range(300):
        if is_up():
            return
        time.sleep(0.1)
    raise SystemExit(f"{what} did not come up")
