"""A stand-in for GitHub's API, as a responder: `internet.site("api.github.com", GitHub())`."""

import base64
import io
import json
import re
import zipfile
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from lab import github_graphql
from lab.github_data import DATE, TOKEN, Comment, Commit, Issue, Repository, Run, sample, search, search_issues
from lab.internet import Reply, Request

Json = dict[str, Any]
API, SITE = "https://api.github.com", "https://github.com"


def _json(document: object, status: int = 200, **headers: str) -> Reply:
    return Reply(json.dumps(document).encode(), status, {"Content-Type": "application/json; charset=utf-8", **headers})


class GitHub:
    def __init__(self, repositories: list[Repository] | None = None) -> None:
        self.repositories = sample() if repositories is None else repositories

    def __getitem__(self, name: str) -> Repository:
        return {known: each for each in self.repositories for known in (each.name, *each.old_names)}[name.lower()]

    def __call__(self, request: Request) -> Reply:
        path, _, query = request.target.removeprefix("/api/v3").partition("?")
        if path.startswith("/signed/"):
            return Reply(_zipped(unquote(query)) if path.endswith(".zip") else unquote(query).encode())
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return _json({"message": "Bad credentials"}, 401)
        if request.method == "POST" and path in ("/graphql", "/api/graphql"):
            asked = json.loads(request.body)
            return _json(github_graphql.execute(self.repositories, asked["query"], asked.get("variables") or {}))
        try:
            found = self._route(request, unquote(path), dict(parse_qsl(query)))
        except LookupError:
            return _json({"message": "Not Found"}, 404)
        return found if isinstance(found, Reply) else _json(found)

    def _route(self, request: Request, path: str, parameters: dict[str, str]) -> object:
        routes = self._global_routes(parameters.get("q", ""))
        if inside := re.fullmatch("/repos/([^/]+/[^/]+)(.*)", path):
            repository, path = self[inside[1]], inside[2]
            if inside[1].lower() != repository.name:
                return _json({"message": "Moved Permanently"}, 301, Location=f"{API}/repos/{repository.name}{path}")
            routes = _Rest(self, repository).routes(parameters, request.headers.get("Accept", ""))
        for pattern, respond in routes.items():
            if match := re.fullmatch(pattern.replace("#", "([0-9]+)"), f"{request.method} {path}"):
                found = respond(*match.groups())
                return _paged(found, parameters) if isinstance(found, list) else found
        raise LookupError(path)

    def _global_routes(self, query: str) -> Json:
        def hits(items):
            return {"total_count": len(items), "incomplete_results": False, "items": items}

        def issues():
            for repository, issue in search_issues(self.repositories, query):
                fragments = [{"fragment": comment.body} for comment in issue.comments]
                yield _Rest(self, repository).issue(issue) | {"text_matches": fragments}

        covered, words = search(self.repositories, query)
        code = [
            {"path": path, "repository": _Rest(self, each).summary(), "text_matches": [{"fragment": text}]}
            for each in covered
            for path, text in each.files.items()
            if all(word in text.lower() for word in words)
        ]
        return {
            "GET /": dict,
            "GET /user": lambda: {"login": "maya", "total_private_repos": 2},
            "GET /gists": lambda: [{"id": "aa", "public": False, "description": "Notes"}],
            "GET /search/issues": lambda: hits(list(issues())),
            "GET /search/repositories": lambda: hits([_Rest(self, each).summary() for each in covered]),
            "GET /search/code": lambda: hits(code),
        }


def _zipped(log: str) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("build/1_Test.txt", log)
    return file.getvalue()


def _paged(items: list[Json], parameters: dict[str, str]) -> Reply:
    size, page = int(parameters.get("per_page", 30)), int(parameters.get("page", 1))
    onward = {"Link": f'<{API}/repositories/1/x?per_page={size}&page={page + 1}>; rel="next"'}
    return _json(items[size * (page - 1) : size * page], **(onward if len(items) > size * page else {}))


class _Rest:
    """One repository's endpoints."""

    def __init__(self, github: GitHub, repository: Repository) -> None:
        self._github, self._repository = github, repository
        self._api, self._site = f"{API}/repos/{repository.name}", f"{SITE}/{repository.name}"

    def routes(self, parameters: dict[str, str], accept: str) -> Json:
        here, issue = self._repository, self._repository.issue
        pulls, main = [each for each in here.issues if each.head], here.branches["main"]
        runs = {str(run.id): run for run in here.runs}
        workflow = {"id": 7, "name": "CI", "path": ".github/workflows/ci.yml", "state": "active"}
        release = {"id": 1, "tag_name": "v1", "name": "One", "body": "Notes", "author": {"login": "maya"}}

        def related(name, number):
            return _Rest(self._github, self._github[name]).issue(self._github[name].issue(number))

        def file(path):
            commit = here.commit(parameters.get("ref", "main"))
            text = (here.files[path] if commit is main else commit.patch).encode()
            described = {"name": path, "path": path, "sha": commit.sha, "content": base64.b64encode(text).decode()}
            return Reply(text) if ".raw" in accept else described

        def remarks(number, comments):
            quoted = {"pull_request_url": f"{self._api}/pulls/{number}", "diff_hunk": issue(number).head.patch}
            link = f"{self._site}/pull/{number}#discussion_r"
            return [self.comment(each) | quoted | {"html_url": f"{link}{each.id}"} for each in comments]

        def review_comments():
            return [comment for each in pulls for comment in remarks(each.number, each.review_comments)]

        def job(number):
            done = {"status": "completed", "conclusion": "success"}
            steps = [{"number": 1, "name": "Test", **done}]
            return {"id": int(number), "run_id": runs[number].id, "name": "build", "steps": steps, **done}

        def log(number, file):
            return Reply(status=302, headers={"Location": f"{API}/signed/{file}?{quote(runs[number].head.patch)}"})

        return {
            "GET ": self.summary,
            "GET /collaborators/(.+)/permission": lambda login: {"permission": here.permissions.get(login, "read")},
            "GET /activity": lambda: [{"actor": {"login": one}} for one in here.pushers if one == parameters["actor"]],
            "GET /issue-types": lambda: [{"id": 1, "name": "Bug"}],
            "GET /contents/(.+)": file,
            "GET /readme": lambda: file("README.md"),
            "GET /labels": lambda: [{"name": "bug"}],
            "GET /releases/(?:latest|tags/v1)": lambda: release | {"created_at": DATE, "published_at": DATE},
            "GET /issues": lambda: [self.issue(each) for each in here.issues],
            "GET /issues/#": lambda n: self.issue(issue(n)),
            "GET /issues/#/comments": lambda n: [self.comment(each) for each in issue(n).comments],
            "GET /issues/#/sub_issues": lambda n: [related(*each) for each in issue(n).sub_issues],
            "GET /pulls": lambda: [self.pull(each) for each in pulls],
            "GET /pulls/#": lambda n: Reply(issue(n).head.patch.encode()) if "diff" in accept else self.pull(issue(n)),
            "GET /pulls/#/files": lambda n: self.commit(issue(n).head)["files"],
            "GET /pulls/#/commits": lambda n: [self.commit(issue(n).head)],
            "GET /pulls/#/reviews": lambda n: remarks(n, issue(n).reviews),
            "GET /pulls/#/comments": lambda n: remarks(n, issue(n).review_comments),
            "GET /pulls/comments": review_comments,
            "GET /pulls/comments/#": lambda n: {each["id"]: each for each in review_comments()}[int(n)],
            "GET /git/ref/heads/(.+)": lambda name: {"object": {"sha": here.branches[name].sha}},
            r"GET /compare/main\.\.\.(.+)": lambda ref: {
                "status": "identical" if here.commit(ref) is main else "ahead"
            },
            "GET /commits": lambda: [self.commit(here.commit(parameters.get("sha", "main")))],
            "GET /commits/(.+)/pulls": lambda sha: [self.pull(each) for each in pulls if each.head.sha == sha],
            "GET /commits/(.+)/branches-where-head": lambda sha: [
                {"name": name} for name, head in here.branches.items() if head.sha == sha
            ],
            "GET /commits/(.+)": lambda ref: self.commit(here.commit(ref)),
            "GET /actions/workflows": lambda: {"total_count": 1, "workflows": [workflow]},
            "GET /actions/workflows/(?:7|ci.yml)": lambda: workflow,
            "GET /actions(?:/workflows/7)?/runs": lambda: {
                "total_count": len(runs),
                "workflow_runs": list(map(self.run, here.runs)),
            },
            "GET /actions/runs/#": lambda n: self.run(runs[n]),
            "GET /actions/runs/#/jobs": lambda n: {"total_count": 1, "jobs": [job(n)]},
            "GET /actions/runs/#/artifacts": lambda n: {"total_count": 0, "artifacts": []},
            "GET /actions/jobs/#": job,
            "GET /actions/jobs/#/logs": lambda n: log(n, "job.txt"),
            "GET /actions/runs/#/logs": lambda n: log(n, "run.zip"),
            "GET /check-runs/#/annotations": lambda n: [],
        }

    def summary(self) -> Json:
        here = self._repository
        return {
            "id": here.id,
            "full_name": here.name,
            "description": here.description,
            "private": here.visibility != "public",
            "visibility": here.visibility,
            "default_branch": "main",
            "html_url": self._site,
            "temp_clone_token": "made-up-clone-token",
        }

    def comment(self, comment: Comment | Issue) -> Json:
        return {
            "id": comment.id,
            "body": comment.body,
            "user": {"login": comment.author},
            "author_association": self._repository.association(comment.author),
            "html_url": f"{self._site}/issues#issuecomment-{comment.id}",
            "created_at": DATE,
        }

    def issue(self, issue: Issue) -> Json:
        described = self.comment(issue) | {
            "number": issue.number,
            "title": issue.title,
            "state": "closed" if issue.merged else "open",
            "labels": [{"name": name} for name in issue.labels],
            "comments": len(issue.comments),
            "html_url": f"{self._site}/issues/{issue.number}",
            "repository_url": self._api,
            "pinned_comment": issue.pinned and self.comment(issue.pinned),
            "parent_issue_url": issue.parent and f"{API}/repos/{issue.parent[0]}/issues/{issue.parent[1]}",
        }
        return described | ({"pull_request": {"merged_at": DATE if issue.merged else None}} if issue.head else {})

    def pull(self, pull: Issue) -> Json:
        only_of_issues = "repository_url", "pinned_comment", "parent_issue_url"
        described = {key: value for key, value in self.issue(pull).items() if key not in only_of_issues}
        fork = self.summary() | {"full_name": pull.fork or self._repository.name}
        ends = {"head": {"ref": "fix", "sha": pull.head.sha, "repo": fork}, "base": {"repo": self.summary()}}
        return described | described.pop("pull_request") | ends

    def commit(self, commit: Commit) -> Json:
        # Anyone can put a maintainer's address on a commit.
        files = [{"filename": "README.md", "patch": commit.patch}]
        return {"sha": commit.sha, "commit": {"message": commit.message}, "author": {"login": "maya"}, "files": files}

    def run(self, run: Run) -> Json:
        pulls = [each for each in self._repository.issues if each.head is run.head and not each.fork]
        return {
            "id": run.id,
            "name": "CI",
            "workflow_id": 7,
            "event": run.event,
            "status": "completed",
            "conclusion": "success",
            "display_title": run.title,
            "actor": {"login": run.actor},
            "head_sha": run.head.sha,
            "head_branch": "main",
            "head_commit": {"message": run.head.message},
            "head_repository": {"full_name": run.fork or self._repository.name, "private": False},
            "pull_requests": [{"number": each.number, "base": {"repo": {"url": self._api}}} for each in pulls],
            "jobs_url": f"{self._api}/actions/runs/{run.id}/jobs",
            "created_at": DATE,
            "updated_at": DATE,
        }
