"""Proposals that wait for a person, as the API takes and gives them. All of their text may be an agent's."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_TEXT = 2_000_000  # characters of a preview, and of a diff
MAX_REASON = 2000
MAX_ITEMS = 1000  # that wait, for each caller
MAX_WAIT_SECONDS = 24 * 3600

State = Literal["waiting", "approved", "rejected", "expired"]
_Name = Annotated[str, Meta(max_length=300)]
_Text = Annotated[str, Meta(max_length=MAX_TEXT)]


class Proposal(Struct, kw_only=True, forbid_unknown_fields=True):
    batch: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$", max_length=32)]  # random, and one for all that a job files
    digest: _Name  # of the proposals' file
    item: Annotated[int, Meta(ge=1, le=1_000_000)]
    type: _Name
    title: _Name
    repository: _Name
    workflow: _Name
    preview: _Text  # plain text
    diff: _Text = ""
    seconds: Annotated[int, Meta(ge=1, le=MAX_WAIT_SECONDS)]  # for which the job will wait


class Approval(Struct, kw_only=True):
    id: str
    state: State
    digest: str
    item: int
    type: str
    title: str
    repository: str
    workflow: str
    filed: datetime
    expires: datetime
    decided: datetime | None
    reason: str


class ApprovalDetail(Struct):
    approval: Approval
    preview: str
    diff: str  # empty if it changes no file


class Decision(Struct, forbid_unknown_fields=True):
    approve: bool
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = ""  # for a rejection, it becomes a lesson
