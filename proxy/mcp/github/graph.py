"""Filters the reply to a query that `queries` wrote, by the marks in it."""

import asyncio
from typing import Any

from proxy.mcp.github.judge import Authorship, Judge
from proxy.mcp.github.prose import clean
from proxy.mcp.github.queries import MARK, VERBATIM
from proxy.mcp.github.reading import unknown_shape
from proxy.mcp.guard import Json

_AUTHORED = set(
    "Issue PullRequest Discussion IssueComment DiscussionComment PullRequestReview PullRequestReviewComment".split()
)
_GONE: Any = object()


class GraphReading:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._scope = judge, judge.scope
        self.untrusted = self.outside = 0

    async def sift(self, reply: Json) -> Json:
        data, errors = reply.get("data"), reply.get("errors") or []
        if self._scope.is_narrowed and any(len(error.get("path") or ()) == 1 and "type" in error for error in errors):
            raise self._scope.refusal_of_private()  # an id that names nothing, answered as one of something private
        sifted = {"data": await self._value(data)} if "data" in reply else {}
        # An error may be about what was left out.
        return sifted | {"errors": errors} if errors and not self.outside else sifted

    async def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return clean(value)
        if isinstance(value, list):
            return [each for each in await asyncio.gather(*map(self._value, value)) if each is not _GONE]
        if not isinstance(value, dict):
            return value
        marks = {key.removeprefix(MARK): each for key, each in value.items() if key.startswith(MARK)}
        if not marks:
            raise unknown_shape()
        if not await self._keeps(marks):
            return _GONE
        outside, kept = self.outside, {}
        for key, each in value.items():
            if not key.startswith(MARK):
                kept[key] = each if key in VERBATIM and isinstance(each, str) else await self._value(each)
        if kept.get("node") is _GONE:  # an edge goes with its node
            return _GONE
        if marks.get("items") == "SearchResultItemConnection" and self.outside > outside:
            # The search strayed, so its totals count what may not be read.
            shown = max(len(each) for each in kept.values() if isinstance(each, list))
            kept |= {key: shown for key, each in kept.items() if isinstance(each, int)}
        return {key: None if each is _GONE else each for key, each in kept.items()}

    async def _keeps(self, marks: Json) -> bool:
        if "private" in marks or marks.get("account", "").endswith("Team"):
            return not self._scope.is_narrowed
        if not (kind := marks.get("asked") or marks.get("item") or marks.get("remark")):
            return True
        is_trusted = await self._trusts(kind, marks)
        self.outside += is_trusted is None
        self.untrusted += is_trusted is False
        if "asked" in marks and not is_trusted:
            raise self._scope.refusal_of_private() if is_trusted is None else self._judge.refusal(f"this {kind}")
        return bool(is_trusted)

    async def _trusts(self, kind: str, marks: Json) -> bool | None:
        """None if it lies outside what may be read, or is of a kind that cannot be placed."""
        judge, home = self._judge, marks.get("home") or (marks.get("discussion") or {}).get("repository")
        if kind == "Repository":
            return await self._scope.permits(marks["name"], marks["visibility"] != "PUBLIC") or None
        if not home or kind not in (*_AUTHORED, "PullRequestReviewThread"):
            return None
        if judge.trusts_everyone and not self._scope.is_narrowed:
            return True
        if not (repository := await self._scope.admitted(home["nameWithOwner"])):
            return None
        if "pull" in marks and not await judge.trusts_number(repository, marks["pull"]["number"]):
            return False  # a review quotes the diff
        return kind not in _AUTHORED or await judge.trusts(repository, Authorship.of(marks))
