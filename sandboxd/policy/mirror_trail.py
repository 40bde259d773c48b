"""Where a mirror sends downloads, found by starting one."""

import base64
import encodings.idna  # noqa: F401  getaddrinfo would import it after privileges are gone
import html
import http.client
import re
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from firewall.names import Destination, parse_host

FETCH_SECONDS = 4  # of silence
MAX_PAGE_BYTES = 1 << 20
URL = re.compile(r"""https?://(?:[^\s/"]*@)?[^\s'"\\,]+""")  # a password may hold a comma or an apostrophe


class Index(NamedTuple):
    url: str
    is_default: bool = False
    page: str | None = None  # below it: one that any mirror has, and that links to a download


def destinations(urls: Iterable[str]) -> set[Destination]:
    found = set()
    for url in urls:
        with suppress(ValueError):
            parts = urlsplit(url)
            host = parse_host(parts.hostname or "")
            if host not in ("localhost", "::1", "0.0.0.0") and not host.startswith("127."):  # those are the jail's own
                found.add(Destination(host, parts.port or (80 if parts.scheme == "http" else 443)))
    return found


def follow(index: Index) -> list[str] | None:
    """The URLs on the way to one download. None if the mirror did not answer."""
    trail: list[str] = []
    if index.page:
        try:
            page, text = _fetch(f"{index.url.rstrip('/')}/{index.page}", index.url, trail, MAX_PAGE_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return trail if getattr(error, "code", 500) < 500 else None
        if index.page == "config.json":  # Cargo's; elsewhere a package's author could have written this
            return trail + re.findall(r'"dl"\s*:\s*"(https?://[^"]*)', text)[:1]
        for link in re.findall(r"""(?:href=|"tarball": ?)["']([^"']+\.(?:whl|t?gz)\b[^"']*)""", text)[-1:]:
            with suppress(OSError, ValueError, http.client.HTTPException):
                _fetch(urljoin(page, html.unescape(link)), index.url, trail, 0)
    return trail


def _fetch(url: str, index: str, trail: list[str], limit: int) -> tuple[str, str]:
    """Where it ended, and the text there. The index's password goes to the index alone."""

    class Noting(urllib.request.BaseHandler):
        def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
            trail.append(request.full_url)
            return request

        https_request = http_request

    if not URL.fullmatch(url):
        raise ValueError(url)
    request, own = urllib.request.Request(re.sub("(?<=://)[^/]*@", "", url, count=1)), urlsplit(index)
    if own.username and destinations([url]) == destinations([index]):
        password = base64.b64encode(unquote(f"{own.username}:{own.password or ''}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {password}")
    with urllib.request.build_opener(Noting).open(request, timeout=FETCH_SECONDS) as reply:
        return reply.url, reply.read(limit).decode(errors="replace")
