"""HTTPS that is opened, judged and given a credential, through the firewall and through mitmdump."""

import os
from collections.abc import Iterator

from bench import peers
from bench.figures import Row, in_turns
from bench.setting import Setting
from lab.places import PUBLIC_PREFIX, SANDBOXD

HOST, ADDRESS = "inspected.test", f"{PUBLIC_PREFIX}4"
REQUESTS, BULK_BYTES = 4000, 500_000_000
# Timed from within, so that a run's start-up is left out.
TIMED = 'began=$(date +%s%N); curl --fail --fail-early -s "$@" > /dev/null && echo $(($(date +%s%N) - began))'


def measure(setting: Setting) -> Iterator[Row]:
    (files := setting.directory / "inspected").mkdir()
    (files / "small").write_bytes(os.urandom(2000))
    (files / "bulk").write_bytes(os.urandom(BULK_BYTES))
    setting.internet.zone[HOST] = [ADDRESS]
    setting.internet.authority.server_context(HOST)
    pem = setting.internet.authority.file.with_name(f"{HOST}.pem")
    origin = f"server {{ listen {ADDRESS}:443 ssl; ssl_certificate {pem}; ssl_certificate_key {pem}; root {files}; }}"
    jail = [SANDBOXD, "run", f"--allow-urls=GET {HOST}/*", f"--credential=ANTHROPIC_API_KEY@{HOST}", "--"]

    with peers.nginx_serving(setting, origin, ADDRESS, 443), peers.mitmdump(setting) as through_mitmdump:

        def seconds(*arguments: str) -> list[float]:
            curl = ["sh", "-c", TIMED, "sh", *arguments]
            contenders = {
                "ours": lambda: float(setting.call(*jail, *curl)) / 1e9,
                "mitmdump": lambda: float(setting.call(*curl, *through_mitmdump)) / 1e9,
            }
            return list(in_turns(contenders, rounds=3).values())

        many = seconds("--parallel", "--parallel-max", "16", f"https://{HOST}/small?[1-{REQUESTS}]")
        ours, theirs = (REQUESTS / each for each in many)
        yield Row("inspected requests, 16 clients", "a second", ours, "mitmdump", theirs, at_least=2)
        ours, theirs = (BULK_BYTES / 1e6 / each for each in seconds(f"https://{HOST}/bulk"))
        yield Row("an inspected download", "MB/s", ours, "mitmdump", theirs, at_least=2)
