"""The gateway's own requests to GitHub, and a memory of the small facts that it asks for."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from proxy.client import BrokeOff, Client, Unreachable
from proxy.mcp.github.rules import GitHubRules
from proxy.mcp.guard import Denied, Json

JSON_TYPE = "application/vnd.github+json"
MAX_REPLY_BYTES = 16 << 20
MAX_REQUESTS_AT_ONCE = 8
MAX_FACTS = 4096
FACT_SECONDS = 300
REQUEST_SECONDS = 30

T = TypeVar("T")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Api:
    def __init__(self, rules: GitHubRules, client: Client) -> None:
        self._rules, self._client = rules, client
        self._slots = asyncio.Semaphore(MAX_REQUESTS_AT_ONCE)
        self._facts: dict[tuple[object, ...], tuple[float, asyncio.Future[Any]]] = {}
        self._resting_until: dict[str, float] = {}  # GitHub counts REST, search and GraphQL apart

    async def get(self, target: str, accept: str = JSON_TYPE) -> Reply:
        quota = "search" if target.startswith("/search/") else "REST"
        return await self._ask(quota, "GET", self._rules.api_url + target, accept, None)

    async def query(self, query: str, variables: Json) -> Reply:
        body = json.dumps({"query": query, "variables": variables}).encode()
        accept = "application/vnd.github.merge-info-preview+json"
        return await self._ask("GraphQL", "POST", self._rules.graphql_url, accept, body)

    async def download(self, url: str) -> Reply:
        """A log, from where the API sent us. The token stays behind."""
        parts = urlsplit(url)
        is_listed = parts.netloc.endswith(tuple(f".{domain}" for domain in self._rules.log_domains))
        if not (is_listed and parts.scheme == "https") and parts[:2] != urlsplit(self._rules.api_url)[:2]:
            raise Denied(f"logs at {parts.hostname} are out of reach", "add actions to tools.github.toolsets")
        return await self._send("GET", url, [], None)

    async def find(self, target: str) -> Any:
        """None if it is absent, or hidden from the token."""
        return (await self.find_with_status(target))[0]

    async def find_with_status(self, target: str) -> tuple[Any, int]:
        reply = await self.get(target)
        moved_to = reply.headers.get("location", "")
        if reply.status == 301 and moved_to.startswith(f"{self._rules.api_url}/"):
            reply = await self.get(moved_to.removeprefix(self._rules.api_url))
        return None if reply.status in (403, 404, 409, 410, 422, 451) else _document(reply), reply.status

    async def find_in_graph(self, query: str, variables: Json) -> Json:
        data: Json | None = _document(await self.query(query, variables)).get("data")
        if data is None:  # a rate limit or a timeout, which GraphQL reports with status 200
            raise Denied("GitHub answered a check of this request with an error", "try again")
        return data

    async def remember(self, learn: Callable[..., Awaitable[T]], *about: object) -> T:
        """Those who ask at once share one request. A failure is not remembered."""
        key, now = (learn.__name__, *about), time.monotonic()
        expires, fact = self._facts.pop(key, (0.0, None))
        if fact is None or expires < now or (fact.done() and (fact.cancelled() or fact.exception())):
            expires, fact = now + FACT_SECONDS, asyncio.ensure_future(learn(*about))
            fact.add_done_callback(lambda done: done.cancelled() or done.exception())  # its askers may have left
        self._facts[key] = expires, fact
        if len(self._facts) > MAX_FACTS:
            del self._facts[next(iter(self._facts))]
        learned: T = await asyncio.shield(fact)
        return learned

    async def _ask(self, quota: str, method: str, url: str, accept: str, body: bytes | None) -> Reply:
        headers = [("Authorization", f"Bearer {self._rules.token}"), ("Accept", accept)]
        async with self._slots:
            if time.time() >= self._resting_until.get(quota, 0):
                reply = await self._send(method, url, [*headers, ("Content-Type", "application/json")], body)
                if not (seconds := _rest_asked_for(reply)):
                    return reply
                self._resting_until[quota] = time.time() + seconds
        wait = self._resting_until[quota] - time.time()
        raise Denied(f"the token has reached GitHub's {quota} rate limit", f"try again in {wait:.0f} s")

    async def _send(self, method: str, url: str, headers: list[tuple[str, str]], body: bytes | None) -> Reply:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                answer, content = await self._client.exchange(method, url, headers, body, MAX_REPLY_BYTES + 1)
        except (Unreachable, BrokeOff, TimeoutError) as error:
            raise Denied(f"GitHub did not answer: {str(error) or 'it took too long'}") from None
        if len(content) > MAX_REPLY_BYTES:
            raise Denied(f"GitHub's reply is over {MAX_REPLY_BYTES >> 20} MiB", "ask for less at a time")
        named = {name.decode().lower(): value.decode("latin-1") for name, value in answer.headers}
        return Reply(answer.status, named, content)


def _document(reply: Reply) -> Any:
    if reply.status == 401:
        raise Denied("GitHub does not accept the token", "check tools.github.github-token")
    if reply.status != 200:
        raise Denied(f"GitHub answered a check of this request with status {reply.status}", "try again")
    return json.loads(reply.body)


def _rest_asked_for(reply: Reply) -> float:
    if reply.status not in (403, 429):
        return 0
    if (seconds := reply.headers.get("retry-after", "")).isdecimal():
        return max(1, int(seconds))
    if reply.headers.get("x-ratelimit-remaining") == "0":
        return max(1, int(reply.headers.get("x-ratelimit-reset", 0)) - time.time())
    return 60 if reply.status == 429 or b"rate limit" in reply.body else 0
