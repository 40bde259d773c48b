"""From a workflow's file and an event to a Runner, on a copy of the working tree."""

import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.policy.environment import PRIVATE_VARIABLE
from sandboxd.workflows import choice as choosing
from sandboxd.workflows import expressions, lock, reading
from sandboxd.workflows.basics import Json
from sandboxd.workflows.choice import TASK_INPUT, Choice
from sandboxd.workflows.contexts import field
from sandboxd.workflows.local import setting as settings
from sandboxd.workflows.local.runner import Runner
from sandboxd.workflows.local.setting import Setting
from sandboxd.workflows.local.snapshot import Snapshot
from sandboxd.workflows.model import Workflow


def read_runnable(file: str, choice: Choice) -> Workflow:
    workflow = reading.read(file, may_fetch=False, choice=choice)  # a download would change the checkout
    if not isinstance(workflow, Workflow):
        raise Refusal(f"{file} cannot be run: {workflow.why}")
    return workflow


@dataclass(frozen=True)
class Bench:
    """What the runs of one command share."""

    snapshot: Snapshot
    commit: str  # for the workspace
    token: str
    apply: bool
    scratch: Path
    state: Path
    events: Path  # where the workflow's are stored

    def runner(
        self, file: str, choice: Choice, name: str, event: Json, given: Sequence[str] = (), source: str | None = None
    ) -> Runner:
        """Completes `event`. `source` is the commit that holds the workflow, if the working tree does not."""
        choice = replace(choice, has_task=bool(field(event, "inputs", TASK_INPUT)))
        workflow, snapshot, token = read_runnable(file, choice), self.snapshot, self.token
        inputs = settings.inputs_of(workflow, name, event, given)
        event |= {"inputs": {key: expressions.as_text(value) for key, value in inputs.items()}} if inputs else {}
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        variables = settings.describe(workflow, snapshot, name, event, scratch / "event.json", os.environ)
        if variables["GITHUB_REPOSITORY"] == settings.NOWHERE:
            if self.apply:
                fix = "add the remote `origin`, or set GITHUB_REPOSITORY=OWNER/NAME"
                raise Refusal(f"--apply needs a repository; {fix}")
            token = ""  # there is nothing to ask GitHub about
        private = (*snapshot.originals(), os.path.realpath(self.state.parent))
        variables[PRIVATE_VARIABLE] = ":".join(quote(os.fsencode(each)) for each in private)
        variables |= {"GITHUB_SHA": self.commit, choosing.VARIABLE: choice.encoded()}
        source = source or snapshot.commit
        setting = Setting(
            workflow,
            snapshot,
            source,
            self.commit,
            event,
            inputs,
            variables,
            token,
            not self.apply,
            scratch,
            self.state,
        )
        runner = Runner(setting, _up_to_the_agent(workflow) if choice.is_replay else lock.build(workflow))
        _check_key(workflow, runner)
        runner.check()
        return runner


@contextmanager
def workbench(file: str, workflow: Workflow, apply: bool) -> Iterator[Bench]:
    token = next(filter(None, (os.environ.get(each, "").strip() for each in ("GITHUB_TOKEN", "GH_TOKEN"))), "")
    if apply and not (token or any(os.environ.get(each) for each in workflow.secrets.get("apply", {}))):
        raise Refusal("--apply needs a token that may write; set GITHUB_TOKEN, for example to $(gh auth token)")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = reading.root_of(Path(os.path.realpath(os.path.dirname(file)), os.path.basename(file)))
    with tempfile.TemporaryDirectory(prefix="sandboxd-workflow-", ignore_cleanup_errors=True) as temporary:
        scratch = Path(temporary).resolve()
        snapshot = Snapshot(root, workflow.path, scratch / "snapshot.git")
        commit, state = _commit_to_work_on(workflow, snapshot, apply), settings.state_directory(root, os.environ)
        yield Bench(snapshot, commit, token, apply, scratch, state, state / "events" / workflow.id)


def _up_to_the_agent(workflow: Workflow) -> Json:
    """Whatever comes after the engine is there to act on its work."""
    made = lock.build(replace(workflow, post_steps=[]))
    wanted = {"agent"}
    for name, job in reversed(made["jobs"].items()):
        wanted.update(job.get("needs", ()) if name in wanted else ())
    return made | {"jobs": {name: job for name, job in made["jobs"].items() if name in wanted}}


def _commit_to_work_on(workflow: Workflow, snapshot: Snapshot, apply: bool) -> str:
    outputs = workflow.policy.get("safe-outputs") or {}
    proposes_code = any(
        outputs.get(key, False) is not False for key in ("create-pull-request", "push-to-pull-request-branch")
    )
    if apply and proposes_code and snapshot.head not in ("", snapshot.commit):
        say("the agent works on HEAD, without your uncommitted edits, since what it pushes would publish them")
        return snapshot.head
    return snapshot.commit


def _check_key(workflow: Workflow, runner: Runner) -> None:
    templates = workflow.engine.secrets.values()
    if templates and not any(expressions.fill(each, runner.keys) for each in templates):
        paths = [path for each in templates for path in expressions.references(each)]
        names = dict.fromkeys(path.replace("github.token", "GITHUB_TOKEN").rpartition(".")[2] for path in paths)
        raise Refusal(
            f"the engine {workflow.engine.id} needs a key; set {' or '.join(names)}, or choose another `engine`"
        )
