"""The short forms of `on`, such as `issue labeled bug`."""

import re

from sandboxd.policy.model import Invalid
from sandboxd.workflows import schedules
from sandboxd.workflows.basics import Json
from sandboxd.workflows.trigger_keys import EVENTS, any_of, quoted

_SUBJECTS = {"issue": "issues", "pull": "pull_request", "comment": "issue_comment"}
_PHRASES: dict[str, Json] = {
    "manual": {},
    "repository starred": {"watch": {"types": ["started"]}},
    "repository forked": {"fork": None},
    "deployment failed": {"deployment_status": {"state": ["failure"]}},
    "deployment error": {"deployment_status": {"state": ["error"]}},
    "deployment failed or error": {"deployment_status": {"state": ["failure", "error"]}},
}


def spelled_out(text: str) -> tuple[Json, dict[str, str]]:
    """A string as the mapping that it stands for, and a condition for any event that no key can narrow enough."""
    words = " ".join(text.split())
    if words in EVENTS or words in ("slash_command", "label_command"):
        return {words: None}, {}
    if len(words) > 1000:
        raise Invalid(("on",), "this is over 1,000 characters; write it as a mapping")
    keys: Json
    conditions: dict[str, str] = {}
    if words in _PHRASES:
        keys = _PHRASES[words]
    elif words.startswith("/"):
        keys = {"slash_command": words}
    elif schedules.is_fuzzy(words) or re.match("[0-9*]", words):
        keys = {"schedule": words}
    elif found := re.fullmatch("label-command (.+)", words):
        keys = {"label_command": found[1]}
    elif found := re.fullmatch(r"push (to|tags) (\S+)", words):
        keys = {"push": {"branches" if found[1] == "to" else "tags": [found[2]]}}
    elif found := re.fullmatch(r"manual with input ([\w-]+)", words):
        keys = {"workflow_dispatch": {"inputs": {found[1]: {"type": "string", "required": False}}}}
    elif found := re.fullmatch("workflow completed (.+)", words):
        keys = {"workflow_run": {"workflows": [found[1]], "types": ["completed"]}}
    elif found := re.fullmatch(r"api dispatch (\S+)", words):
        keys = {"repository_dispatch": {"types": [found[1]]}}
    elif found := re.fullmatch(r"(?:pull|pull[_-]request)(?: (\w+))? affecting (\S+)", words):
        keys, conditions = spelled_out(f"pull {found[1]}") if found[1] else ({"pull_request": {}}, {})
        keys["pull_request"]["paths"] = [found[2]]
    elif re.fullmatch("(pull|pull[_-]request) merged", words):
        keys = {"pull_request": {"types": ["closed"]}}
        conditions["pull_request"] = "github.event.pull_request.merged"
    elif words == "dependabot pull request":
        keys = {"pull_request": None, "bots": ["dependabot"]}
        conditions["pull_request"] = "github.event.pull_request.user.login == 'dependabot[bot]'"
    else:
        keys, conditions = _activity(words)
    return {"workflow_dispatch": None} | keys, conditions


def _activity(words: str) -> tuple[Json, dict[str, str]]:
    """Such as `issue opened`, `issue labeled a, b` or `issue opened labeled a`."""
    if found := re.fullmatch(r"([\w-]+)(?: (\w+))??(?: labeled (.+))?", words):
        event, action = _SUBJECTS.get(found[1], found[1].replace("-", "_")), found[2] or "labeled"
        labels = (found[3] or "").split("," if "," in words else None)
        if action in EVENTS.get(event, ()) and (found[2] or labels):
            names = [each.strip() for each in labels if each.strip()]
            if not (found[2] and names):
                return {event: {"types": [action]} | ({"names": names} if names else {})}, {}
            held = f"github.event.{'issue' if event == 'issues' else event}.labels.*.name"
            return {event: {"types": [action]}}, {event: any_of([f"contains({held}, {quoted(n)})" for n in names])}
    forms = "`issues`, `daily`, `/review`, `issue labeled bug` or `push to main`"
    raise Invalid(("on",), f"{words[:60]!r} is not a trigger; write an event or a short form, such as {forms}")
