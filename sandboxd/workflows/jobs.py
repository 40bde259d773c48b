"""The keys that Actions itself carries out: steps, jobs, checkouts, caches and runtimes. Their shapes are checked."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, field

from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.values import Strict
from sandboxd.workflows.authored import is_checkout, is_head_in_workspace
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.keys import check_known, drop, mapping
from sandboxd.workflows.model import Checkout
from sandboxd.workflows.variables import paths_in

MAX_JOBS = 100
_STAGES = ("activation", "agent", "detection", "safe_outputs", "conclusion")
_CHECKOUT_INPUTS = """
    repository ref path token ssh-key fetch-depth fetch-tags filter sparse-checkout sparse-checkout-cone-mode
    submodules lfs clean
""".split()
_CHUNK = "upload-chunk-size"
_AT_BASE = "ignored, since steps and tools run the base's code; the jail has the pull request's"
# On any other event, GitHub gives a run on the default branch a token that only reads the cache.
_MAY_SAVE_CACHES = """
    delete merge_group page_build pull_request push registry_package repository_dispatch schedule workflow_call
    workflow_dispatch
""".split()


class Step(Strict, frozen=True):
    id: Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*$")] | None = None
    name: Any = None
    condition: str | bool | None = field(default=None, name="if")
    uses: str | None = None
    inputs: Json | None = field(default=None, name="with")
    run: str | None = None
    shell: str | None = None
    working_directory: str | None = None
    env: Json | str | None = None
    continue_on_error: Any = None
    timeout_minutes: Any = None

    def __post_init__(self) -> None:
        if bool(self.uses) == bool(self.run):
            raise ValueError("a step has exactly one of `run` and `uses`")


class _Defaults(Strict, frozen=True):
    run: dict[str, str] = field(default_factory=dict)


class Job(Strict, frozen=True):
    name: Any = None
    needs: str | list[str] | None = None
    condition: str | bool | None = field(default=None, name="if")
    runs_on: Any = None
    permissions: str | dict[str, str] | None = None
    environment: Any = None
    concurrency: Any = None
    outputs: Json | None = None
    env: Json | str | None = None
    defaults: _Defaults | None = None
    timeout_minutes: Any = None
    strategy: Any = None
    continue_on_error: Any = None
    container: Any = None
    services: Any = None
    setup_steps: list[Step] | None = None
    pre_steps: list[Step] | None = None
    steps: list[Step] | None = None
    uses: str | None = None
    inputs: Json | None = field(default=None, name="with")
    secrets: Any = None


def steps(given: object, at: Location, warn: Warn | None = None) -> list[Json]:
    """`warn` is for those that go in a job of ours, whose workspace the lock keeps at the base."""
    for index, step in enumerate(listed(given)):
        convert_at((*at, index), step, Step)
        if warn and is_checkout(step) and is_head_in_workspace(step.get("with") or {}):
            warn((*at, index, "with", "ref"), f"{_AT_BASE}. For a copy of it here, add a `path`")
    return [_without_nulls(step) for step in listed(given)]


def checked(name: str, job: Json, at: Location) -> Json:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,99}", name):
        raise Invalid(at, "a job's name is a letter or _, then letters, digits, - or _")
    convert_at(at, job, Job)
    job = _without_nulls(job)
    own = [step for key in ("setup-steps", "pre-steps", "steps") for step in steps(job.pop(key, None), (*at, key))]
    if bool(own) == ("uses" in job):
        raise Invalid(at, "a job has exactly one of `steps` and `uses`")
    return job | ({"steps": own} if own else {})


def authors(keys: Json) -> tuple[dict[str, Json], Json]:
    """The author's jobs, and what is added to the agent's."""
    made, agents = {}, {}
    if len(given := mapping(keys, "jobs")) > MAX_JOBS:
        raise Invalid(("jobs",), f"a workflow may have {MAX_JOBS} jobs; move some to a workflow that one of them calls")
    for name in given:
        at, job, stage = ("jobs", name), mapping(given, name, ("jobs",)), name.replace("-", "_")
        if stage in ("pre_activation", "agent"):
            more = ("steps", "outputs") if stage == "pre_activation" else ("needs", "if", "timeout-minutes")
            check_known(job, at, "setup-steps", "pre-steps", *more)
            convert_at(at, job, Job)
            own = [each for key in ("setup-steps", "pre-steps", "steps") for each in steps(job.pop(key, None), at)]
            if stage == "agent":
                agents = _without_nulls(job) | {"steps": own}
            else:
                made[stage] = {"steps": own, "outputs": job.get("outputs") or {}}
        elif stage in _STAGES:
            raise Invalid(at, "only sandboxd runs in this job; make a job of your own, with another name")
        else:
            made[name] = checked(name, job, at)
    for name in listed(agents.pop("needs", None)):  # it waits for them all anyway
        if name not in (*made, "activation"):
            raise Invalid(("jobs", "agent", "needs"), f"no job is named {name[:100]}; add it under `jobs`")
    return made, agents


def checkouts(given: object, warn: Warn, events: Iterable[str] = ()) -> list[Checkout]:
    """The workflow's own repository comes first, unless one of these takes its place."""
    if given is False:
        return []
    made: dict[str, Checkout] = {"": Checkout()}
    named = set()
    for index, entry in enumerate([] if given is True else listed(given)):
        at: Location = ("checkout", index) if isinstance(given, list) else ("checkout",)
        inputs = {"token" if key == "github-token" else key: value for key, value in _without_nulls(entry).items()}
        ignored = dict.fromkeys(("force-clean-git-credentials", "persist-credentials"), "credentials are never kept")
        ignored["current"] = "the agent starts in the workspace; name the directory in the prompt"
        drop(inputs, at, warn, ignored, {})
        has_pulls = any(event.startswith(("pull_request", "issue_comment")) for event in events)
        if inputs.pop("pull-request", True) is False and has_pulls:
            raise Invalid((*at, "pull-request"), "the jail always has the pull request's head; remove this")
        check_known(inputs, at, *_CHECKOUT_INPUTS, "fetch", "wiki")
        fetch = convert_at((*at, "fetch"), listed(inputs.pop("fetch", None)), list[str])
        if inputs.pop("wiki", False):
            inputs["repository"] = f"{inputs.get('repository', '${{ github.repository }}')}.wiki"
        if isinstance(inputs.get("sparse-checkout"), list):
            inputs["sparse-checkout"] = "\n".join(map(str, inputs["sparse-checkout"]))
        for key, value in inputs.items():
            if isinstance(value, dict | list):
                raise Invalid((*at, key), "expected a single value")
            paths_in(str(value), (*at, key))
        path = str(inputs.get("path", "")).removeprefix("./").rstrip("/.")
        if is_head_in_workspace(inputs):
            warn((*at, "ref"), _AT_BASE)
            inputs = {key: value for key, value in inputs.items() if key not in ("ref", "repository")}
        if path in named:  # the workflow's own entry comes before an import's
            inputs, fetch = inputs | made[path].inputs, [*dict.fromkeys(made[path].fetch + fetch)]
        named.add(path)
        made[path] = Checkout(inputs=inputs, fetch=fetch)
    return [*made.values()]


def caches(given: object, warn: Warn) -> list[Json]:
    """As steps."""
    made = []
    for index, entry in enumerate(listed(given)):
        at: Location = ("cache", index) if isinstance(given, list) else ("cache",)
        check_known(entry, at, "key", "path", "restore-keys", "fail-on-cache-miss", "lookup-only", "name", _CHUNK)
        if not (entry.get("key") and entry.get("path")):
            raise Invalid(at, "a cache needs a `key` and a `path`")
        warn(at, "this is restored and never saved, since the agent could change it; save it in another workflow")
        inputs = {key: "\n".join(map(str, listed(each))) for key, each in entry.items() if key not in ("name", _CHUNK)}
        made.append({"uses": "actions/cache/restore", "with": inputs})
    return made


def warn_of_unsaved_cache(events: Iterable[str], warn: Warn) -> None:
    """For a workflow that saves a cache memory. Actions itself would only log it, in a run that succeeds."""
    if reading := ", ".join(sorted(set(events).difference(_MAY_SAVE_CACHES))):
        warn(("tools", "cache-memory"), f"GitHub lets a run on {reading} restore this but not save it; use repo-memory")


def runtimes(keys: Json, warn: Warn) -> dict[str, Json]:
    made = {}
    for name, given in mapping(keys, "runtimes").items():
        at, runtime = ("runtimes", name), dict(given) if isinstance(given, dict) else {"version": given}
        drop(runtime, at, warn, dict.fromkeys(("run-install-scripts", "cooldown"), "it is for gh-aw's installer"), {})
        check_known(runtime, at, "version", "action-repo", "action-version", "if")
        for key, value in runtime.items():
            if isinstance(value, dict | list):
                raise Invalid((*at, key), "expected a single value")
        made[name] = {key: value if key == "if" else str(value) for key, value in _without_nulls(runtime).items()}
    return made


def _without_nulls(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value is not None}
