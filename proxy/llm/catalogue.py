"""The models that a provider lists. It is asked only once something needs them, and on record as any call is."""

import asyncio
import math
import re
import time
from collections.abc import Iterator
from http import HTTPStatus

import msgspec

from proxy.client import Unreachable
from proxy.llm.call import Accounts, Route
from proxy.llm.events import ModelCallEnded, ModelCallStarted
from proxy.llm.headers import to_provider

ASK_SECONDS = 10
RETRY_SECONDS = 30  # after a failure that may pass
MAX_MODELS = 5000

# Of those whose list has the names that calls use.
PATHS = {"anthropic": "/v1/models", "openai": "/v1/models", "copilot": "/models", "gemini": "/v1beta/models"}
_ON_ONE_PAGE = {"anthropic": "?limit=1000", "gemini": "?pageSize=1000"}
_HEADERS = {"anthropic": [("anthropic-version", "2023-06-01")]}
_NAME = re.compile(r"[\w.:/@-]{1,300}", re.ASCII)


class _Model(msgspec.Struct):
    id: str | None = None
    name: str | None = None


class _Listing(msgspec.Struct):
    data: list[_Model] = []
    models: list[_Model] = []


class Catalogue:
    def __init__(self, accounts: Accounts, route: Route, call_numbers: Iterator[int]) -> None:
        self._accounts, self._route, self._call_numbers = accounts, route, call_numbers
        self._names: list[str] = []
        self._ask_at = -math.inf if route.upstream.provider in PATHS else math.inf
        self._asking = asyncio.Lock()
        self._patience: asyncio.Timeout | None = None

    @property
    def known(self) -> list[str] | None:
        """None if it is time to ask."""
        return None if time.monotonic() >= self._ask_at else self._names

    async def names(self) -> list[str]:
        """Empty if the provider does not say."""
        async with self._asking:
            if self.known is None:
                status = await self._ask()
                may_pass = not status or status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS
                self._ask_at = time.monotonic() + RETRY_SECONDS if may_pass else math.inf
        return self._names

    async def finish(self) -> None:
        """Gives up a request in flight, and returns once that is on record."""
        if self._patience and not self._patience.expired():
            self._patience.reschedule(0)
        async with self._asking:
            self._ask_at = math.inf

    async def _ask(self) -> int | None:
        route, accounts, began = self._route, self._accounts, time.monotonic()
        number, path = next(self._call_numbers), PATHS[route.upstream.provider]
        about = number, route.upstream.name, f"GET {path}", None
        accounts.sink(ModelCallStarted(*about, 0))
        status: int | None = None
        problem: str | None = "it gave no list of its models"
        body = b""
        try:
            async with asyncio.timeout(ASK_SECONDS) as self._patience:
                status, body = await self._fetch(path)
            if status == HTTPStatus.OK:
                self._names, problem = _names_in(body), None
        except (Unreachable, TimeoutError, ValueError, RecursionError):
            pass
        finally:
            self._patience, seconds = None, round(time.monotonic() - began, 4)
            transcript = accounts.transcripts.write(number, b"", body) if accounts.transcripts else None
            accounts.sink(
                ModelCallEnded(*about, status, seconds, None, 0, problem, transcript=transcript, upstream=route.place)
            )
        return status

    async def _fetch(self, path: str) -> tuple[int, bytes]:
        route, upstream, credential = self._route, self._route.upstream, self._route.credential
        url = route.provider.locate(upstream.base_url, path, upstream.settings)
        url += _ON_ONE_PAGE.get(upstream.provider, "")
        await credential.refresh()
        headers = to_provider(
            _HEADERS.get(upstream.provider, ()), credential.headers("GET", url, b""), credential.betas
        )
        status, body = await route.client.fetch("GET", url, dict(headers), None)
        return status, credential.secrets.mask_with_excerpts(body)


def _names_in(body: bytes) -> list[str]:
    listing = msgspec.json.decode(body, type=_Listing)
    names = ((each.id or each.name or "").removeprefix("models/") for each in (*listing.data, *listing.models))
    return sorted(set(filter(_NAME.fullmatch, names)))[:MAX_MODELS]
