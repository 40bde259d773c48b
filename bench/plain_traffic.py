"""Plain HTTP through the firewall and through Squid, and the firewall's DNS answers."""

import os
from collections.abc import Iterator

from bench import peers
from bench.figures import Row, in_turns
from bench.inspection import BULK_BYTES, REQUESTS, TIMED
from bench.setting import Setting
from lab.places import PUBLIC_PREFIX

HOST, ADDRESS = "plain.bench.test", f"{PUBLIC_PREFIX}5"
LOOKUPS = 2000
# Each is the first of its name.
LOOK_UP = f"""
import socket, statistics, time
def seconds(name):
    began = time.perf_counter()
    socket.getaddrinfo(name, 443)
    return time.perf_counter() - began
print(1000 * statistics.median(seconds(f"host{{number}}.{HOST}") for number in range({LOOKUPS})))
"""


def measure(setting: Setting) -> Iterator[Row]:
    (files := setting.directory / "plain").mkdir()
    (files / "small").write_bytes(os.urandom(2000))
    (files / "bulk").write_bytes(os.urandom(BULK_BYTES))
    setting.internet.zone[HOST] = [ADDRESS]

    def seconds(*arguments: str) -> list[float]:
        curl = ["sh", "-c", TIMED, "sh", *arguments]
        contenders = {
            "ours": lambda: float(setting.in_jail(*curl)) / 1e9,
            "Squid": lambda: float(setting.call(*curl, "--proxy", f"127.0.0.1:{peers.SQUID_PORT}")) / 1e9,
        }
        return list(in_turns(contenders, rounds=3).values())

    origin = f"server {{ listen {ADDRESS}:80; root {files}; }}"
    with peers.nginx_serving(setting, origin, ADDRESS, 80), peers.squid(setting):
        many = seconds("--parallel", "--parallel-max", "16", f"http://{HOST}/small?[1-{REQUESTS}]")
        ours, theirs = (REQUESTS / each for each in many)
        yield Row("plain HTTP requests, 16 clients", "a second", ours, "Squid", theirs)
        ours, theirs = (BULK_BYTES / 1e6 / each for each in seconds(f"http://{HOST}/bulk"))
        yield Row("a plain HTTP download", "MB/s", ours, "Squid", theirs)
    ms = in_turns({"ours": lambda: float(setting.in_jail("python3", "-c", LOOK_UP))}, rounds=3)
    yield Row("looking up a name, A and AAAA", "ms", ms["ours"])
