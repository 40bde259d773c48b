"""Each workflow's lessons. Every method blocks.

A row with no text stands for a lesson that was deleted, or a reply that taught nothing, so that no sync brings it back.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Float,
    Index,
    Row,
    Select,
    String,
    Table,
    delete,
    func,
    insert,
    select,
    update,
)

from sandboxd.errors import NotFound, Refusal
from sandboxd.store.database import Database
from sandboxd.store.feedback_types import DAY, Lesson, NewLesson, WorkflowQuery
from sandboxd.store.schema import metadata

TURN = "outcomes"
LEARNT_DAYS, WRITTEN_DAYS = 180, 730
MAX_LEARNT = MAX_WRITTEN = 50  # of one workflow
MAX_ROWS = 50_000  # of one caller
_TEXTS = ("repository", "workflow", "text", "source", "about", "author", "url", "output")

lessons = Table(
    "lessons",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("id", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in _TEXTS),
    *(Column(name, Float, nullable=False) for name in ("time", "expires")),
    Column("is_edited", Boolean, nullable=False),  # a person has had the last word, which nothing learnt replaces
    Index("lessons_by_workflow", "owner", "repository", "workflow"),
    Index("lessons_by_output", "owner", "output"),
    Index("lessons_by_expiry", "expires"),
)
_HAS_TEXT = lessons.c.text != ""
_IS_LEARNT = (lessons.c.source != "written") & ~lessons.c.is_edited


def chosen_by(table: Table, owner: int, selection: WorkflowQuery) -> Select[Any]:
    given = {"owner": owner, "repository": selection.repository, "workflow": selection.workflow}
    return select(table).filter_by(**{name: value for name, value in given.items() if value is not None})


class Lessons:
    """One caller's."""

    def __init__(self, database: Database, owner: int) -> None:
        self._database, self._owner, self._is_ours = database, owner, lessons.c.owner == owner

    def listing(self, selection: WorkflowQuery) -> list[Lesson]:
        with self._database.reading() as store:
            live = chosen_by(lessons, self._owner, selection).where(_HAS_TEXT, lessons.c.expires > self._database.now())
            return [*map(_shown, store.execute(live.order_by(lessons.c.time.desc(), lessons.c.id)))]

    def add(self, new: NewLesson) -> Lesson:
        if not (new.text and new.repository and new.workflow) or new.source != "written":
            raise Refusal("a lesson needs a repository, a workflow and a text, and its source is `written`")
        with self._database.transaction(TURN) as store:
            self.learn(store, [new])
            return _shown(store.execute(select(lessons).where(self._is_ours, lessons.c.id == _id_of(new))).one())

    def edit(self, lesson_id: str, text: str) -> Lesson:
        """With no text, it is deleted."""
        with self._database.transaction(TURN) as store:
            expires = self._database.now() + DAY * (WRITTEN_DAYS if text else LEARNT_DAYS)
            change = update(lessons).where(self._is_ours, lessons.c.id == lesson_id, _HAS_TEXT)
            change = change.values(text=text, is_edited=True, expires=expires)
            if not (row := store.execute(change.returning(lessons)).first()):
                raise NotFound(f"you have no lesson {lesson_id}; `sandboxd lessons list` shows their ids")
            return _shown(row)

    def learn(self, store: Connection, given: Sequence[NewLesson], output: str = "") -> None:
        """Given an output, these are all of its replies: the lesson of one that is gone goes too."""
        now = self._database.now()
        store.execute(delete(lessons).where(lessons.c.expires <= now))
        if output:
            is_gone = lessons.c.id.not_in([*map(_id_of, given)])
            store.execute(delete(lessons).where(self._is_ours, lessons.c.output == output, _IS_LEARNT, is_gone))
        for new in given:
            self._put(store, new, output, now)
        for repository, workflow in {(each.repository, each.workflow) for each in given}:
            these = (lessons.c.repository == repository) & (lessons.c.workflow == workflow) & _HAS_TEXT
            if self._count(store, these & ~_IS_LEARNT) > MAX_WRITTEN and any(e.source == "written" for e in given):
                raise Refusal(f"a workflow may have {MAX_WRITTEN} written lessons; delete one first")
            store.execute(update(lessons).where(*self._beyond(MAX_LEARNT, these & _IS_LEARNT)).values(text=""))
        if given and self._count(store) > MAX_ROWS:
            store.execute(delete(lessons).where(*self._beyond(MAX_ROWS // 2, _IS_LEARNT | ~_HAS_TEXT)))
            if self._count(store) > MAX_ROWS:
                raise Refusal(f"a caller may have {MAX_ROWS:,} lessons; delete some first")

    def _put(self, store: Connection, new: NewLesson, output: str, now: float) -> None:
        this, is_written = {"owner": self._owner, "id": _id_of(new)}, new.source == "written"
        time = now if new.time is None else new.time
        if old := store.execute(select(lessons).filter_by(**this)).first():
            if not is_written and (old.is_edited or old.time >= time):
                return
            store.execute(delete(lessons).filter_by(**this))
        expires = min(time, now) + DAY * (WRITTEN_DAYS if is_written else LEARNT_DAYS)
        row = msgspec.structs.asdict(new) | this | {"output": output, "time": time, "expires": expires}
        del row["origin"]
        store.execute(insert(lessons), row | {"is_edited": False})

    def _count(self, store: Connection, *which: ColumnElement[bool]) -> int:
        return store.scalar(select(func.count()).select_from(lessons).where(self._is_ours, *which)) or 0

    def _beyond(self, most: int, which: ColumnElement[bool]) -> list[ColumnElement[bool]]:
        older = select(lessons.c.id).where(self._is_ours, which).order_by(lessons.c.time.desc(), lessons.c.id)
        return [self._is_ours, lessons.c.id.in_(older.offset(most).correlate(None))]


def _id_of(new: NewLesson) -> str:
    identity = [new.repository, new.workflow, new.source, new.origin or new.text]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def _shown(row: Row[Any]) -> Lesson:
    return Lesson(**{name: getattr(row, name) for name in Lesson.__struct_fields__})
