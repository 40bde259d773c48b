"""Requests to GitHub, at the pace that it asks for. A write that may have landed is never sent again."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from githubkit import GitHub
from githubkit.exception import GraphQLFailed, RateLimitExceeded, RequestError, RequestFailed
from githubkit.graphql import GraphQLResponse

from sandboxd.errors import Refusal
from sandboxd.outputs.context import Context
from sandboxd.outputs.item import Json, Rejected
from sandboxd.policy.templates import Templates

TOKEN_VARIABLES = ("GH_AW_GITHUB_TOKEN", "GITHUB_TOKEN", "GH_TOKEN")
PAUSE_VARIABLE = "SANDBOXD_WRITE_PAUSE"
MAX_WAIT_SECONDS = 600  # for rate limits, in all
ATTEMPTS, PAGE, MAX_PAGES = 4, 100, 200
PATIENCE = 15  # pauses, for what GitHub does a little after it answers
_VERSION = {"X-GitHub-Api-Version": "2022-11-28"}  # the newest that every Enterprise Server has


class Failed(Rejected):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None unless GitHub plainly refused


class _Limited(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def token_from(environment: Mapping[str, str], setting: str | None = None) -> str:
    """Raises Refusal."""
    if setting:
        token = Templates(environment, set()).fill("github-token", setting).strip()
    elif not (token := next(filter(None, (environment.get(name, "").strip() for name in TOKEN_VARIABLES)), "")):
        raise Refusal(f"there is no token to write with; set one of {', '.join(TOKEN_VARIABLES)}")
    if not re.fullmatch("[!-~]+", token):  # or the HTTP library would quote it in its complaint
        raise Refusal("the token has a space or an unusual character; set it again")
    return token


def pause_from(environment: Mapping[str, str]) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(environment.get(PAUSE_VARIABLE) or 1)) <= 60:
            return seconds
    raise Refusal(f"{PAUSE_VARIABLE} must be a number of seconds from 0 to 60")


class Client:
    """Of one token. Its methods raise Failed."""

    def __init__(
        self,
        token: str,
        context: Context,
        pause: float,
        stack: ExitStack,
        optional: tuple[str, ...] = (),
        reserve: float = 0,
    ) -> None:
        """A query's `optional` fields are null where the token may not see them.

        `reserve` is the share of each hourly rate limit that is left to others.
        """
        # A redirect leads to a repository that no policy named.
        self._github: GitHub[Any] = GitHub(
            token, base_url=context.api_url, auto_retry=False, http_cache=False, follow_redirects=False, timeout=60
        )
        stack.enter_context(self._github)
        self._graphql_url, self.pause = context.graphql_url, pause
        self._wrote_at, self._limited_until, self._waited = -math.inf, 0.0, 0.0
        self._listings: dict[tuple[str, str], list[Json]] = {}
        self._next_page: Json = {}  # the query for it, if the last answer named one
        self._optional, self._reserve = optional, reserve
        self._allowances: dict[str, float] = {}  # the share that is left of each of the hour's rate limits

    @cached_property
    def login(self) -> str:
        """GraphQL tells an app's token too, where REST's /user does not."""
        return str(self.query("query { viewer { login } }")["viewer"]["login"])

    def wrote(self, post: Json) -> bool:
        return bool(post.get("viewerDidAuthor") or (post.get("user") or {}).get("login") == self.login)

    def get(self, path: str, /, **parameters: Any) -> Any:
        return self._send(f"GET {path}", False, "GET", path, params=parameters)

    def find(self, path: str, /, **parameters: Any) -> Any:
        """None if there is no such thing."""
        try:
            return self.get(path, **parameters)
        except Failed as failure:
            if failure.status in (404, 410):
                return None
            raise

    def listing(self, path: str, /, **parameters: Any) -> list[Json]:
        """Every page, read once. Whoever adds to the collection adds to the list."""
        if (key := (path, str(parameters))) not in self._listings:
            found: list[Json] = []
            query = parameters | {"per_page": PAGE}
            for _ in _page_numbers(path):
                found += self.get(path, **query)
                if not (query := self._next_page):  # a short page need not be the last, and some go by cursor
                    break
            self._listings[key] = found
        return self._listings[key]

    def write(self, method: str, path: str, body: Json | None = None) -> Any:
        return self._send(f"{method} {path}", True, method, path, json=body)

    def query(self, document: str, /, **variables: Any) -> Any:
        return self._send("a query", False, "POST", self._graphql_url, json={"query": document, "variables": variables})

    def nodes(self, document: str, *route: str, **variables: Any) -> Iterator[Json]:
        """Of the connection at `route`, which takes $after."""
        after = None
        for _ in _page_numbers(route[-1]):
            found = self.query(document, **variables, after=after)
            for step in route:
                found = found[step]
            yield from filter(None, found["nodes"])
            if not found["pageInfo"]["hasNextPage"]:
                return
            after = found["pageInfo"]["endCursor"]

    def mutate(self, name: str, given: Json, wanted: str = "clientMutationId") -> Any:
        document = f"mutation($input: {name[0].upper()}{name[1:]}Input!) {{ {name}(input: $input) {{ {wanted} }} }}"
        body = {"query": document, "variables": {"input": given}}
        return self._send(name, True, "POST", self._graphql_url, json=body)[name]

    def soon(self, is_so: Callable[[], object]) -> bool:
        for _ in range(PATIENCE):
            if is_so():
                return True
            time.sleep(self.pause)
        return False

    def _send(self, what: str, is_write: bool, method: str, url: str, **options: Any) -> Any:
        for attempt in range(1, ATTEMPTS + 1):
            self._wait(is_write)
            try:
                return self._exchange(what, method, url, options)
            except _Limited as limit:  # it was not carried out, so a write may go again too
                self._limited_until = time.monotonic() + max(limit.seconds, self.pause * 2**attempt)
            except Failed as failure:
                if failure.status is None and is_write:
                    self._listings.clear()
                    raise Failed(f"{failure}; it may have landed, and running this again will find out") from None
                if failure.status is not None or attempt == ATTEMPTS:
                    raise
                time.sleep(self.pause * attempt)
            finally:
                self._wrote_at = time.monotonic() if is_write else self._wrote_at
        raise Failed(f"GitHub's rate limit keeps refusing {what}; run this again later")

    def _wait(self, is_write: bool) -> None:
        if min(self._allowances.values(), default=1) < self._reserve:
            raise Failed("the rest of this hour's rate limit is left to other jobs; run this again later")
        limited = max(0.0, self._limited_until - time.monotonic())
        if self._waited + limited > MAX_WAIT_SECONDS:
            raise Failed(f"GitHub's rate limit lasts {math.ceil(limited / 60)} more minutes; run this again then")
        self._waited += limited
        time.sleep(max(limited, self._wrote_at + self.pause - time.monotonic() if is_write else 0))

    def _note_allowance(self, headers: Mapping[str, str]) -> None:
        with suppress(KeyError, ValueError, ZeroDivisionError):  # a server may have no limits
            left = int(headers["x-ratelimit-remaining"]) / int(headers["x-ratelimit-limit"])
            self._allowances[headers["x-ratelimit-resource"]] = left

    def _exchange(self, what: str, method: str, url: str, options: Json) -> Any:
        try:
            response = self._github.request(method, url, headers=_VERSION, response_model=GraphQLResponse, **options)
            self._note_allowance(response.headers)
            if response.status_code >= 300:
                raise Failed(f"GitHub says that the subject of {what} has moved; name its new place", 301)
            if url == self._graphql_url:
                return self._github.graphql.parse_graphql_response(response)
            link = response.raw_response.links.get("next", {}).get("url", "")
            self._next_page = dict(parse_qsl(urlsplit(link).query))  # not its host, which would get the token
            return response.json() if response.content else None
        except RateLimitExceeded as error:
            raise _Limited(error.retry_after.total_seconds()) from None
        except RequestFailed as error:
            status, message = error.response.status_code, _complaint(error.response)
            if status == 429 or (status == 403 and "secondary rate limit" in message):
                raise _Limited(60) from None  # what GitHub asks for when it names no time
            raise Failed(f"GitHub answered {what} with {status}: {message}", status if status < 500 else None) from None
        except GraphQLFailed as error:
            grave = (e for e in error.response.errors or () if not set(e.path or ()).intersection(self._optional))
            if not (first := next(grave, None)):
                return error.response.data
            code = {"NOT_FOUND": 404, "FORBIDDEN": 403, "UNPROCESSABLE": 422, "STALE_DATA": 409}.get(first.type or "")
            raise Failed(f"GitHub refused {what}: {first.message[:300]}", code) from None
        except RequestError as error:
            raise Failed(f"GitHub did not answer {what}: {str(error.exc) or type(error.exc).__name__}") from None
        except ValueError:
            raise Failed(f"the answer to {what} is not GitHub's JSON; check GITHUB_API_URL") from None


def _page_numbers(what: str) -> Iterator[int]:
    yield from range(MAX_PAGES)
    raise Failed(f"{what} has over {PAGE * MAX_PAGES:,} entries, too many to look through")


def _complaint(response: Any) -> str:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        answer = response.json()
        details = (each.get("message", each) if isinstance(each, dict) else each for each in answer.get("errors", ()))
        return "; ".join(map(str, [answer["message"], *details]))[:300]
    return "no reason given"
