"""What expressions may read in a job, and the text of the event that started it."""

import json
from collections.abc import Mapping
from typing import Any

from sandboxd.errors import Refusal
from sandboxd.files import read_whole
from sandboxd.outputs.context import MAX_EVENT_BYTES
from sandboxd.workflows.basics import Json

MAX_TEXT_CHARACTERS = 1 << 16  # GitHub's own limit on a body

_VARIABLES = """
    actor actor_id api_url base_ref event_name graphql_url head_ref job ref ref_name ref_type repository repository_id
    repository_owner repository_owner_id run_attempt run_id run_number server_url sha triggering_actor workflow
    workflow_ref workflow_sha workspace
""".split()


def read_event(path: str) -> Json:
    too_large = f"{path}:1: this is not an event's JSON: it has over {MAX_EVENT_BYTES >> 20} MiB"
    content = read_whole(path, MAX_EVENT_BYTES, too_large, f"the event: {path}")
    try:
        if not isinstance(event := json.loads(content), dict):
            raise ValueError("expected an object, in braces")
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}:{getattr(error, 'lineno', 1)}: this is not an event's JSON: {error}") from None
    return event


def github_context(environment: Mapping[str, str]) -> Json:
    """Without the token."""
    github: Json = {name: environment.get(f"GITHUB_{name.upper()}", "") for name in _VARIABLES}
    github["repository_owner"] = github["repository"].partition("/")[0]
    return github | {"event": read_event(path) if (path := environment.get("GITHUB_EVENT_PATH")) else {}}


def field(data: Any, *keys: str) -> Any:
    """An event may lack any part, or have it as null."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def cleaned(text: str) -> str:
    """Without hidden characters, and the HTML comments that GitHub hides."""
    text = text.encode(errors="replace").decode()
    if "<!--" in text or not (text.isascii() and text.replace("\n", "").isprintable()):
        from proxy.mcp.github.prose import clean  # slow to import

        text = clean(text)
    return text.replace("\r\n", "\n")


def event_text(event: Json) -> dict[str, str]:
    """Of a comment's event, only the comment, and only if whoever set the event off wrote it."""
    title = body = None
    if remark := event.get("comment") or event.get("review"):
        author, sender = field(remark, "user", "login"), field(event, "sender", "login")
        is_own = author == sender if author and sender else event.get("action") in (None, "created", "submitted")
        body = field(remark, "body") if is_own else None
    elif subject := next(filter(None, map(event.get, ("issue", "pull_request", "discussion", "release"))), None):
        title, body = field(subject, "title") or field(subject, "name"), field(subject, "body")
    title, body = (cleaned(str(each or "")[:MAX_TEXT_CHARACTERS]).strip() for each in (title, body))
    return {"text": f"{title}\n\n{body}".strip(), "title": title, "body": body}
