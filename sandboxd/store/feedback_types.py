"""Outcomes and lessons, as the API takes and gives them. Times are seconds since 1970."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DAY = 24 * 3600
KEPT_DAYS = 400
MAX_BATCH, MAX_NAME, MAX_LESSON, MAX_REPLIES = 1000, 200, 400, 20

_ONE_LINE = r"^[^\x00-\x1f\x7f\ud800-\udfff]*$(?!\n)"  # PostgreSQL takes no NUL, and UTF-8 no surrogate
Name = Annotated[str, Meta(max_length=MAX_NAME, pattern=_ONE_LINE)]
Url = Annotated[str, Meta(max_length=500, pattern=_ONE_LINE)]
Wording = Annotated[str, Meta(max_length=MAX_LESSON, pattern=_ONE_LINE)]
Time = Annotated[float, Meta(ge=0, le=1e10)]

# `blocked` never reached a person. `unrated` is what GitHub gives no way to judge.
Verdict = Literal["pending", "accepted", "rejected", "ignored", "blocked", "unrated"]
Source = Literal["written", "rejection", "reply", "gate"]
RUN = "run"  # the type of the row that carries a run's cost


class Variant(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is compared."""

    repository: Name  # the workflow's: owner/name in lower case, after its host unless that is github.com
    workflow: Name
    engine: Name = ""
    model: Name = ""
    prompt: Name = ""  # its version


class Output(Variant, frozen=True, kw_only=True):
    key: Name
    type: Name
    time: Time
    verdict: Verdict
    credits: Annotated[float, Meta(ge=0, le=1e7)] = 0
    url: Url = ""
    node: Name = ""  # GitHub's id of what there is to follow
    names: Annotated[list[Name], Meta(max_length=100)] = []  # the labels or logins that it set or removed
    signals: Annotated[list[Name], Meta(max_length=20)] = []
    decided: Time | None = None


class NewLesson(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    repository: Name
    workflow: Name
    text: Wording  # empty if nothing was left of a reply
    source: Source = "written"
    origin: Name = ""  # what tells it from others, such as a reply's id. By default its text does
    about: Name = ""  # the type of the output
    author: Name = ""
    url: Url = ""
    time: Time | None = None  # by default, now


class Lesson(Struct, frozen=True, kw_only=True):
    id: str
    repository: str
    workflow: str
    text: str
    source: Source
    about: str
    author: str
    url: str
    time: float
    is_edited: bool


class Delivery(Struct, frozen=True, forbid_unknown_fields=True):
    outputs: Annotated[list[Output], Meta(max_length=MAX_BATCH)] = []
    lessons: Annotated[list[NewLesson], Meta(max_length=MAX_BATCH)] = []


class Finding(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What GitHub shows of one output."""

    key: Name
    verdict: Verdict
    signals: Annotated[list[Name], Meta(max_length=20)] = []
    decided: Time | None = None
    is_final: bool = False  # it need not be looked at again
    replies: Annotated[list[NewLesson], Meta(max_length=MAX_REPLIES)] | None = None  # all of them; None if not known


class Tally(Variant, frozen=True, kw_only=True):
    """Of what one variant made in one day."""

    day: int  # since 1970, in UTC
    first: float
    runs: int
    credits: float
    accepted: int
    rejected: int
    pending: int
    ignored: int
    blocked: int
    seconds: float  # from writing to decision, summed over the accepted and the rejected


class WorkflowQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    repository: Name | None = None
    workflow: Name | None = None


class TallyQuery(WorkflowQuery, frozen=True, kw_only=True):
    days: Annotated[int, Meta(ge=1, le=KEPT_DAYS)] = 90


class OutputQuery(TallyQuery, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    followed: bool = False  # those still followed, whatever their age, the most due first
