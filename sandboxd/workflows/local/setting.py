"""What GitHub would tell a run: its event, its variables and its secrets. Here they come from the author's machine."""

import getpass
import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.cli.state_home import state_home
from sandboxd.errors import Refusal
from sandboxd.policy.github import addresses
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field
from sandboxd.workflows.events import load
from sandboxd.workflows.local.snapshot import Snapshot
from sandboxd.workflows.model import Workflow

BY_HAND = "workflow_dispatch"
NOWHERE = "local/repository"  # the name of a checkout that is not on GitHub
# Each event with the keys that tell its JSON from the rest. The first that fits is taken.
_SIGNS = {
    "discussion_comment": "discussion comment",
    "issue_comment": "issue comment",
    "pull_request_review_comment": "pull_request comment",
    "pull_request_review": "pull_request review",
    "commit_comment": "comment",
    "issues": "issue",
    "pull_request": "pull_request",
    "repository_dispatch": "client_payload",
    "deployment_status": "deployment_status",
    "push": "after",
    **{name: name for name in "discussion deployment workflow_run check_run check_suite release schedule".split()},
    **{name: name for name in "merge_group milestone label".split()},
    BY_HAND: "inputs",
}


@dataclass(frozen=True)
class Setting:
    workflow: Workflow
    snapshot: Snapshot
    source: str  # the commit that holds the workflow
    commit: str  # for the workspace
    event: Json
    inputs: Json
    variables: dict[str, str]  # GITHUB_* and what jails must not see, the same in every job
    token: str  # may be empty
    is_preview: bool
    scratch: Path  # removed at the end
    state: Path  # this checkout's, kept


def state_directory(root: Path, environment: Mapping[str, str]) -> Path:
    path = state_home(environment) / "workflows" / f"{root.name[:100]}-{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    path.mkdir(0o700, parents=True, exist_ok=True)
    return path


def event_of(workflow: Workflow, path: str | None, name: str | None) -> tuple[str, Json]:
    stored_as, event = load(path) if path else (None, {})
    name, events = name or stored_as, workflow.on.events
    if name and name not in (*events, BY_HAND):
        raise Refusal(f"{workflow.path} does not run on {name}; its events are {', '.join(events)}")
    if name or not path:
        return name or BY_HAND, event
    fitting = next((each for each, keys in _SIGNS.items() if set(keys.split()) <= event.keys()), None)
    if found := next((each for each in (fitting, f"{fitting}_target") if each in events), None):
        return found, event
    if fitting not in (None, BY_HAND):
        raise Refusal(f"{path} looks like the event {fitting}, and {workflow.path} runs on {', '.join(events)}")
    if event and not fitting:
        raise Refusal(f"cannot tell which event {path} is; add --event-name, with one of {', '.join(events)}")
    return BY_HAND, event


def inputs_of(workflow: Workflow, name: str, event: Json, given: Sequence[str]) -> Json:
    """With their types, as the context `inputs` has them."""
    if name not in (BY_HAND, "workflow_call"):
        if given:
            raise Refusal(f"--input is for a run started by hand, and this event is {name}")
        return {}
    declared = field(workflow.on.events, name, "inputs") or {}
    values = dict(event["inputs"]) if isinstance(event.get("inputs"), dict) else {}
    for each in given:
        key, sign, values[each.partition("=")[0]] = each.partition("=")
        if not sign or key not in declared:
            raise Refusal(f"--input {key}: expected NAME=VALUE, and the inputs are {', '.join(declared) or 'none'}")
    return values | {key: _typed(key, each or {}, values.get(key)) for key, each in declared.items()}


def _typed(key: str, declared: Json, value: Any) -> Any:
    value = declared.get("default") if value is None else value
    if value is None and declared.get("required"):
        raise Refusal(f"the input {key} is required; add --input {key}=VALUE")
    kind, text = declared.get("type"), str(value).lower() if isinstance(value, bool) else str(value)
    choices = ["true", "false"] if kind == "boolean" else [str(each) for each in declared.get("options") or ()]
    if value is None:
        return False if kind == "boolean" else ""
    if choices and text not in choices:
        raise Refusal(f"the input {key} must be one of {', '.join(choices)}")
    return text == "true" if kind == "boolean" else text


def describe(
    workflow: Workflow, snapshot: Snapshot, name: str, event: Json, path: Path, environment: Mapping[str, str]
) -> dict[str, str]:
    """Writes the event to `path`, with its repository if it has none. The caller's own GITHUB_* say where that is."""
    host, at_origin = snapshot.origin() or ("", "")
    is_enterprise = host.endswith(".ghe.com") or host == environment.get("GH_HOST")
    server, api, graphql = addresses({"GITHUB_SERVER_URL": f"https://{host}" if is_enterprise else "", **environment})
    repository = environment.get("GITHUB_REPOSITORY") or at_origin or field(event, "repository", "full_name")
    owner, _, short = str(repository or NOWHERE).partition("/")
    repository = f"{owner}/{short}"
    known = {"full_name": repository, "name": short, "owner": {"login": owner}, "id": 1}
    given = event["repository"] if isinstance(event.get("repository"), dict) else {}
    event["repository"] = known | {"default_branch": snapshot.default_branch()} | given
    path.write_text(json.dumps(event))
    actor = field(event, "sender", "login") or environment.get("GITHUB_ACTOR") or _user()
    ref = f"refs/heads/{snapshot.branch or snapshot.default_branch()}"
    facts = {
        "actor": actor,
        "api_url": api,
        "base_ref": field(event, "pull_request", "base", "ref") or "",
        "event_name": name,
        "event_path": path,
        "graphql_url": graphql,
        "head_ref": field(event, "pull_request", "head", "ref") or "",
        "ref": ref,
        "ref_name": ref.removeprefix("refs/heads/"),
        "ref_type": "branch",
        "repository": repository,
        "repository_id": event["repository"]["id"],
        "repository_owner": owner,
        "run_attempt": 1,
        "run_id": time.time_ns() // 1_000_000,
        "run_number": 1,
        "server_url": server,
        "triggering_actor": actor,
        "workflow": workflow.name,
        "workflow_ref": f"{repository}/{workflow.path.removesuffix('.md')}.lock.yml@{ref}",
        "workflow_sha": snapshot.commit,
    }
    return {f"GITHUB_{key.upper()}": str(value) for key, value in facts.items()}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())
