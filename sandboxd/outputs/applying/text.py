"""Bodies as they are published: the agent's text, temporary ids resolved, then the footer and the marks."""

import re

from markdown_it import MarkdownIt

from sandboxd.outputs import marks, sanitise
from sandboxd.outputs.applying.preview import HEADING, heading
from sandboxd.outputs.applying.task import Task
from sandboxd.outputs.item import Item, Json, Rejected

MAX_TITLE_LENGTH, MAX_BODY_LENGTH, KEPT_EDITS = 256, 65_536, 20
_TEMPORARY_ID = re.compile(r"(?<![\w/&])#(aw_\w{3,12})(?!\w)", re.ASCII | re.IGNORECASE)
_APART = re.compile(r"(?<![!-~])|(?<=[(\[*|,])")
_RULE = "\n\n---\n\n"  # it ends any list or quotation before it


def ids_in(item: Item) -> set[str]:
    prose = (name for name, each in item.type.arguments.items() if each.kind in ("markdown", "line"))
    return {found.lower() for name in prose for found in _TEMPORARY_ID.findall(item.fields.get(name, ""))}


def resolved(task: Task, text: str) -> str:
    def reference(found: re.Match[str]) -> str:
        if not (named := task.run.named.get(found[1].lower())):
            return found[0]
        whole = named.url or f"{named.repo * (named.repo.lower() != task.repo.lower())}#{named.number}"
        # This comes after the sanitiser, so letters must not join what is before them into a mention or a host.
        return whole if whole[0] == "#" or _APART.match(text, found.start()) else found[0]

    return _TEMPORARY_ID.sub(reference, text)


def title(task: Task) -> str:
    whole = resolved(task, task.fields["title"])
    return whole if len(whole) <= MAX_TITLE_LENGTH else sanitise.line(whole, task.run.rules, MAX_TITLE_LENGTH)


def footer(task: Task) -> str:
    if not (task.run.general.footer if task.options.footer is None else task.options.footer):
        return ""
    context = task.context
    source = context.workflow_path and f"{context.repository}/{context.workflow_path}"
    values = {
        "workflow_name": context.workflow_name,
        "workflow_id": context.workflow_id,
        "workflow_source": source,
        "workflow_source_url": source
        and f"{context.server_url}/{context.repository}/blob/{context.sha or 'HEAD'}/{context.workflow_path}",
        "run_url": context.run_url,
        "repository": context.repository,
        "event_type": context.event,
        "triggering_number": context.trigger and context.trigger.number,
    }
    usual = "> Written by an AI agent in " + (
        "[{workflow_name}]({run_url})." if context.run_url else "{workflow_name}."
    )
    template = task.run.general.messages.get("footer", usual)
    return re.sub(r"\{([a-z_]+)\}", lambda found: str(values.get(found[1]) or ""), template).strip()


def body(task: Task, text: str, more: marks.Marks | None = None, lead: str = "", has_footer: bool = True) -> str:
    """Of something new. `lead` is our own text, which goes first."""
    if text in (task.fields.get("body"), task.fields.get("message")):  # the item's own, and not a note on an older one
        # A command's output and a grader's words come after the detector, and the agent's code can choose them.
        unexamined = {name for name, check in task.run.general.checks.items() if not check.scope}
        lead = "\n\n".join(filter(None, [heading(task.item, unexamined, task.context.run_url), lead]))
    tracked = [(marks.TRACKER, marks.safe(task.context.tracker_id))] if task.context.tracker_id else []
    ours = [(marks.WORKFLOW, marks.safe(task.context.workflow_id)), *tracked, *(more or ()), (marks.KEY, task.key)]
    end = marks.join(footer(task) * has_footer, ours)
    return "\n\n".join(filter(None, [lead, _fitted(task, text, MAX_BODY_LENGTH - len(lead) - len(end) - 4), end]))


def _fitted(task: Task, text: str, room: int) -> str:
    """The sanitiser does the cutting, since a cut can turn code into prose."""
    limit = len(text)
    while (excess := len(whole := resolved(task, text)) - room) > 0:
        limit = min(limit, len(text)) * room // (room + excess)
        text = sanitise.markdown(text, task.run.rules, limit) if limit > 100 else ""
    return whole


def is_edited(task: Task, post: Json) -> bool:
    """By an earlier attempt, whose one request made the item's other changes too."""
    return marks.has(post, marks.EDIT, task.key)


def edited(task: Task, post: Json, usual: str) -> Json:
    """The title, and the body with the item's text worked in, as far as they change."""
    changes = {"title": title(task)} if "title" in task.fields and title(task) != post["title"] else {}
    if "body" not in task.fields:
        return changes
    old, noted = marks.split(post["body"])
    new = "\n\n".join(filter(None, [resolved(task, task.fields["body"]), footer(task)]))
    flag, _, old = old.replace("\r\n", "\n").partition("\n\n") if _is_flagged(old) else ("", "", old)
    before, after = _around(task, old, task.fields.get("operation", usual))
    before = f"{flag}\n\n" * bool(flag) + before  # an agent may neither remove a finding nor push it down
    if before and MarkdownIt().parse(f"{before}.")[-1].type != "paragraph_close":
        raise Rejected("the text that is there ends inside a code block or a comment, which would garble the new one")
    stale = [each for each in noted if each[0] == marks.EDIT and not each[1].startswith(task.run.key)][:-KEPT_EDITS]
    whole = marks.join(before + new + after, [*(each for each in noted if each not in stale), (marks.EDIT, task.key)])
    if len(whole) > MAX_BODY_LENGTH:
        raise Rejected(f"with the text that is there, the body would be over GitHub's {MAX_BODY_LENGTH:,} characters")
    return changes | {"body": whole}


def _is_flagged(text: str) -> bool:
    return text.replace("\r\n", "\n").startswith(HEADING)


def _around(task: Task, old: str, operation: str) -> tuple[str, str]:
    leading, trailing = (old + _RULE, _RULE + old) if old else ("", "")
    if operation != "replace-island":
        return {"replace": ("", ""), "append": (leading, ""), "prepend": ("", trailing)}[operation]
    start, end = (f"<!-- gh-aw-island-{edge}:{marks.safe(task.context.workflow_id)} -->" for edge in ("start", "end"))
    before, _, rest = old.partition(start)
    _, is_there, after = rest.rpartition(end)
    return (f"{before}{start}\n\n", f"\n\n{end}{after}") if is_there else (f"{leading}{start}\n\n", f"\n\n{end}")


def mend(task: Task, post: Json) -> Json:
    """Items that name each other cannot all come second, so the first is completed afterwards."""
    live = task.client.query(
        "query($id: ID!) { node(id: $id) { __typename ... on Comment { body } } }", id=post["node_id"]
    )["node"]
    whole = resolved(task, live["body"])
    if marks.has(live, marks.KEY, task.key) and whole != live["body"] and len(whole) <= MAX_BODY_LENGTH:
        kind = live["__typename"]
        names = {"PullRequest": "pullRequestId", "Discussion": "discussionId", "DiscussionComment": "commentId"}
        task.mutate(f"update{kind}", {names.get(kind, "id"): post["node_id"], "body": whole})
    return post
