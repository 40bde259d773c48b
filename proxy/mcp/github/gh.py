"""Answers `gh`, which speaks to GitHub's API through a socket. Each request is made anew from what was judged."""

import json
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlencode

from proxy.mcp.github.api import JSON_TYPE, Reply
from proxy.mcp.github.endpoints import ENDPOINTS
from proxy.mcp.github.graph import GraphReading
from proxy.mcp.github.guard import GitHubGuard
from proxy.mcp.github.queries import Query
from proxy.mcp.github.reading import Kind, Reading, unknown_shape
from proxy.mcp.github.scope import refuse_climbing
from proxy.mcp.github.searches import confine
from proxy.mcp.guard import Denied, Json

MAX_REQUEST_BYTES = 1 << 20
MAX_TARGET_CHARACTERS = 8192

_JSON = ("Content-Type", "application/json; charset=utf-8")


@dataclass
class GhAnswer:
    tool: str
    arguments: Json = field(default_factory=dict)
    status: int = 200
    headers: list[tuple[str, str]] = field(default_factory=lambda: [_JSON])
    body: bytes = b""
    withheld: int = 0
    denied: Denied | None = None


class GhProxy:
    def __init__(self, guard: GitHubGuard) -> None:
        self._judge, self._rules, self._api = guard.judge, guard.judge.rules, guard.judge.api

    async def answer(
        self, method: str, host: str, target: str, headers: list[tuple[str, str]], body: bytes
    ) -> GhAnswer:
        path, _, query = target.partition("?")
        address, (usual_api, usual_graphql) = host.lower() + path, map(_address, self._rules.site_urls)
        api = usual_api if address.startswith(f"{usual_api}/") else _address(self._rules.api_url)
        is_graphql = method == "POST" and address in (usual_graphql, _address(self._rules.graphql_url))
        answer = GhAnswer("graphql" if is_graphql else f"{method} {address.removeprefix(api)}"[:200])
        try:
            if len(body) > MAX_REQUEST_BYTES or len(target) > MAX_TARGET_CHARACTERS:
                raise Denied(
                    f"a request has at most {MAX_REQUEST_BYTES >> 20} MiB, and {MAX_TARGET_CHARACTERS} in its URL"
                )
            if is_graphql:
                await self._graphql(answer, body)
            elif not address.startswith(f"{api}/"):
                raise Denied(f"gh reaches only {api} here")
            elif method != "GET":
                raise Denied("gh may only read here", "writes go through safe-outputs; with -f, gh api needs -X GET")
            else:
                accept = ",".join(value for name, value in headers if name.lower() == "accept")
                await self._rest(answer, unquote(address.removeprefix(api)), query, accept)
        except Denied as denied:
            answer.denied = denied
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            answer.denied = unknown_shape()
        if answer.denied:
            # gh prints `errors` from a GraphQL reply and `message` from any other.
            message = {"message": f"sandboxd: {answer.denied}"}
            answer.status, answer.headers = 200 if is_graphql else 403, [_JSON]
            answer.body = _encoded({"errors": [message]} if is_graphql else message)
        return answer

    async def _graphql(self, answer: GhAnswer, body: bytes) -> None:
        try:
            request = json.loads(body)
            source, variables = request["query"] + "", dict(request.get("variables") or {})
        except (ValueError, LookupError, TypeError):
            raise Denied("a GraphQL request is JSON, with a query and its variables") from None
        answer.arguments = {"query": source, "variables": variables}
        query = Query(self._judge, source, variables, request.get("operationName"))
        answer.tool = f"graphql {query.name[:100]}".strip()
        reply = await self._api.query(await query.rewritten(), query.variables)
        if reply.status != 200:
            return _failed(answer, reply)
        reading = GraphReading(self._judge)
        answer.body = _encoded(await reading.sift(json.loads(reply.body)))
        answer.withheld = reading.untrusted + reading.outside
        return None

    async def _rest(self, answer: GhAnswer, path: str, query: str, accept: str) -> None:
        parameters = answer.arguments = dict(parse_qsl(query))
        refuse_climbing(path)
        path = path.rstrip("/") or "/"
        endpoint, found = next(((each, m) for each in ENDPOINTS if (m := each.path.fullmatch(path))), (None, None))
        if not endpoint or not found or not all(re.fullmatch("[a-z_]+", name) for name in parameters):
            raise Denied("sandboxd does not know this endpoint, or a parameter of it, so it is withheld")
        named = {name: value for name, value in found.groupdict().items() if value}
        name = named.pop("repository", None)
        subjects = [(what.removesuffix("_2"), which) for what, which in named.items()]
        subjects += [("ref", parameters[key]) for key in ("ref", "sha") if key in parameters]
        reading = Reading(self._judge, endpoint.kind)
        await reading.admit(name, subjects)
        if reading.repository:  # its present name, which needs no redirect
            path = f"/repos/{reading.repository.name}{path[found.end('repository') :]}"
        sent = dict(parameters)
        if path.startswith("/search/"):
            engine = {"is_for_code": path == "/search/code", "is_advanced": sent.get("advanced_search") == "true"}
            sent["q"] = await confine(self._judge.scope, sent.get("q", ""), **engine)
        media = next((each for each in endpoint.media if re.search(rf"github(\.v3)?\.{each}\b", accept)), None)
        wanted = "application/vnd.github.text-match+json" if path == "/search/code" else JSON_TYPE
        target = quote(path) + f"?{urlencode(sent)}" * bool(sent)
        reply = await self._api.get(target, f"application/vnd.github.{media}" if media else wanted)
        if reply.status == 302 and endpoint.kind is Kind.FILES and path.endswith("/logs"):
            reply = await self._api.download(reply.headers["location"])
        if reply.status != 200:
            return _failed(answer, reply)
        if media or endpoint.kind is Kind.FILES:
            answer.headers, answer.body = (
                [("Content-Type", reply.headers.get("content-type", "text/plain"))],
                reply.body,
            )
        else:
            answer.body = _encoded(await reading.sift(json.loads(reply.body)))
            answer.withheld = reading.untrusted + reading.outside
        # GitHub's own links name the repository by a number, and hold the query as it was sent.
        if onward := re.search(r'<[^<>?]*\?([^<>]*)>; rel="next"', reply.headers.get("link", "")):
            page = urlencode(dict(parse_qsl(onward[1])) | ({"q": parameters["q"]} if "q" in parameters else {}))
            answer.headers.append(("Link", f'<{self._rules.api_url}{quote(path)}?{page}>; rel="next"'))
        return None


def _address(url: str) -> str:
    return url.partition("://")[2].lower()


def _failed(answer: GhAnswer, reply: Reply) -> None:
    if 300 <= reply.status < 400:
        raise Denied("this has moved, and sandboxd does not follow", "ask for it where it is now")
    is_json = reply.status >= 400 and "json" in reply.headers.get("content-type", "")
    said = json.loads(reply.body) if is_json else {}
    answer.status = reply.status
    answer.body = _encoded({key: said[key] for key in ("message", "errors") if key in said}) if is_json else b""


def _encoded(document: object) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
