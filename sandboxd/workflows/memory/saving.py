"""Adds a run's changes to its memory's branch, through GitHub's API, which signs them. No ref is ever forced."""

import base64
import hashlib
import random
import time
from collections.abc import Mapping
from contextlib import ExitStack
from urllib.parse import quote

from sandboxd.outputs.applying.commits import commit_input
from sandboxd.outputs.changes import REGULAR, Commit, FileChange
from sandboxd.outputs.gates.secrets import SecretGate
from sandboxd.outputs.github import Client, Failed, pause_from, token_from
from sandboxd.outputs.item import Rejected
from sandboxd.outputs.proposals import Vetted
from sandboxd.workflows.memory import branch
from sandboxd.workflows.memory.files import check_size
from sandboxd.workflows.memory.merging import merged
from sandboxd.workflows.memory.vetting import Offer, differences

ATTEMPTS = 20  # each that is lost was won by another run


def push(offer: Offer, vetted: Vetted, gate: SecretGate, environment: Mapping[str, str]) -> str:
    """Returns what came of it. Raises Rejected and Refusal."""
    memory, context = offer.memory, vetted.context
    repository = branch.repository_of(memory, environment)
    if repository.lower() == (context.repository or "").lower():
        token = token_from(environment, "${GITHUB_TOKEN}")  # the one whose commits start no workflow
    else:
        token = token_from(environment, vetted.policy.settings.general.github_token)
    # Not the attempt's number: a job that is run again must find what it wrote.
    identity = [offer.base, offer.changes, context.repository, context.run_id]
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
    trailers = f"Sandboxd-Key: {key}\nSandboxd-Run: {context.run_url or 'none'}"
    message = f"Update the memory of {' '.join(context.workflow_id.split())}\n\n{trailers}"
    with ExitStack() as stack:
        client = Client(token, context, pause_from(environment), stack)
        remote = stack.enter_context(branch.opened(memory, environment))
        _check_branch(client, repository, memory.branch)
        head = next(iter(remote.fetch()), None)
        for attempt in range(1, ATTEMPTS + 1):
            if head is None and (offer.base or not memory.creates_branch):
                raise Rejected(f"the branch {memory.branch} is gone")
            if head and remote.has_message(trailers.partition("\n")[0]):
                return f"it is on {memory.branch} already"
            if not (changes := _onto(remote, head, offer, gate)):
                return f"{memory.branch} holds it already"
            try:
                made = _commit(client, repository, memory.branch, head, Commit(message, changes))
                return f"saved on {memory.branch}, as {made[:12]}"
            except Failed:
                time.sleep(random.uniform(0, client.pause * attempt))
                if head == (head := next(iter(remote.fetch()), None)):
                    raise  # no other run got there first, and nor did this one's write land
    raise Rejected(f"other runs moved {memory.branch} {ATTEMPTS} times in a row; run this job again")


def _check_branch(client: Client, repository: str, name: str) -> None:
    found = client.find(f"/repos/{repository}/branches/{quote(name)}") or {}
    if found.get("protected") or name == client.get(f"/repos/{repository}")["default_branch"]:
        raise Rejected(f"{name} is the default branch or a protected one; choose another `branch-name`")


def _onto(remote: branch.Branch, head: str | None, offer: Offer, gate: SecretGate) -> list[FileChange]:
    theirs = remote.files(head)
    joined = {each.path: merged(each.path, each.old, each.new, theirs.get(each.path)) for each in offer.changes}
    sizes = [len(content) for content in (theirs | joined).values() if content is not None]
    check_size(len(sizes), sum(sizes))  # or no later run could restore it
    changes = differences(theirs, joined)
    examined = {each.path: each.new for each in offer.changes}
    gate.check_files([each for each in changes if each.new != examined[each.path]], "the merged memory")
    return changes


def _commit(client: Client, repository: str, name: str, head: str | None, commit: Commit) -> str:
    """GitHub refuses it if the branch is no longer at `head`."""
    if head:
        made = client.mutate("createCommitOnBranch", commit_input(repository, name, head, commit), "commit { oid }")
        return str(made["commit"]["oid"])

    def create(kind: str, **body: object) -> str:
        return str(client.write("POST", f"/repos/{repository}/git/{kind}", body).get("sha"))

    blobs = {
        file.path: create("blobs", content=base64.b64encode(file.new or b"").decode(), encoding="base64")
        for file in commit.files
    }
    tree = [{"path": path, "mode": f"{REGULAR:o}", "type": "blob", "sha": blob} for path, blob in blobs.items()]
    first = create("commits", message=commit.message, tree=create("trees", tree=tree), parents=[])
    create("refs", ref=f"refs/heads/{name}", sha=first)
    return first
