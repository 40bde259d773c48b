"""The keys `tools.cache-memory` and `tools.repo-memory`."""

from typing import Literal

from msgspec import Struct

from sandboxd.workflows.basics import Json, Warn

SCHEMAS: Json = {"cache-memory": {}, "repo-memory": {}}


class Memory(Struct, frozen=True, kw_only=True):
    kind: Literal["cache", "repo"]
    directory: str  # its name in the shared directory, such as cache-memory
    description: str | None = None
    key: str = ""  # of a cache: what each run's key starts with. It may hold expressions
    is_saved: bool = True


def read(tools: Json, workflow_id: str, warn: Warn) -> list[Memory]:
    """Raises Invalid, with a location from the top of the frontmatter."""
    raise NotImplementedError
