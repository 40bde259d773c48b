"""The key `user-rate-limit`: how often one person may start the workflow."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

from msgspec import Meta, field

from sandboxd.errors import Refusal
from sandboxd.policy.model import convert_at
from sandboxd.policy.values import Strict
from sandboxd.workflows.basics import Json

if TYPE_CHECKING:
    from sandboxd.workflows.occasion import Occasion

KEY = "user-rate-limit"


class RateLimit(Strict, frozen=True):
    max_runs_per_window: Annotated[int, Meta(ge=1, le=10)]
    window: Annotated[int, Meta(ge=1, le=180)] = 60  # minutes
    events: list[str] | None = None  # None counts all that a person sets off
    ignored_roles: list[str] = field(default_factory=lambda: ["admin", "maintain", "write"])


def read(given: Json | None) -> RateLimit | None:
    """Raises Invalid."""
    keys = {"max-runs-per-window" if key in ("max", "max-runs") else key: each for key, each in (given or {}).items()}
    return convert_at((KEY,), keys, RateLimit) if keys else None


def objections(limit: RateLimit, occasion: "Occasion", actor: str, role: str | None) -> Iterator[str]:
    """Only earlier runs count, so that of several which start at once the first few go ahead. A bot has no role."""
    context, exempt = occasion.context, [each.replace("maintainer", "maintain") for each in limit.ignored_roles]
    if role in exempt or not _counts(limit, occasion.name) or occasion.environment.get("SANDBOXD_LOCAL") == "1":
        return
    if not (context.workflow_path and context.run_id):
        raise Refusal(f"{KEY} needs GITHUB_WORKFLOW_REF and GITHUB_RUN_ID")
    since = f"{datetime.now(UTC) - timedelta(minutes=limit.window):%Y-%m-%dT%H:%M:%SZ}"
    url = f"{occasion.at}/actions/workflows/{quote(context.workflow_path.rpartition('/')[2])}/runs"
    found = occasion.client.get(url, actor=actor, created=f">={since}", per_page=100)
    unseen = found["total_count"] - len(found["workflow_runs"])  # the oldest of a flood
    earlier = unseen + sum(
        run["id"] < int(context.run_id) and run["conclusion"] != "skipped" and _counts(limit, run["event"])
        for run in found["workflow_runs"]
    )
    if earlier >= limit.max_runs_per_window:
        yield f"{actor} has started {earlier} runs in {limit.window} minutes, which meets {KEY}"


def _counts(limit: RateLimit, event: str) -> bool:
    return event != "schedule" if limit.events is None else event in limit.events
