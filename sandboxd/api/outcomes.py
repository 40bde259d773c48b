"""The operations on outcomes and lessons. The client reads GitHub and does the statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from sandboxd.api.routing import Call, Operation
from sandboxd.errors import NotFound, Refusal
from sandboxd.store.feedback_types import (
    Delivery,
    Finding,
    Lesson,
    NewLesson,
    Output,
    OutputQuery,
    Tally,
    TallyQuery,
    Wording,
    WorkflowQuery,
)

if TYPE_CHECKING:
    from sandboxd.store.database import Database
    from sandboxd.store.outcomes import Outcomes

T = TypeVar("T")


class Rewording(Struct, forbid_unknown_fields=True):
    text: Wording


async def _ask(call: Call, work: Callable[[Outcomes], T]) -> T:
    storage = call.runs.shared.storage

    def with_own(database: Database) -> T:
        from sandboxd.store.outcomes import Outcomes  # slow to import

        return work(Outcomes(database, storage.owner(call.caller.user.uid)))

    return await storage.ask(with_own)


def _lesson_id(call: Call) -> str:
    if not ((given := call.request.match_info["lesson"]).isalnum() and len(given) <= 64):
        raise NotFound("that is not a lesson's id; `sandboxd lessons list` shows them")
    return given


async def record_outputs(call: Call) -> None:
    """Records a run's outputs, its cost and what it taught. Sending it again changes nothing."""
    await _ask(call, lambda own: own.deliver(call.body))


async def list_outputs(call: Call) -> list[Output]:
    """Your outputs, the newest first."""
    return await _ask(call, lambda own: own.listing(call.query))


async def record_finding(call: Call) -> None:
    """Records what became of one output."""
    await _ask(call, lambda own: own.note(call.body))


async def list_tallies(call: Call) -> list[Tally]:
    """Verdicts and cost, for each day, workflow, engine, model and prompt version."""
    return await _ask(call, lambda own: own.tallies(call.query))


async def list_lessons(call: Call) -> list[Lesson]:
    """Your workflows' lessons, the newest first."""
    return await _ask(call, lambda own: own.lessons.listing(call.query))


async def add_lesson(call: Call) -> Lesson:
    """Gives a workflow a lesson."""
    return await _ask(call, lambda own: own.lessons.add(call.body))


async def edit_lesson(call: Call) -> Lesson:
    """Replaces a lesson's text. No later sync changes it."""
    if not call.body.text:
        raise Refusal("the lesson is empty; to remove it, use DELETE")
    return await _ask(call, lambda own: own.lessons.edit(_lesson_id(call), call.body.text))


async def delete_lesson(call: Call) -> None:
    """Deletes a lesson. No later sync brings it back."""
    await _ask(call, lambda own: own.lessons.edit(_lesson_id(call), ""))


OPERATIONS = [
    Operation("POST", "/v1/outcomes", record_outputs, body=Delivery),
    Operation("GET", "/v1/outcomes", list_outputs, query=OutputQuery, reply=list[Output]),
    Operation("POST", "/v1/outcomes/findings", record_finding, body=Finding),
    Operation("GET", "/v1/outcomes/tallies", list_tallies, query=TallyQuery, reply=list[Tally]),
    Operation("GET", "/v1/lessons", list_lessons, query=WorkflowQuery, reply=list[Lesson]),
    Operation("POST", "/v1/lessons", add_lesson, body=NewLesson, reply=Lesson, status=201),
    Operation("PUT", "/v1/lessons/{lesson}", edit_lesson, body=Rewording, reply=Lesson),
    Operation("DELETE", "/v1/lessons/{lesson}", delete_lesson),
]
