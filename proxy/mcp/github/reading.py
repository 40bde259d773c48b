"""One read, by an MCP tool or from the REST API: what must hold before it is made, and what is left of its JSON."""

import asyncio
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from proxy.mcp.github.judge import AUTHORSHIP, Authorship, Judge
from proxy.mcp.github.prose import clean
from proxy.mcp.github.scope import Repository
from proxy.mcp.guard import Denied, Json


class Kind(Enum):
    """What a read returns."""

    FILES = auto()  # contents, diffs and logs, which pass unchanged
    PLAIN = auto()  # written by GitHub, or with write access
    HITS = auto()  # repositories, or code and commits that each name theirs
    ISSUES = auto()  # pull requests too
    COMMENTS = auto()  # reviews and review threads too
    DISCUSSIONS = auto()
    DISCUSSION_COMMENTS = auto()
    RUNS = auto()
    PRIVATE = auto()  # hidden from the public, whatever the repository
    UNSIGNED = auto()  # as PRIVATE, and anyone may have written it


_LISTS = set("items issues pull_requests comments reviews discussions review_threads reviewThreads".split())
_LISTS |= set("sub_issues workflow_runs parent".split())
_TOTALS = {"total_count", "totalCount"}
_ENVELOPE = _LISTS | _TOTALS | {"incomplete_results", "pageInfo", "search_type", "lexical_fallback_reason", "method"}
_THREAD = set("id is_resolved is_outdated is_collapsed total_count ID IsResolved IsOutdated IsCollapsed".split())
_VERBATIM = set("patch diff_hunk path filename previous_filename text_matches".split())
_CONFIDENTIAL = set("temp_clone_token private_gists total_private_repos owned_private_repos plan".split())
# What is left of a stranger's run.
_RUN_FACTS = set(
    "id workflow_id run_number run_attempt event status conclusion head_sha created_at updated_at run_started_at "
    "url html_url jobs_url".split()
)
_AUTHORS = {"user", "author", "Author"}
_HOME = re.compile(r"https?://[^/]+/(?:(?:api/v3/)?repos/)?([^/]+/[^/#?]+)")
_COMMENT_AUTHORS = f"query($ids: [ID!]!) {{ nodes(ids: $ids) {{ ... on DiscussionComment {{ id {AUTHORSHIP} }} }} }}"
_GONE: Any = object()


def unknown_shape() -> Denied:
    return Denied("the result is withheld: it has a shape that sandboxd does not know")


class Reading:
    def __init__(self, judge: Judge, kind: Kind, fields: list[str] | None = None) -> None:
        self._judge, self._scope, self._kind, self._fields = judge, judge.scope, kind, fields
        self.repository: Repository | None = None
        self.untrusted = 0
        self.outside = 0  # the agent is not told of these

    async def admit(self, name: str | None, subjects: Iterable[tuple[str, str]]) -> None:
        """Each subject is a ref, or the number of a pull request, a run or a job, whose parts are to be read."""
        judge = self._judge
        if name is not None:
            self.repository = await self._scope.admit(name)
        if self._kind in (Kind.PRIVATE, Kind.UNSIGNED) and (
            self._scope.bars_private if self.repository else self._scope.is_narrowed
        ):
            raise self._scope.refusal_of_private()
        if self._kind is Kind.UNSIGNED and not judge.trusts_everyone:
            raise Denied(
                "this is withheld: sandboxd cannot tell who wrote it",
                "it needs min-integrity: none, with no one blocked",
            )
        if not self.repository:
            return
        for what, which in subjects:
            if what == "ref":
                is_trusted = await judge.trusts_ref(self.repository, which)
            elif not re.fullmatch("[0-9]{1,19}", which):
                raise Denied(f"{which[:40]!r} is not the number of a {what}")
            elif what == "pull":
                is_trusted = await judge.trusts_number(self.repository, int(which))
            else:
                is_trusted = await judge.trusts_work(self.repository, f"{what}s", int(which))
            if not is_trusted:
                raise judge.refusal(f"{'pull request' if what == 'pull' else what} {which[:100]}, if it exists,")

    async def sift(self, document: Any) -> Any:
        if self._kind is Kind.FILES or document is None:
            return document
        if isinstance(document, list):
            return await self._list(document)
        if not isinstance(document, dict):
            raise unknown_shape()
        outside = self.outside
        if document.keys() <= _ENVELOPE and document.keys() & _LISTS:
            return await self._page(document)
        if (item := await self._item(document)) is not _GONE:
            return item
        raise self._scope.refusal_of_private() if self.outside > outside else self._judge.refusal("this")

    async def _page(self, page: Json) -> Json:
        outside = self.outside
        lists = {key: await self.sift(value) for key, value in page.items() if key in _LISTS}
        # The search strayed, so its total counts what may not be read.
        totals = page.keys() & _TOTALS if self.outside > outside else ()
        return page | lists | dict.fromkeys(totals, sum(len(each or ()) for each in lists.values()))

    async def _list(self, items: list[Any]) -> list[Any]:
        if not all(isinstance(item, dict) for item in items):
            raise unknown_shape()
        if self._kind is Kind.DISCUSSION_COMMENTS and not self._judge.trusts_everyone:
            items = await self._with_authors(items)
        kept = [item for item in await asyncio.gather(*map(self._item, items)) if item is not _GONE]
        return [{key: item[key] for key in self._fields if key in item} for item in kept] if self._fields else kept

    async def _with_authors(self, comments: list[Json]) -> list[Json]:
        """The MCP server leaves them out."""
        ids = [each["id"] for each in comments if isinstance(each.get("id"), str) and _AUTHORS.isdisjoint(each)]
        data = await self._judge.api.find_in_graph(_COMMENT_AUTHORS, {"ids": ids}) if ids else {}
        authors = {node.get("id"): node for node in data.get("nodes") or () if node}
        return [comment | authors.get(comment.get("id"), {}) for comment in comments]

    async def _item(self, item: Json) -> Any:
        match self._kind:
            case Kind.COMMENTS if item.keys() - _THREAD in ({"comments"}, {"Comments"}):
                thread = item.get("comments") or (item.get("Comments") or {}).get("Nodes") or []
                kept = await self._list(thread)
                return {key: item[key] for key in item if key in _THREAD} | {"comments": kept} if kept else _GONE
            case Kind.ISSUES | Kind.COMMENTS | Kind.DISCUSSIONS | Kind.DISCUSSION_COMMENTS:
                return await self._authored(item, self._kind)
            case Kind.RUNS:
                item = await self._run(item)
            case Kind.HITS if "full_name" not in item and self._scope.is_narrowed:
                if not await self._home(item):
                    return _GONE
        if self._judge.blocks(item.get("author")):
            self.untrusted += 1
            return _GONE
        return await self._tidy(item)

    async def _authored(self, item: Json, kind: Kind) -> Any:
        if self._judge.trusts_everyone and not self._scope.is_narrowed:
            return await self._tidy(item)
        if not (home := await self._home(item)):
            return _GONE
        if not await self._trusts(home, item, kind):
            self.untrusted += 1
            return _GONE
        # A search's fragments may come from anyone's comment on the item.
        kept = await self._tidy({key: item[key] for key in item if key not in ("text_matches", "replies")})
        return kept | {"replies": await self._list(item["replies"])} if item.get("replies") else kept

    async def _trusts(self, home: Repository, item: Json, kind: Kind) -> bool:
        judge, by = self._judge, Authorship.of(item)
        if judge.trusts_everyone:
            return True
        is_discussion = kind is Kind.DISCUSSIONS
        is_trimmed = (is_discussion and judge.minds_labels) or await judge.lacks_facts(home, by)
        if is_trimmed and kind in (Kind.ISSUES, Kind.DISCUSSIONS) and isinstance(item.get("number"), int):
            return await judge.trusts_number(home, item["number"], is_discussion)
        if not item.keys() & {*_AUTHORS, "author_association", "body"}:
            raise unknown_shape()
        anchor = is_trimmed and re.search("#discussion_r([0-9]{1,19})$", item.get("html_url") or "")
        is_trusted = await (judge.trusts_review_comment(home, int(anchor[1])) if anchor else judge.trusts(home, by))
        # A review quotes the diff.
        pull = item.get("pull_request_url", "").rpartition("/")[2]
        return is_trusted and (not pull or await judge.trusts_number(home, int(pull)))

    async def _run(self, run: Json) -> Json:
        assert self.repository
        if not run.keys() >= {"id", "event"}:
            raise unknown_shape()
        if await self._judge.trusts_run(self.repository, run):
            return run
        self.untrusted += 1
        return {key: run[key] for key in run if key in _RUN_FACTS} | {"display_title": "(withheld)"}

    async def _home(self, item: Json) -> Repository | None:
        """An item need not be from the repository that was asked: it may be transferred, or a sub-issue."""
        named = item.get("repository")
        named = named.get("full_name") if isinstance(named, dict) else named
        link = _HOME.match(item.get("repository_url") or item.get("html_url") or item.get("url") or "")
        if not named and link and not link[1].startswith("orgs/"):  # an organization's discussions
            named = link[1]
        home = await self._scope.admitted(named) if named else self.repository
        self.outside += home is None
        return home

    async def _tidy(self, value: Any, key: str = "") -> Any:
        """Cleans the text of what is kept, and judges the repositories, issues and comments that it embeds."""
        if key in _VERBATIM:
            return value
        if key == "parent_issue_url" and value and self._scope.is_narrowed:
            return value if (link := _HOME.match(value)) and await self._scope.admitted(link[1]) else _GONE
        if isinstance(value, str):
            return clean(value)
        if isinstance(value, list):
            return [kept for each in value if (kept := await self._tidy(each, key)) is not _GONE]
        if not isinstance(value, dict):
            return value
        if "full_name" in value and self._scope.is_narrowed and not await self._may_show(value):
            self.outside += not key
            return _GONE
        if key not in ("", "milestone") and "number" in value and value.keys() & {"title", "body"}:
            return await self._authored(value, Kind.ISSUES)
        if key and "body" in value and "user" in value:  # such as an issue's pinned comment
            return await self._authored(value, Kind.COMMENTS)
        pairs = [(name, await self._tidy(each, name)) for name, each in value.items() if name not in _CONFIDENTIAL]
        return {name: None if each is _GONE else each for name, each in pairs}

    async def _may_show(self, repository: Json) -> bool:
        if "private" not in repository:
            return await self._scope.admitted(repository["full_name"]) is not None
        is_private = repository["private"] or repository.get("visibility", "public") != "public"
        return await self._scope.permits(repository["full_name"], is_private)
