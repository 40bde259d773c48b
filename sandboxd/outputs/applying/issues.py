"""Opening and changing issues."""

from collections.abc import Iterable

from sandboxd.outputs import marks
from sandboxd.outputs.applying import text, threads
from sandboxd.outputs.applying.preview import fields_of
from sandboxd.outputs.applying.task import Task
from sandboxd.outputs.item import Json, Rejected

MAX_CLOSED, MAX_SUB_ISSUES = 10, 100
RERUN_DAYS = 35  # GitHub lets a job be run again for 30


def recent(task: Task) -> list[Json]:
    """Our account's issues and pull requests. Not by the search API, which lags."""
    since = marks.time_in(-24 * RERUN_DAYS)[:10] + "T00:00:00Z"
    return task.client.listing(f"{task.at}/issues", creator=task.client.login, state="all", since=since)


def _ours(task: Task) -> list[Json]:
    """Our account's issues that are open or recent, the newest first."""
    both = [*task.client.listing(f"{task.at}/issues", creator=task.client.login), *recent(task)]
    issues = {each["number"]: each for each in both if "pull_request" not in each}
    return [issues[number] for number in sorted(issues, reverse=True)]


def open_issue(task: Task, title: str, prose: str, role: str | None = None, lead: str = "") -> Json:
    if not (issue := task.earlier(recent(task))):
        more = marks.expiry(getattr(task.options, "expires", False)) + [(marks.ROLE, role or "")] * bool(role)
        labels = task.fields.get("labels", getattr(task.options, "labels", []))
        issue = _post(task, {"title": title[:256], "body": text.body(task, prose, more, lead), "labels": labels})
    task.name(issue, "issue")
    return issue


def _post(task: Task, given: Json) -> Json:
    known = recent(task)
    known.append(issue := task.write("POST", "/issues", given))
    return dict(issue)


def create_issue(task: Task) -> Json:
    parent = task.issue("parent") if "parent" in task.fields else None
    if not task.earlier(recent(task)) and (other := _same_title(task) or _same_day(task)):
        return other
    issue = open_issue(task, text.title(task), task.fields["body"])
    if parent:
        _link(task, parent, issue)
    elif task.options.group:
        _link(task, _group(task, issue), issue)
    if task.options.close_older_issues:
        close_older(task, issue)
    threads.assign(task, issue, task.options.assignees)
    return issue


def _same_title(task: Task) -> Json | None:
    if task.options.deduplicate_by_title:
        wanted = text.title(task).casefold().split()
        for issue in [*_ours(task), *task.client.listing(f"{task.at}/issues")]:
            if issue["state"] == "open" and "pull_request" not in issue and issue["title"].casefold().split() == wanted:
                task.item.notes.append("an open issue has this title, so none was opened")
                task.name(issue, "issue", is_new=False)
                return issue
    return None


def _same_day(task: Task) -> Json | None:
    """Yesterday's issue is looked at too, for a step that is run again after midnight."""
    if task.options.group_by_day:
        today, yesterday = marks.time_in(0)[:10], marks.time_in(-24)[:10]
        issues = [each for each in task.own(_ours(task)) if each["created_at"] >= yesterday]
        used = [each for each in issues if task.earlier(threads.comments(task, each))]
        for issue in used or [each for each in issues if each["state"] == "open" and each["created_at"] >= today]:
            task.item.notes.append("it went to the day's issue, as a comment")
            task.name(issue, "issue", is_new=False)
            return threads.comment(task, issue, task.fields["body"], lead=f"### {text.title(task)}")
    return None


def _parts(task: Task, parent: Json) -> list[Json]:
    return task.client.listing(f"{task.at}/issues/{parent['number']}/sub_issues")


def _link(task: Task, parent: Json, issue: Json) -> None:
    if not any(each["id"] == issue["id"] for each in _parts(task, parent)):
        task.write("POST", f"/issues/{parent['number']}/sub_issues", {"sub_issue_id": issue["id"]})
        _parts(task, parent).append(issue)


def _group(task: Task, issue: Json) -> Json:
    groups = task.own(_ours(task), "group")
    holding = [each for each in groups if any(part["id"] == issue["id"] for part in _parts(task, each))]
    if found := holding or [e for e in groups if e["state"] == "open" and len(_parts(task, e)) < MAX_SUB_ISSUES]:
        return found[0]
    ours = [(marks.WORKFLOW, marks.safe(task.context.workflow_id)), (marks.ROLE, "group")]
    title = f"{task.options.title_prefix or ''}Issues from {task.context.workflow_name}"[:256]
    body = marks.join("The issues that this workflow opens are listed here.", ours)
    return _post(task, {"title": title, "body": body, "labels": task.options.labels})


def to_close(task: Task, posts: Iterable[Json], new: Json, role: str | None = None) -> list[Json]:
    """Those closed since `new` was made count towards the limit, so that another attempt closes no more."""
    older = task.older(posts, new, role)
    closed = sum((each["closed_at"] or "") >= new["created_at"] for each in older)
    return [each for each in older if not each["closed_at"]][: max(0, MAX_CLOSED - closed)]


def close_older(task: Task, new: Json, role: str | None = None) -> None:
    for issue in to_close(task, _ours(task), new, role):
        issue |= task.write("PATCH", f"/issues/{issue['number']}", {"state": "closed", "state_reason": "not_planned"})


def update_issue(task: Task) -> Json:
    issue, fields = task.target(), task.fields
    if text.is_edited(task, issue):
        return issue
    changes = text.edited(task, issue, "append")
    if fields.get("status", issue["state"]) != issue["state"]:
        changes["state"] = fields["status"]
    if "milestone" in fields and fields["milestone"] != (issue["milestone"] or {}).get("number"):
        changes["milestone"] = fields["milestone"]
    for name, key in (("labels", "name"), ("assignees", "login")):
        wanted = [each.removeprefix("@" * (name == "assignees")) for each in fields.get(name, ())]
        if wanted and {each.lower() for each in wanted} != {each[key].lower() for each in issue[name]}:
            changes[name] = wanted
    if changes:
        task.write("PATCH", f"/issues/{task.number}", changes)
    return issue


def close_issue(task: Task) -> Json:
    issue = task.target()
    changes = {"state": "closed", "state_reason": task.fields["state_reason"]}
    if "duplicate_of" in task.fields:
        changes |= {"state_reason": "duplicate", "duplicate_issue_id": task.issue("duplicate_of")["id"]}
    return threads.close(task, issue, f"/issues/{task.number}", changes)


def set_issue_type(task: Task) -> Json:
    def has_it(issue: Json) -> bool:
        return bool((issue.get("type") or {}).get("name", "").lower() == wanted.lower())

    issue, wanted = task.target(), task.fields["issue_type"]
    if not has_it(issue) and not has_it(task.write("PATCH", f"/issues/{task.number}", {"type": wanted})):
        raise Rejected(f"GitHub ignored the type {wanted!r}; the organisation lacks it, or the token may not set it")
    return issue


def link_sub_issue(task: Task) -> Json:
    options = task.options
    parent = task.filter(task.issue("parent_issue_number"), options.parent_required_labels, options.parent_title_prefix)
    issue = task.filter(task.issue("sub_issue_number"), options.sub_required_labels, options.sub_title_prefix)
    _link(task, parent, issue)
    return issue


def report(task: Task) -> Json:
    """Of the system types."""
    about = f"{task.context.workflow_name}: {task.item.type.name.replace('_', ' ')}"
    return open_issue(task, (getattr(task.options, "title_prefix", "") or "") + about, fields_of(task.item), "report")
