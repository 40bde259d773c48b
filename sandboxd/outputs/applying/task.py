"""One item as it is written: its token, its key, and what it may be written to."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sandboxd.outputs import marks
from sandboxd.outputs.context import Subject, Trigger
from sandboxd.outputs.github import Client, pause_from, token_from
from sandboxd.outputs.item import Item, Json, Rejected
from sandboxd.outputs.proposals import Vetted
from sandboxd.outputs.types.parts import matches

# What was written, with its `html_url`; or a function that gives it, once every item has had its turn.
Written = Json | Callable[[], Json]


@dataclass(frozen=True)
class Named:
    """What a temporary id stands for."""

    repo: str
    number: int
    subject: Subject
    is_new: bool  # if not, naming it gives no more right to it than its number would
    url: str | None = None  # of a comment


@dataclass
class Batch:
    """Items that GitHub takes in one request."""

    tasks: list["Task"] = field(default_factory=list)
    result: Json | Rejected | None = None

    def send(self, write: Callable[[], Json]) -> Json:
        if self.result is None:
            try:
                self.result = write()
            except Rejected as rejection:
                self.result = rejection
        if isinstance(self.result, Rejected):
            raise self.result
        return self.result


class Run:
    """What the items of one file share."""

    def __init__(self, vetted: Vetted, environment: Mapping[str, str], stack: ExitStack) -> None:
        self.context, self.general, self.rules = vetted.context, vetted.policy.settings.general, vetted.vetter.rules
        # Not the attempt's number: a job that is run again must find what it wrote.
        identity = [vetted.digest, self.context.repository, self.context.workflow_id, self.context.run_id]
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
        # `workflow run` writes with its author's token, whose pushes would start CI as no job's token does.
        self.skips_ci = environment.get("SANDBOXD_LOCAL") == "1"
        self.named: dict[str, Named] = {}
        self.batches: dict[tuple[object, ...], Batch] = {}
        self._environment, self._stack, self._pause = environment, stack, pause_from(environment)
        self._clients: dict[str, Client] = {}

    def client(self, setting: str | None) -> Client:
        if (token := token_from(self._environment, setting or self.general.github_token)) not in self._clients:
            self._clients[token] = Client(token, self.context, self._pause, self._stack)
        return self._clients[token]


class Task:
    """An objection stops the first write, and not the look before it: a filter may fail only because an earlier
    attempt did the work, such as removing the very label that is required.
    """

    def __init__(self, run: Run, item: Item) -> None:
        self.run, self.item, self.context = run, item, run.context
        self.fields, self.options = item.fields, item.options
        self.key = f"{run.key}-{item.number}"
        self.objection: str | None = None

    @cached_property
    def client(self) -> Client:
        return self.run.client(self.options.github_token)

    @cached_property
    def repo(self) -> str:
        """That of its target, if this run made that."""
        usual = getattr(self.options, "target_repo", None) or self.context.repository or ""
        for argument in (self.item.type.target, "parent_issue_number"):
            if named := self.run.named.get(self.fields.get(argument or "", "")):
                if not matches(named.repo, [usual, *self.options.allowed_repos]):
                    raise Rejected(f"{argument}: it is in {named.repo}, which the policy does not allow for this type")
                return named.repo
        if not (repo := self.fields.get("repo", usual)):
            raise Rejected("no repository is named; set GITHUB_REPOSITORY")
        return str(repo)

    @property
    def at(self) -> str:
        return f"/repos/{self.repo}"

    @property
    def is_home(self) -> bool:
        return self.repo.lower() == (self.context.repository or "").lower()

    @property
    def trigger(self) -> Trigger:
        """Empty for any repository but the job's."""
        return (self.is_home and self.context.trigger) or Trigger()

    @cached_property
    def repository(self) -> Json:
        return dict(self.client.get(self.at))

    @cached_property
    def number(self) -> int:
        """Of its target."""
        given = self.fields.get(self.item.type.target or "")
        if isinstance(given, str) and self.run.named[given].is_new:
            return self.run.named[given].number
        return self.check_target(self.run.named[given].number if isinstance(given, str) else given)

    def check_target(self, number: int | None) -> int:
        target = str(self.options.target)
        if target == "triggering" and self.context.trigger is None:
            raise Rejected('the target is `triggering`, but there is no event; set GITHUB_EVENT_PATH, or `target: "*"`')
        if number is None or target not in ("*", str(number), "triggering" * (number == self.trigger.number)):
            raise Rejected(f"#{number} is not the policy's target, which is `{target}`")
        return number

    def issue(self, argument: str) -> Json:
        """The one that an argument other than the target names."""
        named = self.run.named.get(given := self.fields[argument])
        if named and named.repo.lower() != self.repo.lower():
            raise Rejected(f"{argument}: it is in {named.repo}, not in {self.repo}")
        return self.as_issue(named.number if named else given, ("issue",))

    def as_issue(self, number: int, subjects: Iterable[Subject]) -> Json:
        if not (issue := self.client.find(f"{self.at}/issues/{number}")):
            raise Rejected(f"{self.repo} has no issue or pull request #{number} that the token can see")
        if ("pull_request" if "pull_request" in issue else "issue") not in subjects:
            raise Rejected(f"#{number} is {'a pull request, not an issue' if 'pull_request' in issue else 'an issue'}")
        return dict(issue)

    def target(self) -> Json:
        """As the issues API has it, filtered."""
        return self.filter(self.as_issue(self.number, self.item.type.subjects))

    def filter(self, thread: Json, labels: list[str] | None = None, prefix: str | None = None) -> Json:
        if labels is None:
            labels, prefix = self.options.required_labels, self.options.required_title_prefix
        if lacking := absent(labels, thread["labels"], "name"):
            self.objection = f"#{thread['number']} lacks the label {lacking[0]!r}, which the policy requires"
        elif not thread["title"].startswith(prefix or ""):
            self.objection = f"the title of #{thread['number']} does not begin with {prefix!r}, as the policy requires"
        return thread

    def insist(self) -> None:
        if self.objection:
            raise Rejected(self.objection)

    def write(self, method: str, path: str, body: Json | None = None) -> Any:
        self.insist()
        return self.client.write(method, self.at + path, body)

    def mutate(self, name: str, given: Json, wanted: str = "clientMutationId") -> Any:
        self.insist()
        return self.client.mutate(name, given, wanted)

    def earlier(self, posts: Iterable[Json]) -> Json | None:
        """What an earlier attempt wrote for this item, which the filters admitted then."""
        for post in posts:
            if marks.has(post, marks.KEY, self.key) and self.client.wrote(post):
                self.objection = None
                return post
        return None

    def own(self, posts: Iterable[Json], role: str | None = None) -> list[Json]:
        """This workflow's. Anyone can paste a mark, so the author counts too."""
        wanted = marks.safe(self.context.workflow_id), role
        marked = (post for post in posts if (marks.of(post, marks.WORKFLOW), marks.of(post, marks.ROLE)) == wanted)
        return [post for post in marked if self.client.wrote(post)]

    def older(self, posts: Iterable[Json], than: Json, role: str | None = None) -> list[Json]:
        """This workflow's, from earlier runs."""
        return [post for post in self.of_other_runs(posts, role) if post["created_at"] <= than["created_at"]]

    def of_other_runs(self, posts: Iterable[Json], role: str | None = None) -> list[Json]:
        own = self.own(posts, role)
        return [post for post in own if not (marks.of(post, marks.KEY) or "").startswith(self.run.key)]

    def name(self, thread: Json, subject: Subject, is_new: bool = True, url: str | None = None) -> None:
        if name := self.fields.get("temporary_id"):
            self.run.named[name] = Named(self.repo, thread["number"], subject, is_new, url)

    def batch(self, *place: object) -> Batch:
        return self.run.batches.setdefault((self.repo.lower(), *place), Batch())


def absent(wanted: Iterable[str], present: Iterable[Json] | None, key: str) -> list[str]:
    """GitHub ignores case in labels and logins."""
    have = {each[key].lower() for each in present or ()}
    return [name for name in wanted if name.lower() not in have]
