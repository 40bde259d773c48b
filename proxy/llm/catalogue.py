"""The models that a provider lists. It is asked only once something needs them."""

import asyncio
import math
import re
import time

import msgspec

from proxy.client import Client, Unreachable
from proxy.llm.credentials import Credential
from proxy.llm.headers import to_provider
from proxy.llm.policy import Upstream
from proxy.llm.providers import PROVIDERS

ASK_SECONDS = 10
RETRY_SECONDS = 30  # after it failed
MAX_MODELS = 5000

# Those whose list has the names that calls use. One page holds them all.
_LISTS = {
    "anthropic": ("/v1/models", "?limit=1000", {"anthropic-version": "2023-06-01"}),
    "openai": ("/v1/models", "", {}),
    "copilot": ("/models", "", {}),
    "gemini": ("/v1beta/models", "?pageSize=1000", {}),
}
_NAME = re.compile(r"[\w.:/@-]{1,300}", re.ASCII)


class _Model(msgspec.Struct):
    id: str | None = None
    name: str | None = None


class _Listing(msgspec.Struct):
    data: list[_Model] = []
    models: list[_Model] = []


class Catalogue:
    def __init__(self, upstream: Upstream, client: Client, credential: Credential) -> None:
        self._upstream, self._client, self._credential = upstream, client, credential
        self._names: list[str] = []
        self._ask_at = -math.inf if upstream.provider in _LISTS else math.inf
        self._asking = asyncio.Lock()

    async def names(self) -> list[str]:
        """Empty if the provider does not say."""
        async with self._asking:
            if not self._names and time.monotonic() >= self._ask_at:
                try:
                    async with asyncio.timeout(ASK_SECONDS):
                        self._names = await self._ask()
                except (Unreachable, TimeoutError, ValueError, RecursionError):
                    pass
                self._ask_at = time.monotonic() + RETRY_SECONDS
        return self._names

    async def _ask(self) -> list[str]:
        upstream, credential = self._upstream, self._credential
        path, query, headers = _LISTS[upstream.provider]
        url = PROVIDERS[upstream.provider].locate(upstream.base_url, path, upstream.settings) + query
        await credential.refresh()
        outgoing = to_provider(headers.items(), credential.headers("GET", url, b""), credential.betas)
        _, body = await self._client.fetch("GET", url, dict(outgoing), None)
        listing = msgspec.json.decode(credential.secrets.mask(body), type=_Listing)
        names = ((each.id or each.name or "").removeprefix("models/") for each in (*listing.data, *listing.models))
        return sorted(set(filter(_NAME.fullmatch, names)))[:MAX_MODELS]
