"""CONNECT tunnels to port 443, each opened by a real ClientHello, through the firewall and through Squid."""

import ssl
from collections.abc import Iterator
from contextlib import suppress

from bench import peers
from bench.figures import Row, in_turns
from bench.setting import Setting
from lab.places import CHECKOUT, PUBLIC_PREFIX
from sandboxd.jail.protocol import PROXY_PORT

BULK_BYTES = 3_000_000_000
SMALL_BYTES, CLIENTS, TUNNELS_EACH = 1000, 16, 1000


def _client_hello(name: str) -> bytes:
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def measure(setting: Setting) -> Iterator[Row]:
    load, hello = setting.workspace / "load", setting.workspace / "hello"
    setting.call("cc", "-O2", "-pthread", "-o", load, CHECKOUT / "bench/load.c")

    def seconds(name: str, address: str, size: int, clients: int, tunnels_each: int) -> dict[str, float]:
        setting.internet.zone[name] = [address]
        hello.write_bytes(_client_hello(name))
        job = [name, hello, *map(str, (size, clients, tunnels_each))]
        with setting.serving(load, "origin", address, str(size)):
            peers.wait_for_port(address, 443)
            contenders = {
                "ours": lambda: float(setting.in_jail(load, "client", str(PROXY_PORT), *job)),
                "Squid": lambda: float(setting.call(load, "client", str(peers.SQUID_PORT), *job)),
            }
            return in_turns(contenders, rounds=5)

    with peers.squid(setting):
        bulk = seconds("bulk.bench.test", f"{PUBLIC_PREFIX}2", BULK_BYTES, 1, 1)
        ours, theirs = (BULK_BYTES / 1e9 / bulk[name] for name in ("ours", "Squid"))
        yield Row("bulk through one tunnel", "GB/s", ours, "Squid", theirs, at_least=2)
        small = seconds("small.bench.test", f"{PUBLIC_PREFIX}3", SMALL_BYTES, CLIENTS, TUNNELS_EACH)
        ours, theirs = (CLIENTS * TUNNELS_EACH / small[name] for name in ("ours", "Squid"))
        yield Row(f"new tunnels, {CLIENTS} clients, both logging", "a second", ours, "Squid", theirs, at_least=2)
