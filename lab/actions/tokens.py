"""The stand-in GitHub as jobs meet it: each has a token of its own, good only for the job's `permissions`.

Reads are held to them too, as only those of a private repository are on GitHub.
"""

import base64
import re
from pathlib import Path

from lab.hub import TOKEN, Hub, reply
from lab.hub.state import Json
from lab.internet import Reply, Request

JOB_TOKEN = "made-up-token-of-a-run-5Hd8"  # act has one for a whole run, and each job adds "-" and its name

_KINDS = {"Issue": "issues", "PullRequest": "pull-requests", "Discussion": "discussions"}
# By how the name of an operation starts. Anyone may use those with no scope, and the first match counts.
_SCOPES = {
    r"users/|search/|repos/get$|repos/get-collaborator": (),
    r"issues/list-labels-for-repo|issues/list-for-repo": ("issues", "pull-requests"),
    r"issues/": ("issues",),
    r"pulls/": ("pull-requests",),
    r"repos/.*commit-status": ("statuses",),
    r"repos/|git/|createCommitOnBranch": ("contents",),
    r"actions/": ("actions",),
    r"code-scanning/": ("security-events",),
    r"createDiscussion": ("discussions",),
}
_FIELDS = {r"\bissues?\(": "issues", r"\bpullRequests?\(": "pull-requests", r"\bdiscussion\w*\(": "discussions"}


class GuardedHub(Hub):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.app.about |= {"private": False, "visibility": "public"}
        self.permissions: dict[str, Json] = {}  # by job
        self.writers: set[str] = set()  # the jobs that tried to write
        self.denied: list[str] = []

    def __call__(self, request: Request) -> Reply:
        if not (job := self._job(request)):
            return reply({"message": "Bad credentials"}, 401)
        request.headers["Lab-Job"] = job
        request.headers.replace_header("Authorization", f"Bearer {TOKEN}")
        return super().__call__(request)

    def git(self, request: Request) -> Reply:
        """The responder for github.com."""
        if not (job := self._job(request)):
            return Reply(status=401, headers={"WWW-Authenticate": 'Basic realm="GitHub"'})
        is_allowed = self._allows(job, "git", "git-receive-pack" in request.target, [("contents",)])
        return self.remote(request) if is_allowed else Reply(status=403)

    def _job(self, request: Request) -> str | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":
            token = base64.b64decode(token).decode().partition(":")[2]
        return next((job for job in self.permissions if token == f"{JOB_TOKEN}-{job}"), None)

    def _parse(self, request: Request, login: str):
        name, is_write, carry_out = super()._parse(request, login)
        if self._allows(request.headers["Lab-Job"], name, is_write, self._needs(name, request)):
            return name, is_write, carry_out
        return name, is_write, lambda: (reply({"message": "Resource not accessible by integration"}, 403), False)

    def _needs(self, name: str, request: Request) -> list[tuple[str, ...]]:
        """One scope of each group. An issue's endpoints serve pull requests too, under their scope."""
        if (number := re.search(r"/issues/(\d+)", request.target)) and (thread := self.app.threads.get(int(number[1]))):
            return [(_KINDS[thread["_kind"]],)]
        for start, scopes in _SCOPES.items():
            if re.match(start, name):
                return [scopes] * bool(scopes)
        assert "/" not in name, f"no scope is known for {name}"
        text = request.body.decode()
        nodes = [self._world.nodes[each] for each in re.findall(r'"([A-Za-z]+_\d+)"', text)]
        kinds = {node.get("_thread", node)["_kind"] for node in nodes} & _KINDS.keys()
        return [(_KINDS[kind],) for kind in kinds] + [(_FIELDS[each],) for each in _FIELDS if re.search(each, text)]

    def _allows(self, job: str, name: str, is_write: bool, needs: list[tuple[str, ...]]) -> bool:
        self.writers |= {job} if is_write else set()
        enough = ("write",) if is_write else ("read", "write")
        lacking = [group for group in needs if not any(self.permissions[job].get(each) in enough for each in group)]
        self.denied += [f"{job} needs {' or '.join(group)}: {enough[0]} for {name}" for group in lacking]
        return not lacking
