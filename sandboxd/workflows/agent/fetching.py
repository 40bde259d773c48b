"""Commits that the agent needs and has no token to fetch. They become refs on the host, where no file changes."""

import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.outputs.code.checkout import COMMIT_ID
from sandboxd.outputs.code.git_access import git_environment
from sandboxd.policy.github import addresses
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field, github_context
from sandboxd.workflows.job import Job

MAX_SECONDS = 600  # of each call of git
DEPTHS = (50, 2000)  # at which a shallow checkout looks for the commit that a pull request started from


class Pull(Struct, frozen=True):
    directory: str
    branch: str  # to make in the jail
    head: str
    base: str  # whose trusted files count


class _Clone:
    def __init__(self, job: Job, directory: Path, repository: str) -> None:
        self.directory, self._url = directory, f"{addresses(job.environment)[0]}/{repository}.git"
        self._environment = git_environment(job.environment, self._url)

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                ["git", "-C", self.directory, "-c", "core.hooksPath=/dev/null", *arguments],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=MAX_SECONDS,
                check=False,
            )
        except FileNotFoundError:
            raise Refusal("this workflow needs git; install it on the runner") from None
        except subprocess.TimeoutExpired:
            raise Refusal(f"git took over {MAX_SECONDS} seconds to read {self._url}; fetch less") from None

    def ask(self, *arguments: str) -> str | None:
        return None if (done := self._run(*arguments)).returncode else done.stdout.strip()

    def commit(self, name: str) -> str | None:
        return self.ask("rev-parse", "-q", "--verify", f"{name}^{{commit}}")

    def fetch(self, refspecs: list[str], depth: int) -> None:
        """A checkout that has its whole history keeps it."""
        is_shallow = self.ask("rev-parse", "--is-shallow-repository") == "true"
        extent = [f"--depth={depth}" if depth else "--unshallow"] * is_shallow
        done = self._run("fetch", "-q", "--no-tags", "--no-recurse-submodules", *extent, "--", self._url, *refspecs)
        if done.returncode:
            said = " ".join(done.stderr.split())[-300:]
            raise Refusal(f"cannot fetch from {self._url} ({said}); the job's token needs `contents: read` on it")


def _clone(job: Job, inputs: Json) -> _Clone | None:
    def given(key: str) -> str:
        if "${{" not in (text := str(inputs.get(key) or "")):
            return text
        from sandboxd.workflows import expressions, prompt

        try:
            return expressions.fill(text, prompt.contexts_of(job.workflow, job.environment, {}))
        except ValueError as error:
            raise Refusal(f"{job.workflow.path}: checkout.{key}: {error}") from None

    directory, repository = (
        job.workspace / given("path"),
        given("repository") or job.environment.get("GITHUB_REPOSITORY"),
    )
    return _Clone(job, directory, repository) if repository and (directory / ".git").exists() else None


def fetch_branches(job: Job) -> None:
    for checkout in job.workflow.checkouts:
        if not checkout.fetch or not (clone := _clone(job, checkout.inputs)):
            continue
        depth = str(checkout.inputs.get("fetch-depth", 1))
        try:
            clone.fetch([*map(_refspec, checkout.fetch)], int(depth) if depth.isdecimal() else 1)
        except Refusal as refusal:
            if job.environment.get("GITHUB_TOKEN"):
                raise
            say(f"checkout.fetch is skipped, with no token: {refusal}")


def _refspec(pattern: str) -> str:
    if pattern == "refs/pulls/open/*":  # gh-aw's spelling
        return "+refs/pull/*/head:refs/remotes/origin/pull/*/head"
    name = pattern.removeprefix("refs/heads/")
    return f"+{name}:{name}" if name.startswith("refs/") else f"+refs/heads/{name}:refs/remotes/origin/{name}"


def fetch_pull(job: Job) -> Pull | None:
    """That which the event is about, unless the author checks out something else. Nothing is fetched twice."""
    event = github_context(job.environment)["event"]
    pull, is_comment = event.get("pull_request"), field(event, "issue", "pull_request") is not None
    if not (pull or is_comment) or (inputs := _own_checkout(job)) is None or not (clone := _clone(job, inputs)):
        return None
    pull = pull or _look_up(job, field(event, "issue", "number"))
    number, head, base = field(pull, "number"), field(pull, "head", "sha"), field(pull, "base", "sha")
    if not isinstance(number, int) or not all(re.fullmatch(COMMIT_ID, str(each)) for each in (head, base)):
        raise Refusal("the event's pull_request lacks its number, head.sha or base.sha; give a whole event")
    if not (clone.commit(head) and clone.commit(base) and clone.ask("merge-base", base, head)):
        for depth in DEPTHS:
            clone.fetch([head, base], depth)  # by id: the head may have moved since someone asked for this run
            if clone.ask("merge-base", base, head):
                break
    onto, branch = (_branch(clone, field(pull, end, "ref")) for end in ("base", "head"))
    if not branch or _repository(pull, "head") != _repository(pull, "base"):
        branch, refs = f"pull/{number}", {}  # a stranger chose a fork's name, which may be one of ours
    else:
        refs = {f"origin/{branch}": head}
    # Proposals hold the commits that these refs lack.
    refs[f"pull/{number}/head"] = head
    if onto and clone.ask("merge-base", "--is-ancestor", base, f"refs/remotes/origin/{onto}") is None:  # or stale
        refs[f"origin/{onto}"] = base
    for name, commit in refs.items():
        clone.ask("update-ref", f"refs/remotes/{name}", commit)
    # A comment's run is of the default branch, whose workflow this is. HEAD may be the pull request's by now.
    trusted = clone.commit(job.environment.get("GITHUB_SHA") or base) if is_comment else base
    return Pull(str(clone.directory), branch, head, trusted or base)


def _own_checkout(job: Job) -> Json | None:
    own = job.environment.get("GITHUB_REPOSITORY", "").lower()
    steps = [step for step in job.workflow.steps if str(step.get("uses")).lower().startswith("actions/checkout@")]
    written = [checkout.inputs for checkout in job.workflow.checkouts] + [step.get("with") or {} for step in steps]
    places = {
        str(inputs.get("path", ".")): inputs  # the last into each directory
        for inputs in written
        if str(inputs.get("repository", own)).lower().replace(" ", "") in (own, "${{github.repository}}")
    }
    inputs = next(iter(places.values()), None)
    is_pulls = inputs is not None and re.search(r"^$|pull_request|head_ref|refs/pull/", str(inputs.get("ref") or ""))
    return inputs if is_pulls else None


def _branch(clone: _Clone, name: object) -> str | None:
    is_usable = isinstance(name, str) and name.isprintable() and not name.startswith("-") and name != "HEAD"
    return str(name) if is_usable and clone.ask("check-ref-format", f"refs/heads/{name}") is not None else None


def _repository(pull: Json, end: str) -> object:
    return field(pull, end, "repo", "id") or field(pull, end, "repo", "full_name")


def _look_up(job: Job, number: object) -> Json:
    """A comment's event does not say which commits its pull request has. They are asked for once in a job."""
    if not (kept := job.directory / "pull.json").exists():
        from sandboxd.outputs.context import context_of
        from sandboxd.outputs.github import Client, Failed, token_from

        context = context_of(job.environment, None)
        try:
            with ExitStack() as stack:
                client = Client(token_from(job.environment), context, 1, stack)
                kept.write_text(json.dumps(client.get(f"/repos/{context.repository}/pulls/{number}")))
        except (Failed, Refusal) as error:
            raise Refusal(f"cannot read pull request {number}: {error}; the job needs `contents: read`") from None
    return dict(json.loads(kept.read_text()))
