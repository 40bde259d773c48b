"""Pull requests and their branches. Nothing here approves, merges or marks one ready."""

import hashlib
import re

from sandboxd.outputs import marks, sanitise
from sandboxd.outputs.applying import commits, issues, text, threads
from sandboxd.outputs.applying.preview import files_of
from sandboxd.outputs.applying.task import Task, absent
from sandboxd.outputs.changes import Changes
from sandboxd.outputs.github import Failed
from sandboxd.outputs.item import Json, Rejected

_REVIEWERS = {"copilot": "copilot-pull-request-reviewer[bot]"}  # asked by the second name, and shown by the first


def read(task: Task) -> Json:
    """The target, filtered."""
    if not (pull := task.client.find(f"{task.at}/pulls/{task.number}")):
        raise Rejected(f"#{task.number} is not a pull request in {task.repo}")
    return task.filter(pull)


def create_pull_request(task: Task) -> Json:
    assert task.item.changes
    if _goes_to_an_issue(task):
        return _describe(task, text.title(task), task.fields["body"])
    if not (earlier := task.earlier(issues.recent(task))):
        pull = _open(task, task.item.changes)
    else:
        pull = task.client.get(f"{task.at}/pulls/{earlier['number']}") if "pull_request" in earlier else earlier
    if "head" not in pull:
        task.item.notes.append("GitHub would not open the pull request, so an issue links its branch")
        task.name(pull, "issue")
        return pull
    task.name(pull, "pull_request")
    threads.label(task, pull)
    teams = [name.partition("/")[2] for name in task.options.reviewers if "/" in name]
    _ask(task, pull, [name for name in task.options.reviewers if "/" not in name], teams)
    return threads.assign(task, pull, task.options.assignees)


def _open(task: Task, changes: Changes) -> Json:
    base = task.fields.get("base") or task.repository["default_branch"]
    name, title, prose = _publish(task, changes, base), text.title(task), task.fields["body"]
    body = text.body(task, prose, marks.expiry(task.options.expires), _warning(task))
    given = {"title": title, "body": body, "head": name, "base": base, "draft": task.fields["draft"]}
    try:
        return dict(task.write("POST", "/pulls", given))
    except Failed as failure:
        head = f"{task.repo.partition('/')[0]}:{name}"
        if failure.status == 422 and (opened := task.client.get(f"{task.at}/pulls", head=head)):
            return dict(opened[0])  # by an earlier attempt, and its mark has been edited out
        if failure.status not in (403, 422) or not task.options.fallback_as_issue:
            raise Rejected(f"{failure}; the commits are on {name}") from None
        link = f"{task.repository['html_url']}/tree/{name}"
        lead = f"The change is on [a branch]({link}), with no pull request: {sanitise.literal(str(failure))}"
        return issues.open_issue(task, title, prose, "change", "\n\n".join(filter(None, [lead, _warning(task)])))


def _publish(task: Task, changes: Changes, base: str) -> str:
    """The branch is built under a name that only this item has, so whatever is found there is ours to finish."""
    prefix, asked = task.options.branch_prefix, task.fields.get("branch", "HEAD")
    words = task.fields["title"].lower().replace("/", "-") if asked == "HEAD" else asked.removeprefix(prefix)
    plain = prefix + (re.sub(r"[^\w/]+|/{2,}", "-", words, flags=re.ASCII)[:100].strip("-/") or "change")
    name, total = f"{plain}-{hashlib.sha256(task.key.encode()).hexdigest()[:12]}", len(changes.commits)
    if task.options.preserve_branch_name and (taken := commits.branch(task, plain)):
        if commits.progress(task, taken["commit"]["sha"], total) == total:
            return str(plain)
        raise Rejected(f"the branch {plain} exists, and `preserve-branch-name` allows no other")
    begun = commits.branch(task, name)
    head = begun["commit"]["sha"] if begun else ""
    if not (done := commits.progress(task, head, total) if begun else 0):
        head = _start(task, changes, base, head)
    if done < total:
        commits.push(task, name, head, changes.commits, done, exists=bool(begun))
    if task.options.preserve_branch_name:
        task.write("POST", f"/branches/{name}/rename", {"new_name": plain})
        task.client.soon(lambda: commits.branch(task, plain))
        return str(plain)
    return name


def _start(task: Task, changes: Changes, base: str, begun: str) -> str:
    """GitHub serves any commit of any fork, so one that is not in the base's history could bring anything along."""
    if not (found := commits.branch(task, base)):
        raise Rejected(f"{task.repo} has no branch {base!r} to merge into")
    tip = found["commit"]["sha"]
    if (start := str(begun or changes.base or tip)) != tip:
        comparison = task.client.find(f"{task.at}/compare/{start}...{tip}", per_page=1)
        if not comparison or comparison["status"] != "ahead":
            raise Rejected(f"the commits follow {start[:12]}, which is not in the history of {base}; start from {base}")
    commits.check_start(task, start, changes.files)
    return start


def push_to_pull_request_branch(task: Task) -> Json:
    changes, pull = task.item.changes, read(task)
    assert changes
    if (pull["head"]["repo"] or {}).get("id") != pull["base"]["repo"]["id"]:
        raise Rejected(f"#{task.number} comes from a fork, which nothing is pushed to")
    if not (found := commits.branch(task, pull["head"]["ref"])):
        raise Rejected(f"the branch of #{task.number} is gone")
    head = found["commit"]["sha"]
    if (done := commits.progress(task, head, len(changes.commits))) == len(changes.commits):
        return pull
    if pull["state"] != "open":
        raise Rejected(f"#{task.number} is not open")
    commits.check_unprotected(task, found)
    if _goes_to_an_issue(task):
        return _describe(task, f"A change to protected files for #{task.number}", task.fields["message"])
    if not done:
        if changes.base not in ("", head):
            raise Rejected(f"the commits follow {changes.base[:12]}, but the head of #{task.number} is {head[:12]}")
        commits.check_start(task, head, changes.files)
    if task.item.protected or task.item.failures:  # first, so that the commits are never there without it
        threads.comment(task, pull, task.fields["message"], _warning(task))
    commits.push(task, found["name"], head, changes.commits, done)
    return pull


def _goes_to_an_issue(task: Task) -> bool:
    setting = task.options.protected_files
    return bool(task.item.protected) and getattr(setting, "policy", setting) == "fallback-to-issue"


def _warning(task: Task) -> str:
    if not (paths := task.item.protected):
        return ""
    listed = ", ".join(sanitise.literal(path[:200]) for path in paths[:20]) + " and more" * (len(paths) > 20)
    return f"> [!WARNING]\n> The agent's change touches protected files, so review it with care: {listed}"


def _describe(task: Task, title: str, prose: str) -> Json:
    task.item.notes.append("it changes protected files, so nothing was pushed and an issue describes it")
    lead = f"{_warning(task)}\n\nNothing was pushed. The run's record has the commits.\n\n{files_of(task.item)}\n\n---"
    return issues.open_issue(task, title, prose, "change", lead)


def update_pull_request(task: Task) -> Json:
    if not text.is_edited(task, pull := read(task)) and (changes := text.edited(task, pull, "replace")):
        task.write("PATCH", f"/pulls/{task.number}", changes)
    return pull


def close_pull_request(task: Task) -> Json:
    return threads.close(task, read(task), f"/pulls/{task.number}", {"state": "closed"})


def add_reviewer(task: Task) -> Json:
    return _ask(task, read(task), task.fields.get("reviewers", []), task.fields.get("team_reviewers", []))


def _ask(task: Task, pull: Json, people: list[str], teams: list[str]) -> Json:
    people, teams = absent(people, pull["requested_reviewers"], "login"), absent(teams, pull["requested_teams"], "slug")
    if people or teams:
        given = {"reviewers": [_REVIEWERS.get(login.lower(), login) for login in people], "team_reviewers": teams}
        task.write("POST", f"/pulls/{pull['number']}/requested_reviewers", given)
    return pull
