"""The key `on`: the events that Actions is given, and the checks that the first stage makes."""

from msgspec import Struct

from sandboxd.workflows.basics import Json, Warn

SCHEMA: Json = {}


class Triggers(Struct, frozen=True, kw_only=True):
    events: Json  # the lock's `on`
    filter: str | None = None  # an expression that spares a runner most events that would not be admitted
    permissions: dict[str, str] = {}  # that admitting needs, to read
    signalling: dict[str, str] = {}  # that reactions, locks and the status comment need
    steps: list[Json] = []  # the author's, for the job `pre_activation`
    step_permissions: dict[str, str] = {}
    environment: str | None = None  # manual-approval
    stop_after: str | None = None  # as written
    secrets: dict[str, str] = {}  # each variable of the first and last stages, with its expression


def read(on: object, workflow_id: str, warn: Warn) -> Triggers:
    """Raises Invalid, with a location from the top of the frontmatter."""
    raise NotImplementedError
