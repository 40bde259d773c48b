"""The REST API. Each method is named for its operation in GitHub's description, which gives its path."""

import base64
import difflib
import gzip
import hashlib
import json
import re
from datetime import UTC, datetime

from lab.hub import search
from lab.hub.state import USERS, Json, Refused, Repository, World

OPERATIONS = {}
_AGENT = {"copilot-swe-agent[bot]": {"login": "Copilot"}, "copilot-pull-request-reviewer[bot]": {"login": "Copilot"}}


def serves(*names: str):
    def register(method):
        OPERATIONS.update(dict.fromkeys(names, method))
        return method

    return register


def sent(value):
    if isinstance(value, dict):
        return {key: sent(each) for key, each in value.items() if not key.startswith("_")}
    return [*map(sent, value)] if isinstance(value, list) else value


def as_issue(thread: Json) -> Json:
    issue = {key: value for key, value in thread.items() if key not in ("head", "base") and "requested" not in key}
    return issue | ({"pull_request": {}} if "head" in thread else {})


def _people(logins: list[str]) -> list[Json]:
    """GitHub drops those whom it cannot assign."""
    known = {login: user for login, user in USERS.items() if login != "stranger"} | _AGENT
    return [known[login] for login in logins if login in known]


class Rest:
    """One request. `given` has the parameters of its path and query, and the fields of its body."""

    def __init__(self, world: World, repository: Repository, login: str, given: Json) -> None:
        self.world = world
        self.repo, self.git, self.login, self.given = repository, repository and repository.git, login, given

    def _thread(self) -> Json:
        kinds = ("PullRequest",) if "pull_number" in self.given else ("Issue", "PullRequest")
        thread = self.repo.threads[int(self.given.get("pull_number") or self.given["issue_number"])]
        if thread["_kind"] not in kinds:
            raise KeyError(thread["number"])
        return thread

    def _pull(self, pull: Json) -> Json:
        head, base = (pull[end] | {"sha": self.git.branches.get(pull[end]["ref"])} for end in ("head", "base"))
        return pull | {"head": head, "base": base}

    @serves("users/get-by-username")
    def user(self):
        return USERS[self.given["username"]]

    @serves("repos/get")
    def repository(self):
        return self.repo.about

    @serves("repos/get-collaborator-permission-level")
    def role(self):
        user = USERS[self.given["username"]]
        role = self.repo.roles.get(user["login"], "read" if user["type"] == "User" else "")
        levels = {"admin": "admin", "triage": "read", "read": "read", "": "none"}  # any other role is built on write
        return {"permission": levels.get(role, "write"), "role_name": role, "user": user}

    @serves("issues/lock")
    def lock(self):
        self._thread()["locked"] = True

    @serves("issues/unlock")
    def unlock(self):
        self._thread()["locked"] = False

    @serves("search/issues-and-pull-requests")
    def search(self):
        found = search.threads(self.world, self.given["q"])
        items = [*map(as_issue, found[: int(self.given.get("per_page", 30))])]
        return {"total_count": len(found), "incomplete_results": False, "items": items}

    @serves("issues/list-for-repo")
    def issues(self):
        state, creator = self.given.get("state", "open"), self.given.get("creator")
        return [
            as_issue(each)
            for each in reversed(self.repo.of_kind("Issue", "PullRequest"))
            if state in ("all", each["state"]) and creator in (None, each["user"]["login"])
            if (each["closed_at"] or each["created_at"]) >= self.given.get("since", "")
        ]

    @serves("issues/get")
    def issue(self):
        return as_issue(self._thread())

    @serves("issues/create")
    def create_issue(self):
        return self.repo.issue(self.given["title"], self.given["body"], self.login, self.given.get("labels", ()))

    @serves("issues/update", "pulls/update")
    def update(self):
        thread, given = self._thread(), self.given
        forms = {
            "title": str,
            "body": str,
            "duplicate_issue_id": int,
            "labels": lambda names: [*map(self.repo.label, names)],
            "assignees": _people,
            "milestone": lambda number: {"number": number},
            "type": lambda name: {"name": name} if name in ("Bug", "Feature", "Task") else None,
        }
        thread |= {name: form(given[name]) for name, form in forms.items() if name in given}
        if "state" in given:
            self.repo.set_state(thread, given["state"], given.get("state_reason"), self.login)
        return self._pull(thread) if "pull_number" in given else as_issue(thread)

    @serves("issues/list-comments")
    def comments(self):
        return self._thread()["_comments"]

    @serves("issues/create-comment")
    def comment(self):
        return self.repo.comment(self._thread(), self.given["body"], self.login)

    @serves("issues/list-labels-for-repo")
    def labels(self):
        return [*self.repo.labels.values()]

    @serves("issues/add-labels")
    def add_labels(self):
        for name in self.given["labels"]:
            self.repo.add_label(self._thread(), name, self.login)
        return self._thread()["labels"]

    @serves("issues/remove-label")
    def remove_label(self):
        self.repo.remove_label(self._thread(), self.given["name"], self.login)
        return self._thread()["labels"]

    @serves("issues/add-assignees")
    def assign(self):
        (thread := self._thread())["assignees"] += _people(self.given["assignees"])
        return as_issue(thread)

    @serves("issues/list-sub-issues")
    def parts(self):
        return self._thread()["_parts"]

    @serves("issues/add-sub-issue")
    def add_part(self):
        part = self.repo.world.nodes[f"Issue_{self.given['sub_issue_id']}"]
        if part.get("_has_parent"):
            raise Refused(422, "Sub issue may only have one parent")
        part["_has_parent"] = True
        self._thread()["_parts"].append(part)
        return self._thread()

    @serves("pulls/get")
    def pull(self):
        return self._pull(self._thread())

    @serves("pulls/list")
    def pulls(self):
        branch = self.given["head"].partition(":")[2]
        return [
            self._pull(each) for each in self.repo.pulls if (each["head"]["ref"], each["state"]) == (branch, "open")
        ]

    @serves("pulls/create")
    def create_pull(self):
        given, branches = self.given, self.git.branches
        if not self.repo.allows_pull_requests:
            raise Refused(403, "GitHub Actions is not permitted to create or approve pull requests.")
        if not {given["head"], given["base"]} <= branches.keys():
            raise Refused(422, "no such branch")
        if branches[given["head"]] in self.git.history(given["base"]):
            raise Refused(422, f"No commits between {given['base']} and {given['head']}")
        if any(each["head"]["ref"] == given["head"] and each["state"] == "open" for each in self.repo.pulls):
            raise Refused(422, "A pull request already exists")
        fields = {name: given[name] for name in ("title", "body", "base", "draft")}
        return self._pull(self.repo.pull(given["head"], author=self.login, **fields))

    @serves("pulls/list-files")
    def files(self):
        pull = self._thread()
        ours = set(self.git.history(pull["base"]["ref"]))
        start = next(sha for sha in self.git.history(pull["head"]["ref"]) if sha in ours)
        old, new = self.git.files(start), self.git.files(pull["head"]["ref"])

        def patch(path):
            sides = (each.get(path, b"").decode(errors="replace").splitlines() for each in (old, new))
            return "\n".join([*difflib.unified_diff(*sides, lineterm="")][2:])

        def described(path):
            status = "added" if path not in old else "modified" if path in new else "removed"
            content = (old | new)[path]
            sha = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            return {"filename": path, "patch": patch(path), "status": status, "sha": sha}

        return [described(path) for path in sorted(old | new) if old.get(path) != new.get(path)]

    @serves("pulls/request-reviewers")
    def ask(self):
        pull = self._thread()
        if len(people := _people(self.given["reviewers"])) < len(self.given["reviewers"]):
            raise Refused(422, "Reviews may only be requested from collaborators.")
        pull["requested_reviewers"] += people
        pull["requested_teams"] += [{"slug": slug} for slug in self.given["team_reviewers"]]
        return self._pull(pull)

    @serves("pulls/list-reviews")
    def reviews(self):
        return self._thread()["_reviews"]

    @serves("pulls/create-review")
    def review(self):
        pull, lines = self._thread(), self.given.get("comments", ())
        if self.given["event"] != "COMMENT" and pull["user"]["login"] == self.login:
            raise Refused(422, "Can not request changes on your own pull request")
        if not {each["path"] for each in lines} <= {each["filename"] for each in self.files()}:
            raise Refused(422, "Path could not be resolved")
        review = self.repo.review(pull, self.given["body"], self.given["event"], self.login)
        for each in lines:
            self.repo.line_comment(pull, author=self.login, pull_request_review_id=review["id"], **each)
        return review

    @serves("pulls/dismiss-review")
    def dismiss(self):
        review = {each["id"]: each for each in self._thread()["_reviews"]}[int(self.given["review_id"])]
        if review["state"] not in ("APPROVED", "CHANGES_REQUESTED"):
            raise Refused(422, f"Can not dismiss a {review['state'].lower()} pull request review")
        review["state"] = "DISMISSED"
        self.repo.note(self._thread(), "ReviewDismissedEvent", self.login, _review=review)
        return review

    @serves("pulls/list-review-comments")
    def lines(self):
        return self._thread()["_lines"]

    @serves("pulls/create-reply-for-review-comment")
    def reply(self):
        first = self.repo.world.nodes[f"PullRequestReviewComment_{self.given['comment_id']}"]
        if "in_reply_to_id" in first:
            raise Refused(422, "Replies to replies are not supported")
        return self.repo.line_comment(first["_thread"], self.given["body"], self.login, in_reply_to_id=first["id"])

    @serves("repos/get-branch")
    def branch(self):
        name = self.given["branch"]
        return {"name": name, "commit": {"sha": self.git.branches[name]}, "protected": name in self.repo.protected}

    @serves("repos/rename-branch")
    def rename(self):
        old, new = self.given["branch"], self.given["new_name"]
        self._create_branch(new, self.git.branches[old])
        self.git.move(old, None)
        return {"name": new}

    @serves("repos/list-commits")
    def commits(self):
        def touches(sha):
            versions = [self.git.at(each, path) for each in (sha, *(p.decode() for p in self.git[sha].parents))]
            return versions[0] != (versions[1:] or [None])[0]

        def date(sha):
            return f"{datetime.fromtimestamp(self.git[sha].commit_time, UTC):%Y-%m-%dT%H:%M:%SZ}"

        path = self.given.get("path")
        return [
            {
                "sha": sha,
                "commit": {"message": self.git.message(sha), "committer": {"date": date(sha)}},
                "author": USERS.get(self.git[sha].author.decode().partition(" <")[0]),
            }
            for sha in self.git.history(self.given.get("sha", "HEAD"))
            if (not path or touches(sha)) and date(sha) >= self.given.get("since", "")
        ]

    @serves("repos/compare-commits-with-basehead")
    def compare(self):
        base, head = (set(self.git.history(each)) for each in self.given["basehead"].split("..."))
        return {"status": [["diverged", "behind"], ["ahead", "identical"]][base <= head][head <= base]}

    @serves("git/get-commit")
    def commit(self):
        sha = self.given["commit_sha"]
        return {"tree": {"sha": self.git.tree_of(sha)}, "message": self.git.message(sha)}

    @serves("git/create-blob")
    def create_blob(self):
        return {"sha": self.git.blob(base64.b64decode(self.given["content"]))}

    @serves("git/create-tree")
    def create_tree(self):
        changes = {each["path"]: each["sha"] and (int(each["mode"], 8), each["sha"]) for each in self.given["tree"]}
        return {"sha": self.git.tree(self.given.get("base_tree"), changes)}

    @serves("git/create-commit")
    def create_commit(self):
        sha = self.git.commit(self.given["tree"], self.given["parents"], self.given["message"], self.login)
        if USERS[self.login]["type"] == "Bot" and not {"author", "committer"} & self.given.keys():
            self.repo.signed.add(sha)
        return {"sha": sha, "verification": {"verified": sha in self.repo.signed}}

    @serves("git/create-ref")
    def create_ref(self):
        self._create_branch(self.given["ref"].removeprefix("refs/heads/"), self.given["sha"])
        return {"ref": self.given["ref"]}

    def _create_branch(self, name: str, sha: str) -> None:
        if name in self.git.branches or not re.fullmatch(r"[\w-]+([/.][\w-]+)*", name):
            raise Refused(422, "Reference already exists, or is not valid")
        self.git.move(name, sha)

    @serves("git/update-ref")
    def update_ref(self):
        name = self.given["ref"].removeprefix("heads/")
        if not self.given.get("force") and self.git.branches[name] not in self.git.history(self.given["sha"]):
            raise Refused(422, "Update is not a fast forward")
        self.repo.advance(name, self.given["sha"])
        return {"ref": f"refs/heads/{name}"}

    @serves("repos/get-release-by-tag")
    def release(self):
        return self.repo.releases[self.given["tag"]]

    @serves("repos/update-release")
    def update_release(self):
        (release := self.repo.world.nodes[f"Release_{self.given['release_id']}"])["body"] = self.given["body"]
        return release

    @serves("code-scanning/list-recent-analyses")
    def analyses(self):
        if not self.repo.analyses:
            raise Refused(404, "no analysis found")
        return [each for each in self.repo.analyses if each["tool"]["name"] == self.given["tool_name"]]

    @serves("code-scanning/upload-sarif")
    def upload(self):
        [run] = json.loads(gzip.decompress(base64.b64decode(self.given["sarif"])))["runs"]
        self.repo.analyses.append({"tool": run["tool"]["driver"], "ref": self.given["ref"], "_results": run["results"]})
        return {"id": str(len(self.repo.analyses))}

    @serves("code-scanning/get-sarif")
    def upload_status(self):
        return {"processing_status": "complete"}

    @serves("actions/get-workflow")
    def workflow(self):
        if not self.git.at("main", path := f".github/workflows/{self.given['workflow_id']}"):
            raise KeyError(path)
        return {"path": path}

    @serves("actions/create-workflow-dispatch")
    def dispatch(self):
        run = {"id": next(self.repo.world.ids), "head_branch": self.given["ref"], "_inputs": self.given["inputs"]}
        self.repo.runs.insert(0, run | self.workflow())

    @serves("actions/list-workflow-runs")
    def runs(self):
        return {"workflow_runs": [each for each in self.repo.runs if each["path"] == self.workflow()["path"]]}

    @serves("actions/download-job-logs-for-workflow-run")
    def log(self):
        """A run has one job, with the run's id."""
        return {str(each["id"]): each for each in self.repo.runs}[self.given["job_id"]]["_log"]

    @serves("actions/get-job-for-workflow-run")
    def job(self):
        return {"id": int(self.given["job_id"]), "run_id": int(self.given["job_id"])}

    @serves("actions/get-workflow-run")
    def run(self):
        return {str(each["id"]): each for each in self.repo.runs}[self.given["run_id"]]

    @serves("repos/list-commit-statuses-for-ref")
    def statuses(self):
        return [each for each in self.repo.statuses if each["sha"] == self.git.resolve(self.given["ref"])]

    @serves("repos/create-commit-status")
    def create_status(self):
        self.repo.statuses.insert(0, self.given)
        return self.given
