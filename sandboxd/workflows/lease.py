"""The key `lease`, and the lease that a run takes if it names none."""

from collections.abc import Mapping

from sandboxd.outputs.context import context_of, read_trigger
from sandboxd.policy.model import Invalid
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field

KEY = "lease"
_USUAL = "*"  # in place of a name, until there is an event
_PUSHING = "push-to-pull-request-branch"


def read(given: object) -> Json | None:
    """For the policy, which checks the rest. Raises Invalid."""
    if given is None or isinstance(given, bool):
        return None
    if given in ("wait", "skip"):
        given = {"if-held": given}
    if not isinstance(given, dict):
        raise Invalid((KEY,), "expected wait, skip or false, or the keys name, if-held and max-wait")
    return {"name": _USUAL} | {key: value for key, value in given.items() if value is not None}


def of_run(policy: Json, environment: Mapping[str, str]) -> Json | None:
    """Its name begins with the repository's, since one runner serves many."""
    lease, context = policy.get(KEY) or {"name": _USUAL}, context_of(environment, read_trigger(environment))
    repository, outputs = (context.repository or "").lower(), policy.get("safe-outputs") or {}
    target, branch = str(field(outputs, _PUSHING, "target")), (context.ref or "").partition("refs/heads/")[2]
    pushes = [key for key in (_PUSHING, "create-pull-request") if outputs.get(key, False) is not False]
    if lease["name"] not in (_USUAL, ""):
        name = f"{repository}:{lease['name']}"
    elif context.trigger and context.trigger.number:
        name = f"{repository}#{context.trigger.number}"
    elif target.isdecimal():
        name = f"{(field(outputs, _PUSHING, 'target-repo') or repository).lower()}#{target}"
    elif branch and (_PUSHING in pushes or (pushes and context.event == "push")):
        name = f"{repository}@{branch}"
    else:
        return None
    return lease | {"name": name[:300]}
