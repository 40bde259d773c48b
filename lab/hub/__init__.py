"""A stand-in GitHub that takes writes, and checks each request against GitHub's published descriptions.

hub = Hub(directory)                    # has acme/app, whose main holds FILES
internet.site("api.github.com", hub)
internet.site("github.com", hub.remote) # git clone https://github.com/acme/app.git; or hub.app.git.path
issue = hub.app.issue("It crashes")
environment = hub.environment(issue)    # of a job that this issue started
...
hub.app.issues, hub.app.pulls, issue["_comments"], hub.app.git.files("main"), hub.writes
assert hub.violations == []
"""

import json
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode

from lab import internet
from lab.git import git_server
from lab.hub import published
from lab.hub.graph import Graph
from lab.hub.rest import OPERATIONS, Rest, sent
from lab.hub.state import BOT, PERSON, Json, Refused, Repository, World
from lab.internet import Reply, Request

TOKEN, PERSONAL_TOKEN = "made-up-token-of-the-job-7Qx2", "made-up-token-of-a-person-9Lk4"
FILES = {
    "app.py": b"def main():\n    return 1\n",
    "README.md": b"# App\n",
    ".github/workflows/triage.lock.yml": b"name: Triage\n",
    ".github/workflows/deploy.yml": b"name: Deploy\n",
}
_LOGINS = {TOKEN: BOT, PERSONAL_TOKEN: "hubot"}

internet._Handler.do_PATCH = internet._Handler.exchange


def reply(document: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    return Reply(json.dumps(document).encode(), status, {"Content-Type": "application/json", **(headers or {})})


class Hub:
    def __init__(self, directory: Path, site: str = "https://github.com") -> None:
        self._operations = published.operations(frozenset(OPERATIONS))
        published.schema()
        self._world, self._lock = World(directory, site), threading.Lock()
        self.app = self.repository("acme/app")
        self.remote = git_server(directory)
        self.requests, self.page_size = 0, 100
        self.writes: list[str] = []  # those that landed, such as `issues/create` and `createDiscussion`
        self.violations: list[str] = []
        # By a request's number, from 1, or its operation's name, and used once. Each may stall, or give another reply.
        self.before: dict[int | str, Callable[[], Reply | None]] = {}
        self.after: dict[int | str, Callable[[], Reply | None]] = {}

    def repository(self, name: str, files: dict[str, bytes] = FILES) -> Repository:
        self._world.repositories[name.lower()] = made = Repository(self._world, name, files)
        return made

    def environment(self, about: Json | None = None) -> dict[str, str]:
        """Of a job in acme/app, started by that issue, pull request or discussion, or else by hand."""
        subject = about and {"Issue": "issue", "PullRequest": "pull_request"}.get(about["_kind"], "discussion")
        event = self._world.directory / f"event-{about['number'] if about else 0}.json"
        event.write_text(json.dumps({subject: sent(about)} if about else {}))
        job = {
            "TOKEN": TOKEN,
            "SERVER_URL": self._world.site,
            "REPOSITORY": self.app.name,
            "WORKFLOW": "Triage",
            "WORKFLOW_REF": f"{self.app.name}/.github/workflows/triage.lock.yml@refs/heads/main",
            "RUN_ID": "4242",
            "ACTOR": PERSON,
            "REF": "refs/heads/main",
            "SHA": self.app.git.branches["main"],
            "EVENT_NAME": {"issue": "issues", None: "workflow_dispatch"}.get(subject, subject),
            "EVENT_PATH": str(event),
        }
        return {f"GITHUB_{name}": value for name, value in job.items()} | {"SANDBOXD_WRITE_PAUSE": "0"}

    def __call__(self, request: Request) -> Reply:
        with self._lock:
            self.requests = number = self.requests + 1
        if not (login := _LOGINS.get(request.headers.get("Authorization", "").rpartition(" ")[2])):
            return reply({"message": "Bad credentials"}, 401)
        try:
            name, is_write, carry_out = self._parse(request, login)
            if instead := _hook(self.before, number, name):
                return instead
            with self._lock:
                answer, landed = carry_out()
                self.writes += [name] * (is_write and landed)
        except published.Violation as violation:
            self.violations.append(str(violation))
            return reply({"message": f"Invalid request: {violation}"}, 422)
        return _hook(self.after, number, name) or answer

    def _parse(self, request: Request, login: str):
        path, _, query = request.target.removeprefix("/api/v3").partition("?")
        body, query = json.loads(request.body or "null"), dict(parse_qsl(query))
        if request.method == "POST" and path in ("/graphql", "/api/graphql"):
            document = published.document(body["query"])
            [operation] = (each for each in document.definitions if each.kind == "operation_definition")

            def execute():
                result = Graph(self._world, login).execute(document, body.get("variables") or {})
                return reply(result), "errors" not in result

            return operation.selection_set.selections[0].name.value, operation.operation.value == "mutation", execute
        for operation in self._operations:
            if operation.method == request.method and (found := operation.pattern.fullmatch(path)):
                operation.check(query, body)
                given = {name: unquote(value) for name, value in found.groupdict().items()} | query | (body or {})
                return operation.name, request.method != "GET", partial(self._rest, operation.name, login, given, query)
        raise published.Violation(f"nothing here serves {request.method} {path}")

    def _rest(self, name: str, login: str, given: Json, query: Json) -> tuple[Reply, bool]:
        try:
            repository = "repo" in given and self._world.repositories[f"{given['owner']}/{given['repo']}".lower()]
            answer = OPERATIONS[name](Rest(self._world, repository, login, given))
        except KeyError:
            return reply({"message": "Not Found"}, 404), False
        except Refused as refusal:
            return reply({"message": str(refusal)}, refusal.status), False
        if isinstance(answer, bytes):
            return Reply(answer), True
        headers = {}
        if isinstance(answer, list):
            size, page = min(int(given.get("per_page", 30)), self.page_size), int(given.get("page", 1))
            if len(answer) > page * size:  # as on GitHub, the link's path is not the one that was asked for
                headers["Link"] = (
                    f'<{self._world.site}/repositories/1?{urlencode(query | {"page": page + 1})}>; rel="next"'
                )
            answer = answer[(page - 1) * size : page * size]
        return Reply(status=204) if answer is None else reply(sent(answer), headers=headers), True


def _hook(hooks: dict, *keys: int | str) -> Reply | None:
    return next((hooks.pop(key)() for key in keys if key in hooks), None)
