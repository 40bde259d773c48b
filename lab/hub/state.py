"""What the stand-in holds. Things are dicts in the form that REST gives them; a key that begins with _ is not sent."""

import itertools
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from lab.hub.commits import Git

Json = dict[str, Any]
BOT, PERSON = "github-actions[bot]", "octocat"
USERS = {
    login: {"login": login, "id": number, "type": "Bot" if login.endswith("[bot]") else "User"}
    for number, login in enumerate([PERSON, "hubot", "mona", "stranger", BOT, "dependabot[bot]"], 101)
}


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class World:
    def __init__(self, directory: Path, site: str) -> None:
        self.directory, self.site = directory, site
        self.repositories: dict[str, Repository] = {}
        self.nodes: dict[str, Json] = {}
        self.ids, self._clock = itertools.count(1000), datetime.now(UTC)

    def now(self) -> str:
        """A second later each time, as if writers paused."""
        self._clock += timedelta(seconds=1)
        return f"{self._clock:%Y-%m-%dT%H:%M:%SZ}"

    def node(self, kind: str, repository: "Repository", **fields: Any) -> Json:
        if len(fields.get("body") or "") > 65_536:
            raise Refused(422, "body is too long (maximum is 65536 characters)")
        number = next(self.ids)
        made = {"id": number, "node_id": f"{kind}_{number}", "created_at": self.now(), **fields}
        self.nodes[made["node_id"]] = made = made | {"_kind": kind, "_repository": repository}
        return made


class Repository:
    def __init__(self, world: World, name: str, files: dict[str, bytes]) -> None:
        self.world, self.name, self.url = world, name, f"{world.site}/{name}"
        self.about = world.node(
            "Repository", self, full_name=name, html_url=self.url, default_branch="main", has_discussions=True
        )
        self.git = Git(world.directory / f"{name}.git")
        self.git.add("main", {**files}, "First")
        self.threads: dict[int, Json] = {}  # issues, pull requests and discussions share their numbers
        self.labels: dict[str, Json] = {}
        self.categories = [world.node("Category", self, name=n, slug=n.lower()) for n in ("General", "Ideas")]
        self.protected: set[str] = set()
        self.releases: dict[str, Json] = {}
        self.analyses: list[Json] = []
        self.runs: list[Json] = []
        self.statuses: list[Json] = []
        self.signed: set[str] = set()  # commits
        self.allows_pull_requests = self.signs = True
        self.roles = {PERSON: "admin", "hubot": "write", "mona": "write"}  # anyone else may read

    def of_kind(self, *kinds: str) -> list[Json]:
        return [each for each in self.threads.values() if each["_kind"] in kinds]

    @property
    def issues(self) -> list[Json]:
        return self.of_kind("Issue")

    @property
    def pulls(self) -> list[Json]:
        return self.of_kind("PullRequest")

    @property
    def discussions(self) -> list[Json]:
        return self.of_kind("Discussion")

    def label(self, name: str) -> Json:
        if name.lower() not in self.labels:
            self.labels[name.lower()] = self.world.node("Label", self, name=name, color="ededed")
        return self.labels[name.lower()]

    def _thread(self, kind: str, place: str, title: str, body: str, author: str, labels, **more: Any) -> Json:
        if not 0 < len(title) <= 256:
            raise Refused(422, "title is missing or too long")
        number = len(self.threads) + 1
        fields = {"number": number, "html_url": f"{self.url}/{place}/{number}", "user": USERS[author], "_comments": []}
        fields |= {"state": "open", "closed_at": None, "assignees": [], "milestone": None, "_parts": [], "_events": []}
        fields["author_association"] = "COLLABORATOR" if author in self.roles else "NONE"
        labels = [*map(self.label, labels)]
        self.threads[number] = self.world.node(kind, self, title=title, body=body, labels=labels, **fields, **more)
        return self.threads[number]

    def issue(self, title: str = "An issue", body: str = "", author: str = PERSON, labels=()) -> Json:
        return self._thread("Issue", "issues", title, body, author, labels)

    def pull(self, branch: str, title="A change", body="", author=PERSON, labels=(), base="main", draft=False) -> Json:
        ends = {"head": {"ref": branch, "repo": self.about}, "base": {"ref": base, "repo": self.about}}
        reviews = {"requested_reviewers": [], "requested_teams": [], "_reviews": [], "_lines": []}
        return self._thread("PullRequest", "pull", title, body, author, labels, draft=draft, **ends, **reviews)

    def discussion(self, title: str = "A discussion", body: str = "", author: str = PERSON, category=None) -> Json:
        category = category or self.categories[0]
        return self._thread("Discussion", "discussions", title, body, author, (), category=category)

    def _post(self, kind: str, thread: Json, among: list[Json], body: str, author: str, **more: Any) -> Json:
        fields = {"body": body, "user": USERS[author], "_thread": thread, "_hidden": None, "_replies": []}
        among.append(post := self.world.node(kind, self, **fields, **more))
        post["html_url"] = f"{thread['html_url']}#{kind.lower()}-{post['id']}"
        return post

    def comment(self, thread: Json, body: str, author: str = PERSON, under: Json | None = None) -> Json:
        if thread.get("locked") and author not in self.roles:
            raise Refused(403, "Unable to create comment because issue is locked.")
        kind = "DiscussionComment" if thread["_kind"] == "Discussion" else "IssueComment"
        return self._post(kind, thread, under["_replies"] if under else thread["_comments"], body, author, _under=under)

    def review(self, pull: Json, body: str, event: str = "COMMENT", author: str = PERSON) -> Json:
        state = {"COMMENT": "COMMENTED", "APPROVE": "APPROVED", "REQUEST_CHANGES": "CHANGES_REQUESTED"}[event]
        return self._post("PullRequestReview", pull, pull["_reviews"], body, author, state=state)

    def line_comment(self, pull: Json, body: str, author: str = PERSON, **place: Any) -> Json:
        nodes = self.world.nodes
        under = nodes.get(f"PullRequestReviewComment_{place.get('in_reply_to_id')}")
        made = self._post("PullRequestReviewComment", pull, pull["_lines"], body, author, _under=under, **place)
        if review := nodes.get(f"PullRequestReview_{place.get('pull_request_review_id')}"):
            review.setdefault("_comments", []).append(made)
        return made

    def review_thread(self, pull: Json) -> Json:
        return self.world.node("PullRequestReviewThread", self, isResolved=False, _thread=pull)

    def release(self, tag: str, body: str = "") -> Json:
        self.releases[tag] = self.world.node("Release", self, body=body, html_url=f"{self.url}/releases/tag/{tag}")
        return self.releases[tag]

    def set_state(self, thread: Json, state: str, reason: str | None = None, by: str = PERSON) -> None:
        if (thread["_kind"], state, reason) == ("Issue", "closed", None):
            reason = "completed"
        thread |= {"state": state, "state_reason": reason, "closed_at": self.world.now() if state == "closed" else None}
        self.note(thread, "ClosedEvent" if state == "closed" else "ReopenedEvent", by)

    def note(self, thread: Json, kind: str, by: str, **facts: Any) -> None:
        """An event in its timeline. The facts have GraphQL's names."""
        thread["_events"].append(self.world.node(kind, self, _actor=USERS[by], **facts))

    def add_label(self, thread: Json, name: str, by: str = PERSON) -> None:
        if (label := self.label(name)) not in thread["labels"]:
            thread["labels"].append(label)
            self.note(thread, "LabeledEvent", by, label=label)

    def remove_label(self, thread: Json, name: str, by: str = PERSON) -> None:
        thread["labels"].remove(label := {each["name"]: each for each in thread["labels"]}[name])
        self.note(thread, "UnlabeledEvent", by, label=label)

    def react(self, post: Json, content: str, by: str = PERSON) -> None:
        post.setdefault("_reactions", []).append(content)
        post.setdefault("_reacted", []).append(self.world.node("Reaction", self, content=content, user=USERS[by]))

    def edit(self, post: Json, body: str, by: str = PERSON) -> None:
        revisions = post.setdefault("_revisions", [{"diff": post["body"], "editedAt": post["created_at"]}])
        post |= {"body": body, "_editor": USERS[by], "_edited_at": self.world.now()}
        revisions.insert(0, {"diff": body, "editedAt": post["_edited_at"]})

    def delete(self, comment: Json) -> None:
        comment["_thread"]["_comments"].remove(self.world.nodes.pop(comment["node_id"]))

    def merge(self, pull: Json, by: str = PERSON) -> str:
        """It is squashed. Returns the commit."""
        sha = self.git.add(pull["base"]["ref"], self.git.files(pull["head"]["ref"]), pull["title"], by)
        self.set_state(pull, "closed", by=by)
        pull |= {"merged_at": pull["closed_at"], "merge_commit_sha": sha}
        return sha

    def advance(self, branch: str, sha: str) -> None:
        if branch in self.protected:
            raise Refused(422, "Protected branch update failed")
        self.git.move(branch, sha)
