"""Vetted commits, made anew through GitHub's API, which signs them. No ref is ever forced."""

import base64
import hashlib
import re
from pathlib import PurePosixPath
from urllib.parse import quote, urlsplit

from sandboxd.outputs.applying.task import Task
from sandboxd.outputs.changes import REGULAR, Commit, FileChange
from sandboxd.outputs.github import PAGE
from sandboxd.outputs.item import Json, Rejected

_SKIPPED = "the commits say [skip ci]; to run CI once you have read them, push a commit of your own"
_UNSIGNED = "GitHub did not sign the commits; an Enterprise Server needs web commit signing turned on"


def branch(task: Task, name: str) -> Json | None:
    if {"", ".", ".."} & {*name.split("/")}:  # they would climb the URL's path
        raise Rejected(f"{name!r} is not a branch's name")
    found: Json | None = task.client.find(f"{task.at}/branches/{quote(name)}")
    return found


def check_unprotected(task: Task, found: Json) -> None:
    if found["protected"] or found["name"] == task.repository["default_branch"]:
        raise Rejected(f"{found['name']} is the default branch or a protected one, which nothing is pushed to")


def progress(task: Task, head: str, total: int) -> int:
    """How many of the item's commits an earlier attempt left on a branch. Others may follow only the last."""
    history = task.client.get(f"{task.at}/commits", sha=head, per_page=PAGE)
    trailer = re.compile(rf"^Sandboxd-Key: {task.key}-([0-9]+)$", re.MULTILINE)
    found = [trailer.search(each["commit"]["message"].rstrip().rpartition("\n\n")[2]) for each in history]
    counts = [int(each[1]) if each else 0 for each in found]
    return total if total in counts else counts[0]


def objects(task: Task, head: str, paths: list[str]) -> dict[str, Json | None]:
    """The type and id of what is at each path."""
    found: dict[str, Json | None] = {}
    for start in range(0, len(paths), PAGE):
        names = {f"p{index}": path for index, path in enumerate(paths[start : start + PAGE])}
        declared = "".join(f", ${name}: String!" for name in names)
        asked = " ".join(f"{name}: object(expression: ${name}) {{ __typename oid }}" for name in names)
        document = f"query($id: ID!{declared}) {{ node(id: $id) {{ ... on Repository {{ {asked} }} }} }}"
        expressions = {name: f"{head}:{path}" for name, path in names.items()}
        answer = task.client.query(document, id=task.repository["node_id"], **expressions)["node"]
        found |= {path: answer[name] for name, path in names.items()}
    return found


def check_start(task: Task, head: str, files: list[FileChange]) -> None:
    """The gates judged each change against its `old`, so that must be what GitHub has."""
    first = {file.path: file for file in reversed(files)}
    folders = {str(folder) for path in first for folder in PurePosixPath(path).parents[:-1]}
    for path, live in objects(task, head, sorted({*first, *folders})).items():
        old = first[path].old if path in first else None
        if old is None:
            is_same = live is None or (live["__typename"] == "Tree" and path in folders)
        else:
            is_same = live is not None and live["oid"] == hashlib.sha1(b"blob %d\0%b" % (len(old), old)).hexdigest()
        if not is_same:
            raise Rejected(f"{path!r} at {head[:12]} is not what the change was made from; propose it again from there")


def push(task: Task, name: str, head: str, commits: list[Commit], done: int = 0, exists: bool = True) -> None:
    """Adds those after the first `done`. If the branch is no longer at `head`, GitHub refuses."""
    trailers, skip = _trailers(task), "\n\n[skip ci]" * task.run.skips_ci
    if skip:
        task.item.notes.append(_SKIPPED)
    left = [
        Commit(f"{commit.message}{skip}\n\nSandboxd-Key: {task.key}-{n}\n{trailers}", commit.files)
        for n, commit in enumerate(commits, 1)
    ][done:]
    # GraphQL knows no modes. REST then makes them all, so that one that is not signed stops the lot.
    needs_modes = any(_has_a_mode(file) for commit in left for file in commit.files)
    for commit in left if needs_modes else ():
        head = _by_rest(task, head, commit)
    if not exists:
        task.write("POST", "/git/refs", {"ref": f"refs/heads/{name}", "sha": head})
    elif needs_modes:
        task.write("PATCH", f"/git/refs/heads/{quote(name)}", {"sha": head, "force": False})
    for commit in () if needs_modes else left:
        head = _by_graphql(task, name, head, commit)


def _has_a_mode(file: FileChange) -> bool:
    return file.new is not None and (file.new_mode != REGULAR or (file.old is not None and file.old_mode != REGULAR))


def commit_input(repository: str, name: str, head: str, commit: Commit) -> Json:
    """For createCommitOnBranch."""
    headline, _, rest = commit.message.partition("\n")
    additions = [{"path": each.path, "contents": _encoded(each.new)} for each in commit.files if each.new is not None]
    deletions = [{"path": each.path} for each in commit.files if each.new is None]
    return {
        "branch": {"repositoryNameWithOwner": repository, "branchName": name},
        "expectedHeadOid": head,
        "message": {"headline": headline, "body": rest.lstrip("\n")},
        "fileChanges": {"additions": additions, "deletions": deletions},
    }


def _by_graphql(task: Task, name: str, head: str, commit: Commit) -> str:
    given = commit_input(task.repo, name, head, commit)
    made = task.mutate("createCommitOnBranch", given, "commit { oid signature { isValid } }")["commit"]
    if not (made["signature"] or {}).get("isValid") and _UNSIGNED not in task.item.notes:
        task.item.notes.append(_UNSIGNED)
    return str(made["oid"])


def _by_rest(task: Task, head: str, commit: Commit) -> str:
    def entry(file: FileChange) -> Json:
        if file.new is None:
            return {"path": file.path, "mode": f"{file.old_mode:o}", "type": "blob", "sha": None}
        blob = task.write("POST", "/git/blobs", {"content": _encoded(file.new), "encoding": "base64"})
        return {"path": file.path, "mode": f"{file.new_mode:o}", "type": "blob", "sha": blob["sha"]}

    tree = task.client.get(f"{task.at}/git/commits/{head}")["tree"]
    if entries := [entry(file) for file in sorted(commit.files, key=lambda file: file.new is not None)]:
        tree = task.write("POST", "/git/trees", {"base_tree": tree["sha"], "tree": entries})
    made = task.write("POST", "/git/commits", {"message": commit.message, "tree": tree["sha"], "parents": [head]})
    if not made["verification"]["verified"]:
        raise Rejected(
            "GitHub did not sign a commit with an executable file, so nothing was pushed; "
            "it signs those only for the job's own token or an app's"
        )
    return str(made["sha"])


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _trailers(task: Task) -> str:
    user, host = _requester(task), urlsplit(task.context.server_url).hostname
    login = user["login"] if user else "none"
    credit = f"Co-authored-by: {login} <{user['id']}+{login}@users.noreply.{host}>\n" if user else ""
    return f"{credit}Sandboxd-Requester: {login}\nSandboxd-Run: {task.context.run_url or 'none'}"


def _requester(task: Task) -> Json | None:
    context, user = task.context, None
    if context.event == "schedule":
        where = {"path": context.workflow_path, "sha": context.sha or "HEAD", "per_page": 1}
        changes = context.workflow_path and task.client.find(f"/repos/{context.repository}/commits", **where)
        user = changes[0]["author"] if changes else None
    elif context.actor:
        user = task.client.find(f"/users/{quote(context.actor, safe='')}")
    return user if user and user["type"] == "User" else None
