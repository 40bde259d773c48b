"""A question to a script enclave, padding included, against starting a container."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial

from bench import peers
from bench.figures import Row, in_turns, milliseconds
from bench.setting import Setting
from lab.places import CHECKOUT, SANDBOXD
from sandboxd.jail.protocol import MCP_PORT

SCRIPT = 'import json, os; json.dump(os.path.exists("repo/package0/module0/0.txt"), open("/query/out", "w"))'


def measure(setting: Setting) -> Iterator[Row]:
    shutil.copy(CHECKOUT / "bench/tool_client.py", setting.workspace)
    question = {"privateRepo": "acme/vault", "schema": {"type": "boolean"}, "script": SCRIPT}
    (setting.workspace / "question").write_text(json.dumps(question))

    def jail(directories: int) -> list[str]:
        path = str(setting.checkout(f"vault{directories}", directories))
        # Metered, so that each call waits for the ledger's disk.
        vault = {"repo": "acme/vault", "sensitivity": "internal", "path": path, "max-daily-bits": 10_000}
        (policy := setting.directory / f"vault{directories}.yaml").write_text(
            json.dumps({"enclaves": [{"script": {}, "repos": [vault]}]})
        )
        return [SANDBOXD, "run", "--policy", str(policy), "--"]

    def calls(rest: float) -> float:
        url = f"http://127.0.0.1:{MCP_PORT}/mcp/enclave"
        return float(
            setting.call(*large, "python3", "tool_client.py", "9", str(rest), "enclave_run_script", "question", url)
        )

    def after_clean_up(contender: Callable[[], float]) -> float:
        """Or Docker would wait for the last run's copies to be removed, and for the disk."""
        setting.daemon.settled_processes()
        os.sync()
        return contender()

    small, large = jail(10), jail(500)
    with peers.docker(setting) as docker:
        contenders = {
            "docker": milliseconds(lambda: setting.call(*docker, "true")),
            "a script enclave on 50,000 files": lambda: calls(0.25),
            "a script enclave on 50,000 files, back to back": lambda: calls(0),
            "`sandboxd run -- true` with an enclave on 1,000 files": milliseconds(lambda: setting.call(*small, "true")),
            "`sandboxd run -- true` with an enclave on 50,000 files": milliseconds(
                lambda: setting.call(*large, "true")
            ),
        }
        ms = in_turns({name: partial(after_clean_up, each) for name, each in contenders.items()}, rounds=5)
    theirs = ms.pop("docker")
    for work, ours in ms.items():
        yield Row(work, "ms", ours, "docker run", theirs, at_most=1 / 2 if work.startswith("a script") else None)
