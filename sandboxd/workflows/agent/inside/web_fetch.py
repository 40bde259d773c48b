"""The MCP server `web-fetch`, on stdio. It runs beside the engine, so it reaches what the agent may and no more."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urljoin
from urllib.request import Request, urlopen

MAX_BYTES, MAX_SECONDS, PART = 10 << 20, 30, 16_000
_TOOL = {
    "name": "fetch",  # Gemini would hide it along with its own web_fetch
    "description": f"Read a web page as text, {PART} characters at a time. The workflow decides which hosts answer.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "url": {"type": "string", "description": "An http or https URL."},
            "start": {"type": "integer", "description": "The character to start at. Default: 0."},
            "raw": {"type": "boolean", "description": "Keep HTML as it is."},
        },
        "required": ["url"],
    },
    "annotations": {"readOnlyHint": True},
}
_UNSEEN = ("script", "style", "template")
_BLOCKS = re.compile("p|div|br|li|tr|h[1-6]|pre|title|section|article|blockquote|d[td]")


class _Text(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._url, self._link, self._is_unseen = url, "", False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._is_unseen |= tag in _UNSEEN
        self.pieces.append("\n" if _BLOCKS.fullmatch(tag) else " " * (tag in ("td", "th")))
        if tag == "a":
            self._link = dict(attrs).get("href") or ""

    def handle_endtag(self, tag: str) -> None:
        self._is_unseen &= tag not in _UNSEEN
        if tag == "a" and self._link:
            try:
                self.pieces.append(f" <{urljoin(self._url, self._link)}>")
            except ValueError:
                self.pieces.append(f" <{self._link}>")

    def handle_data(self, data: str) -> None:
        self.pieces.append("" if self._is_unseen else data)


def fetch(url: str, start: int = 0, raw: bool = False) -> str:
    if not re.match("(?i)https?://", url):
        raise ValueError("url must start with http:// or https://")
    request = Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "sandboxd-web-fetch"})
    deadline, body = time.monotonic() + MAX_SECONDS, bytearray()
    with urlopen(request, timeout=MAX_SECONDS) as reply:
        while chunk := reply.read1(1 << 16):
            body += chunk
            if len(body) > MAX_BYTES or time.monotonic() > deadline:
                raise ValueError(f"the page is over {MAX_BYTES >> 20} MiB, or takes over {MAX_SECONDS} seconds")
    kind, text = (
        reply.headers.get_content_type(),
        body.decode(reply.headers.get_content_charset() or "utf-8", "replace"),
    )
    if "\0" in text:
        text = f"({len(body)} bytes that are not text)"
    elif "html" in kind and not raw:
        (page := _Text(reply.url)).feed(text)
        page.close()
        text = "\n".join(filter(None, map(str.rstrip, "".join(page.pieces).splitlines())))
    end = max(start, 0) + PART
    more = f"\n\n(There is more: call again with start {end}.)" if len(text) > end else ""
    return f"{reply.status} {kind} {reply.url}\n\n{text[end - PART : end]}{more}"


def _call(arguments: Any) -> dict[str, Any]:
    try:
        return {"content": [{"type": "text", "text": fetch(**arguments)}]}
    except HTTPError as error:
        problem = f"{error}\n\n{error.read(1000).decode(errors='replace')}"
    except OSError as error:
        problem = f"{error}. Only the hosts in the workflow's network.allowed can be reached."
    except (ValueError, TypeError, LookupError, AssertionError, HTTPException) as error:
        problem = str(error)
    return {"content": [{"type": "text", "text": problem}], "isError": True}


def _answer(method: str, params: Any) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": "web-fetch", "version": "1"}
        return {"result": {"protocolVersion": "2025-03-26", "capabilities": {"tools": {}}, "serverInfo": about}}
    if method == "tools/call":
        return {"result": _call(params.get("arguments") or {})}
    if method in ("tools/list", "ping"):
        return {"result": {"tools": [_TOOL]} if method == "tools/list" else {}}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    os.environ.update(json.loads((Path.home() / ".config/web-fetch.json").read_bytes()))
    for message in map(json.loads, sys.stdin.buffer):
        if "id" in message and "method" in message:
            answer = _answer(message["method"], message.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
