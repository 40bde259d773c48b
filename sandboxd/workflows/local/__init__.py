"""`sandboxd workflow run`: the jobs of a workflow's lock, on this machine and on a copy of the working tree."""

import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from sandboxd.cli.output import say, write_lines
from sandboxd.errors import Refusal
from sandboxd.policy.environment import PRIVATE_VARIABLE
from sandboxd.workflows import expressions, lock, reading
from sandboxd.workflows.basics import Json
from sandboxd.workflows.choice import MAX_TASK_LENGTH, TASK_INPUT, Choice
from sandboxd.workflows.choice import VARIABLE as CHOICE
from sandboxd.workflows.contexts import field
from sandboxd.workflows.local import setting as settings
from sandboxd.workflows.local.runner import Runner
from sandboxd.workflows.local.setting import BY_HAND, Setting
from sandboxd.workflows.local.snapshot import Snapshot
from sandboxd.workflows.model import Workflow

EXIT_JOB_FAILED, EXIT_INTERRUPTED = 1, 130


def run_here(
    file: str,
    event_file: str | None,
    event_name: str | None,
    given: Sequence[str],
    apply: bool,
    task: str | None = None,
    engine: str | None = None,
    model: str | None = None,
) -> int:
    workflow = read_runnable(file, choice := Choice(engine, model))
    say(*workflow.warnings)
    name, event = settings.event_of(workflow, event_file, event_name)
    if task is not None and not 0 < len(task.strip()) <= MAX_TASK_LENGTH:
        raise Refusal(f"--task needs some text, of at most {MAX_TASK_LENGTH:,} characters")
    has_own_input = "task" in (field(workflow.on.events, name, "inputs") or {})
    inputs = settings.inputs_of(workflow, name, event, [*given, *[f"task={task}"] * bool(task and has_own_input)])
    inputs |= {TASK_INPUT: task} if task and not has_own_input else {}
    event |= {"inputs": {key: expressions.as_text(value) for key, value in inputs.items()}} if inputs else {}
    if field(event, "inputs", TASK_INPUT):
        workflow = read_runnable(file, choice := Choice(engine, model, has_task=True))
    jobs = lock.build(workflow)
    if name == BY_HAND and not workflow.on.events.keys() & {BY_HAND, "schedule"}:
        say(f"on GitHub this runs only on {', '.join(workflow.on.events)}; give it such an event with --event FILE")
    token = next(filter(None, (os.environ.get(each, "").strip() for each in ("GITHUB_TOKEN", "GH_TOKEN"))), "")
    if apply and not (token or any(os.environ.get(each) for each in workflow.secrets.get("apply", {}))):
        raise Refusal("--apply needs a token that may write; set GITHUB_TOKEN, for example to $(gh auth token)")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = reading.root_of(Path(os.path.realpath(os.path.dirname(file)), os.path.basename(file)))
    with tempfile.TemporaryDirectory(prefix="sandboxd-workflow-", ignore_cleanup_errors=True) as temporary:
        scratch = Path(temporary).resolve()
        snapshot = Snapshot(root, workflow.path, scratch / "snapshot.git")
        commit = _commit_to_work_on(workflow, snapshot, apply)
        variables = settings.describe(workflow, snapshot, name, event, scratch / "event.json", os.environ)
        if variables["GITHUB_REPOSITORY"] == settings.NOWHERE:
            if apply:
                raise Refusal(
                    "--apply needs a repository; add the remote `origin`, or set GITHUB_REPOSITORY=OWNER/NAME"
                )
            token = ""  # there is nothing to ask GitHub about
        state = settings.state_directory(root, os.environ)
        variables |= {"GITHUB_SHA": commit, CHOICE: choice.encoded()}
        private = (*snapshot.originals(), os.path.realpath(state.parent))
        variables[PRIVATE_VARIABLE] = ":".join(quote(os.fsencode(each)) for each in private)
        runner = Runner(
            Setting(workflow, snapshot, commit, event, inputs, variables, token, not apply, scratch, state), jobs
        )
        _check_key(workflow, runner)
        runner.check()
        if not token and _uses_github(workflow.policy):
            say("with no GITHUB_TOKEN or no repository on GitHub, the agent runs without GitHub's tools")
        if not token and (event.get("sender") or any(field(part, "user") for part in event.values())):
            say("checking the event's people takes a token; with none, remove its `sender` and each `user`")
        runner.run()
        return _report(runner)


def read_runnable(file: str, choice: Choice) -> Workflow:
    workflow = reading.read(file, may_fetch=False, choice=choice)  # a download would change the checkout
    if not isinstance(workflow, Workflow):
        raise Refusal(f"{file} cannot be run: {workflow.why}")
    return workflow


def _uses_github(policy: Json) -> bool:
    return (policy.get("tools") or {}).get("github", False) is not False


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
    contexts = {"secrets": runner.secrets, "vars": runner.vars, "github": {"token": runner.setting.token}}
    templates = workflow.engine.secrets.values()
    if templates and not any(expressions.fill(each, contexts) for each in templates):
        paths = [path for each in templates for path in expressions.references(each)]
        names = dict.fromkeys(path.replace("github.token", "GITHUB_TOKEN").rpartition(".")[2] for path in paths)
        raise Refusal(
            f"the engine {workflow.engine.id} needs a key; set {' or '.join(names)}, or choose another `engine`"
        )


def _report(runner: Runner) -> int:
    setting, results = runner.setting, {name: each["result"] for name, each in runner.results.items()}
    for summary in (text for name, text in runner.summaries.items() if name != "conclusion"):
        write_lines(1, summary.expandtabs(4).split("\n")[:-1])
    say(", ".join(f"{name}: {result}" for name, result in results.items()))
    if (artifacts := setting.scratch / "artifacts").is_dir():
        shutil.rmtree(kept := setting.state / "last-run" / setting.workflow.id, ignore_errors=True)
        kept.parent.mkdir(exist_ok=True)
        say(f"the prompt and the record are in {shutil.move(artifacts, kept)}")
    if runner.is_cancelled or "failure" in results.values():
        return EXIT_INTERRUPTED if runner.is_cancelled else EXIT_JOB_FAILED
    if results["agent"] == "skipped":
        gate = next((name for name in ("pre_activation", "activation") if results.get(name) == "skipped"), None)
        cause = f", since for this event `{runner.lock['jobs'][gate]['if']}` is false" if gate else ""
        say(f"the agent did not run{cause}")
    elif setting.is_preview:
        say("this was a preview, and nothing was written; --apply runs it again and makes the writes")
    return 0
