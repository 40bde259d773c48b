"""The real console, with a plain client and a browser for it."""

import http.client
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from lab.places import SANDBOXD

_QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


class Console:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process, self.url = process, process.stdout.readline().strip()
        if not self.url:
            raise RuntimeError("the console did not start: " + (process.stderr.read() if process.stderr else ""))
        self.address, self.token = urlsplit(self.url).netloc, self.url.rpartition("=")[2]

    @property
    def base(self) -> str:
        """What a browser's addresses start with."""
        return f"http://{self.address}" + self.request("GET", f"/?token={self.token}", {}).headers["Location"][:-1]

    def request(self, method: str, path: str, headers: dict[str, str], body: str | None = None) -> Reply:
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read().decode())

    def get(self, path: str, **headers: str) -> Reply:
        return self.request("GET", path, {"Authorization": f"Bearer {self.token}"} | headers)

    def post(self, path: str, fields: dict[str, str] | None = None, **headers: str) -> Reply:
        """As one of its own forms would."""
        csrf = self.get("/lessons").text.split('name="csrf" value="')[1].partition('"')[0]
        usual = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/x-www-form-urlencoded"}
        return self.request("POST", path, usual | headers, urlencode({"csrf": csrf} | (fields or {})))


@contextmanager
def watching(process: subprocess.Popen[str]) -> Iterator[Console]:
    with process:
        try:
            yield Console(process)
        finally:
            process.terminate()


def serving(environment: dict[str, str], *flags: str) -> Any:
    return watching(subprocess.Popen([SANDBOXD, "console", *flags], env=environment, stdout=subprocess.PIPE, text=True))


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        raise RuntimeError("no chromium is on PATH; install it, as with `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET.split())
