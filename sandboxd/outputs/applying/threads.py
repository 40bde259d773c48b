"""What issues and pull requests have in common: comments, labels, assignees and closing."""

from urllib.parse import quote

from sandboxd.outputs.applying import text
from sandboxd.outputs.applying.task import Task, absent
from sandboxd.outputs.item import Json, Rejected

_AGENTS = {"copilot": "copilot-swe-agent[bot]"}  # assigned by the second name, and shown by the first


def comments(task: Task, thread: Json) -> list[Json]:
    return task.client.listing(f"{task.at}/issues/{thread['number']}/comments")


def comment(task: Task, thread: Json, prose: str, lead: str = "") -> Json:
    return task.earlier(comments(task, thread)) or dict(
        task.write("POST", f"/issues/{thread['number']}/comments", {"body": text.body(task, prose, lead=lead)})
    )


def close(task: Task, thread: Json, path: str, changes: Json) -> Json:
    if thread["state"] == "open":
        if "body" in task.fields:
            comment(task, thread, task.fields["body"])
        task.write("PATCH", path, changes)
    else:
        task.item.notes.append("it was closed already")
    return thread


def label(task: Task, thread: Json) -> Json:
    if missing := absent(task.fields.get("labels", ()), thread["labels"], "name"):
        task.write("POST", f"/issues/{thread['number']}/labels", {"labels": missing})
    return thread


def add_labels(task: Task) -> Json:
    return label(task, task.target())


def remove_labels(task: Task) -> Json:
    thread, unwanted = task.target(), {name.lower() for name in task.fields["labels"]}
    # A required label goes last, or an attempt that stopped halfway could not be finished.
    required = {name.lower() for name in task.options.required_labels}
    present = [each["name"] for each in thread["labels"] if each["name"].lower() in unwanted]
    for name in sorted(present, key=lambda name: name.lower() in required):
        task.write("DELETE", f"/issues/{task.number}/labels/{segment(name)}")
    return thread


def segment(name: str) -> str:
    """Of a URL's path. A name such as `..` must not climb it."""
    return quote(name, safe="").replace(".", "%2E") if not name.strip(".") else quote(name, safe="")


def assign(task: Task, thread: Json, logins: list[str]) -> Json:
    if missing := absent(logins, thread["assignees"], "login"):
        given = {"assignees": [_AGENTS.get(login.lower(), login) for login in missing]}
        now = task.write("POST", f"/issues/{thread['number']}/assignees", given)
        if ignored := absent(missing, now["assignees"], "login"):  # GitHub drops them without a word
            raise Rejected(f"GitHub would not assign {', '.join(ignored)} to {thread['html_url']}")
    return thread


def assign_to_user(task: Task) -> Json:
    return assign(task, task.target(), task.fields["assignees"])


def assign_to_agent(task: Task) -> Json:
    thread = task.target()
    try:
        assign(task, thread, [task.fields["agent"]])
    except Rejected as rejection:
        if task.objection or not task.options.ignore_if_error:
            raise
        task.item.notes.append(f"ignored, as the policy says: {rejection}")
    return thread
