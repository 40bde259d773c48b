"""Releases, assets, alerts and workflows."""

import base64
import gzip
import hashlib
import json
from urllib.parse import quote

from sandboxd.outputs.applying import commits, text
from sandboxd.outputs.applying.task import Task, Written
from sandboxd.outputs.applying.threads import segment
from sandboxd.outputs.changes import Commit, FileChange
from sandboxd.outputs.github import PAGE, Failed
from sandboxd.outputs.item import Json, Rejected
from sandboxd.outputs.types.others import asset_branch, asset_url

_REFUSED = "GitHub refused to start a workflow"


def update_release(task: Task) -> Json:
    if not (tag := task.fields.get("tag") or task.trigger.tag):
        raise Rejected("this run is not about a release there; give tag")
    if not (release := task.client.find(f"{task.at}/releases/tags/{segment(tag)}")):
        raise Rejected(f"{task.repo} has no published release {tag!r}")
    if not text.is_edited(task, release):
        task.write("PATCH", f"/releases/{release['id']}", text.edited(task, release, "append"))
    return dict(release)


def _default_branch(task: Task) -> Json:
    if not (found := commits.branch(task, task.repository["default_branch"])):
        raise Rejected(f"{task.repo} has no commit yet")
    return found


def upload_asset(task: Task) -> Json:
    name, path = asset_branch(task.item, task.context), task.fields["name"]
    if found := commits.branch(task, name):
        commits.check_unprotected(task, found)
    head = (found or _default_branch(task))["commit"]["sha"]
    if not found or not commits.objects(task, head, [path])[path]:
        commit = Commit(f"Add {path}", [FileChange(path, None, task.item.content, 0)])
        commits.push(task, name, head, [commit], exists=bool(found))
    return {"html_url": asset_url(task.item, task.context)}


def create_code_scanning_alert(task: Task) -> Written:
    """One upload has them all, since each closes those of the one before."""
    (batch := task.batch("alerts")).tasks.append(task)
    return lambda: batch.send(lambda: _upload(task, batch.tasks))


def _upload(task: Task, alerts: list[Task]) -> Json:
    context, tool = task.context, task.options.driver or task.context.workflow_name
    ref, sha = context.ref, context.sha
    if not (task.is_home and ref and sha):
        found = _default_branch(task)
        ref, sha = f"refs/heads/{found['name']}", found["commit"]["sha"]
    # The one field of ours that GitHub lists. Another attempt may have other items approved.
    version = hashlib.sha256(repr(sorted(each.key for each in alerts)).encode()).hexdigest()[:20]
    known = task.client.find(f"{task.at}/code-scanning/analyses", tool_name=tool, ref=ref, per_page=PAGE) or ()
    if not any(each["tool"]["version"] == version for each in known):
        run = {
            "tool": {"driver": {"name": tool, "version": version}},
            "automationDetails": {"id": f"{context.workflow_id}/"},
            "results": [*map(_result, alerts)],
        }
        packed = base64.b64encode(gzip.compress(json.dumps({"version": "2.1.0", "runs": [run]}).encode())).decode()
        _await(task, task.write("POST", "/code-scanning/sarifs", {"commit_sha": sha, "ref": ref, "sarif": packed}))
    return {"html_url": f"{task.repository['html_url']}/security/code-scanning"}


def _result(task: Task) -> Json:
    fields = task.fields
    region = {"startLine": fields["line"], "startColumn": fields.get("column", 1)}
    return {
        "ruleId": f"{task.context.workflow_id}-{fields.get('ruleIdSuffix', 'finding')}",
        "level": fields["severity"].replace("info", "note"),
        "message": {"text": text.resolved(task, fields["message"])},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": quote(fields["file"])}, "region": region}}],
    }


def _await(task: Task, upload: Json) -> None:
    def is_processed() -> bool:
        found = task.client.find(f"{task.at}/code-scanning/sarifs/{upload['id']}") or {}
        if found.get("processing_status") == "failed":
            raise Rejected(f"GitHub could not process the alerts: {'; '.join(found.get('errors') or ())[:300]}")
        return found.get("processing_status") == "complete"

    if not task.client.soon(is_processed):
        task.item.notes.append("GitHub is still processing the alerts")


def dispatch_workflow(task: Task) -> Json:
    """A dispatch can carry no key, so a status on the job's commit first notes the workflow's latest run."""
    context, workflow = task.context, _workflow(task)
    if not (context.repository and context.sha):
        raise Rejected("a dispatch is noted on the job's commit; set GITHUB_REPOSITORY and GITHUB_SHA")
    home, name, runs = f"/repos/{context.repository}", f"sandboxd/{task.key}", f"/actions/workflows/{workflow}/runs"

    def latest() -> int:
        found = task.client.get(task.at + runs, event="workflow_dispatch", actor=task.client.login, per_page=1)
        return max((int(each["id"]) for each in found["workflow_runs"]), default=0)

    def note(description: str) -> None:
        given = {"state": "success", "context": name, "description": description}
        task.client.write("POST", f"{home}/statuses/{context.sha}", given)

    written = {"html_url": f"{task.repository['html_url']}/actions/workflows/{workflow}"}
    statuses = task.client.listing(f"{home}/commits/{context.sha}/statuses")  # the newest first
    if (noted := next((each["description"] for each in statuses if each["context"] == name), _REFUSED)) == _REFUSED:
        note(f"Starts {workflow[:80]} after run {(before := latest())}")
    else:
        before = int(noted.rpartition(" ")[2])
        if task.client.soon(lambda: latest() > before):
            return written
    # Not the job's ref, which for a pull request holds workflows that nobody has reviewed.
    inputs = {key: v if isinstance(v, str) else json.dumps(v) for key, v in task.fields.get("inputs", {}).items()}
    asked = {"ref": task.repository["default_branch"], "inputs": inputs}
    try:
        task.write("POST", f"/actions/workflows/{workflow}/dispatches", asked)
    except Failed as failure:
        if failure.status:  # or a later run of that workflow would pass for this one
            note(_REFUSED)
        raise
    task.client.soon(lambda: latest() > before)  # or this run could pass for that of the next item
    return written


def _workflow(task: Task) -> str:
    """Its file's name."""
    name = task.fields["workflow_name"]
    for file in [name] if name.endswith((".yml", ".yaml")) else [f"{name}.lock.yml", f"{name}.yml", f"{name}.yaml"]:
        if task.client.find(f"{task.at}/actions/workflows/{file}"):
            return str(file)
    raise Rejected(f"{task.repo} has no workflow {name}")
