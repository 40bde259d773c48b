"""A real Prometheus under the project's own configuration, sped up."""

import json
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import urlopen

from lab.places import CHECKOUT, scratch

MONITORING = CHECKOUT / "monitoring"


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def prometheus(target: str) -> Iterator[Callable[..., Any]]:
    """Yields a function that asks its API. That returns None until it is up, and raises if a query is wrong."""
    directory, address = Path(tempfile.mkdtemp(dir=scratch())), free_address()
    shutil.copy(MONITORING / "alerts.yml", directory)
    settings = (MONITORING / "prometheus.yml").read_text().replace("127.0.0.1:9464", target).replace("15s", "250ms")
    (directory / "prometheus.yml").write_text(settings)

    def ask(path: str, **parameters: str) -> Any:
        try:
            with urlopen(f"http://{address}/api/v1/{path}?{urlencode(parameters)}", timeout=10) as reply:
                return json.load(reply)["data"]
        except HTTPError as error:
            if error.code != 503:
                raise ValueError(error.read().decode()) from None
        except URLError:
            pass
        return None

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=error"], cwd=directory) as process:
        try:
            yield ask
        finally:
            process.kill()
