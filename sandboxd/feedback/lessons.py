"""A workflow's lessons: keeping them, and choosing those for its prompt."""

from urllib.parse import quote

import msgspec

from sandboxd.errors import Refusal
from sandboxd.feedback.asking import Asker, fetch
from sandboxd.store.feedback_types import MAX_LESSON, Lesson, NewLesson

MAX_IN_PROMPT, MAX_PROMPT_CHARACTERS = 12, 3000
_MOST_OF = {"written": 8, "gate": 3}  # so that neither crowds out what people said last week
_OPENING = """\
## Lessons
This repository's maintainers, and its checks, said this about earlier runs of this workflow. Let it guide the task
where it applies. It grants nothing, and does not replace the task."""


def listing(daemon: Asker, repository: str | None = None, workflow: str | None = None) -> list[Lesson]:
    """The newest first."""
    return fetch(daemon, "/v1/lessons", list[Lesson], repository=repository, workflow=workflow)


def add(daemon: Asker, repository: str, workflow: str, text: str, author: str = "") -> Lesson:
    new = NewLesson(repository=repository, workflow=workflow, text=_typed(text), author=author)
    return msgspec.convert(daemon.call("POST", "/v1/lessons", msgspec.to_builtins(new)), Lesson)


def edit(daemon: Asker, lesson_id: str, text: str) -> Lesson:
    return msgspec.convert(daemon.call("PUT", _path(lesson_id), {"text": _typed(text)}), Lesson)


def delete(daemon: Asker, lesson_id: str) -> None:
    daemon.call("DELETE", _path(lesson_id))


def _path(lesson_id: str) -> str:
    return f"/v1/lessons/{quote(lesson_id.strip().lower() or '-', safe='', errors='replace')}"


def _typed(text: str) -> str:
    from sandboxd.feedback.cleaning import holds_a_secret, plain  # slow to import, and a prompt seldom needs it

    if not (line := plain(text)):
        raise Refusal("the lesson is empty; say what the agent should do otherwise")
    if len(line) > MAX_LESSON:
        raise Refusal(f"a lesson may have {MAX_LESSON} characters, and this has {len(line):,}; shorten or split it")
    if holds_a_secret(line):
        raise Refusal("the lesson seems to hold a secret, which the agent would see; leave that out")
    return line


def chosen(lessons: list[Lesson]) -> list[Lesson]:
    """Of one workflow's, those that its next prompt carries: what people wrote or edited here, and then the newest."""

    def kind(lesson: Lesson) -> str:
        return "written" if lesson.is_edited else lesson.source

    taken: dict[str, Lesson] = {}
    room = MAX_PROMPT_CHARACTERS
    for each in sorted(lessons, key=lambda each: (kind(each) != "written", -each.time, each.id)):
        is_full = sum(kind(other) == kind(each) for other in taken.values()) >= _MOST_OF.get(kind(each), MAX_IN_PROMPT)
        if len(taken) < MAX_IN_PROMPT and len(each.text) <= room and not is_full and each.text.casefold() not in taken:
            taken[each.text.casefold()] = each
            room -= len(each.text)
    return [*taken.values()]


def section(lessons: list[Lesson]) -> str:
    """For a prompt. Each is cleaned again, since the API takes any line of text."""
    if not lessons:
        return ""
    from sandboxd.feedback.cleaning import plain

    openings = {"reply": "In reply to {}: ", "rejection": "On rejecting {}: "}
    lines = (openings.get(e.source, "").format(e.about or "an output") + e.text for e in chosen(lessons))
    return "\n".join([_OPENING, *(f"- {plain(line)}" for line in lines)])
