"""Tells the store what a run cost and what became of its proposals. Nothing here can fail a write."""

import codecs
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from sandboxd.cli.output import say
from sandboxd.errors import explain
from sandboxd.feedback import outbox
from sandboxd.feedback.asking import name, names_of
from sandboxd.feedback.cleaning import comparable, own_words, plain
from sandboxd.feedback.judging import CHANGES, CLOSINGS, HIDING, POSTS
from sandboxd.feedback.reasons import taught_by
from sandboxd.files import open_regular
from sandboxd.outputs.applying.trail import Post, Trail
from sandboxd.outputs.context import Context
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Outcome, Vetted
from sandboxd.store.feedback_types import MAX_BATCH, MAX_LESSON, RUN, Delivery, NewLesson, Output, Variant

T = TypeVar("T")

MAX_LINE_BYTES = 16 << 20
_NAMING = ("labels", "assignees", "agent", "reviewers", "team_reviewers")  # the fields that say what a change set


class _Spending(Struct):
    model: str | None = None
    credits: float = 0


class _Result(Struct):
    id: str = ""
    command: list[str] = []
    llm: _Spending = field(default_factory=_Spending)


class Recorder:
    def __init__(
        self,
        context: Context,
        record: str,
        verdict: str | None = None,
        engine: str = "",
        model: str = "",
        prompt: str = "",
    ) -> None:
        """`record` is where the run's result.json and events.jsonl may be. `model` is for a run that called none."""
        self._context, self._record, self._verdict, self._given = context, record, verdict, (engine, model, prompt)

    def record_cost(self) -> None:
        """For a run that may never reach `apply`."""
        with _told_if_lost():
            self._send(None)

    def record(self, vetted: Vetted, trail: Trail) -> None:
        with _told_if_lost():
            self._send((vetted, trail))

    def _send(self, applied: tuple[Vetted, Trail] | None) -> None:
        if not self._context.repository:
            return
        result, (engine, model, prompt) = _read(f"{self._record}/result.json", _Result), self._given
        repository, workflow = names_of(self._context)
        variant = Variant(
            repository=repository,
            workflow=workflow,
            engine=name(engine or os.path.basename("".join(result.command[:1]))),
            model=name(_main_model(self._record) or model),
            prompt=name(prompt),
        )
        shared: dict[str, Any] = asdict(variant) | {"time": time.time()}
        run = name(f"run-{result.id or (applied[1].key if applied else '')}")
        credits = min(max(result.llm.credits + _read(self._verdict or "", _Spending).credits, 0), 1e7)
        outputs, lessons = [Output(**shared, key=run, type=RUN, verdict="unrated", credits=credits)], []
        if applied:
            vetted, trail = applied
            for outcome in (each for each in vetted.outcomes if each.state in ("applied", "rejected")):
                fate, kind = _fate(outcome, trail, shared["time"]), name(outcome.type or "unknown")
                outputs.append(Output(**shared, key=f"{trail.key}-{outcome.number}", type=kind, **fate))
                ours: dict[str, Any] = {"repository": repository, "workflow": workflow, "time": shared["time"]}
                lessons += [NewLesson(**ours, about=kind, **each) for each in _lessons(outcome, trail)]
        lessons = [*dict.fromkeys(lessons)][:MAX_BATCH]
        starts = range(0, len(outputs), MAX_BATCH)
        outbox.send([Delivery(outputs[start : start + MAX_BATCH], [] if start else lessons) for start in starts])


@contextmanager
def _told_if_lost() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"this run's outcomes are not recorded: {explain(error)}")


def _fate(outcome: Outcome, trail: Trail, now: float) -> dict[str, Any]:
    if outcome.number in trail.declined:
        return {"verdict": "rejected", "signals": ["declined"], "decided": now}
    if outcome.number in trail.blocked:
        return {"verdict": "blocked"}
    if not (item := outcome.item) or not (post := trail.posts.get(outcome.number)):
        return {"verdict": "unrated", "signals": ["failed"] * (outcome.state == "rejected")}
    node = item.fields["comment_id"] if item.type.name == HIDING else post.node
    if not (node and _can_be_followed(item, post)):
        return {"verdict": "unrated", "url": post.url[:500]}
    given = () if post.is_own else (item.fields.get(each) or [] for each in _NAMING)
    names = [name(each) for value in given for each in ([value] if isinstance(value, str) else value)]
    return {"verdict": "pending", "url": post.url[:500], "node": name(node), "names": names[:100]}


def _can_be_followed(item: Item, post: Post) -> bool:
    kind = item.type.name
    if kind in CLOSINGS and "it was closed already" in item.notes:
        return False
    # A comment on a line comes back as the review that carries it. Any other post that is not ours was there before.
    return kind in CHANGES or kind == "create_pull_request_review_comment" or (kind in POSTS and post.is_own)


def _lessons(outcome: Outcome, trail: Trail) -> Iterator[dict[str, Any]]:
    if (declined := trail.declined.get(outcome.number)) is not None and outcome.item:
        agents = (comparable(each) for each in outcome.item.fields.values() if isinstance(each, str))
        if text := own_words(declined.words, agents, shortest=1):
            yield {"source": "rejection", "text": text, "author": name(declined.by)}
    for text in taught_by(outcome, outcome.number in trail.blocked):
        yield {"source": "gate", "text": plain(text)[:MAX_LESSON]}


def _read(path: str, kind: type[T]) -> T:
    """With nothing in it, if the file cannot be read."""
    with suppress(OSError, ValueError, RecursionError), open_regular(path) as file:
        return msgspec.json.decode(file.read(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8), type=kind)
    return kind()


def _main_model(record: str) -> str:
    """That which cost most, since engines use a small one for chores."""
    spent = Counter[str]()
    with suppress(OSError, ValueError, RecursionError), open_regular(f"{record}/events.jsonl") as file:
        while line := file.readline(MAX_LINE_BYTES):
            if b'"llm.call"' in line and (call := msgspec.json.decode(line, type=_Spending)).model:
                spent[call.model] += round(call.credits * 1e9) + 1
    return "".join(model for model, _ in spent.most_common(1))
