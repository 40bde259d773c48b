"""`sandboxd workflow run`: the jobs of a workflow's lock, on this machine and on a copy of the working tree."""

import shutil
from collections.abc import Sequence

from sandboxd.cli.output import say, write_lines
from sandboxd.errors import Refusal
from sandboxd.workflows import events
from sandboxd.workflows.basics import Json
from sandboxd.workflows.choice import MAX_TASK_LENGTH, TASK_INPUT, Choice
from sandboxd.workflows.contexts import field
from sandboxd.workflows.local.preparing import read_runnable, workbench
from sandboxd.workflows.local.runner import Runner
from sandboxd.workflows.local.setting import BY_HAND, event_of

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
    name, event = event_of(workflow, event_file, event_name)
    if task is not None and not 0 < len(task.strip()) <= MAX_TASK_LENGTH:
        raise Refusal(f"--task needs some text, of at most {MAX_TASK_LENGTH:,} characters")
    if task and "task" in (field(workflow.on.events, name, "inputs") or {}):
        given = [*given, f"task={task}"]
    elif task:
        event["inputs"] = (event["inputs"] if isinstance(event.get("inputs"), dict) else {}) | {TASK_INPUT: task}
    if name == BY_HAND and not workflow.on.events.keys() & {BY_HAND, "schedule"}:
        say(f"on GitHub this runs only on {', '.join(workflow.on.events)}; give it such an event with --event FILE")
    with workbench(file, workflow, apply) as bench:
        runner = bench.runner(file, choice, name, event, given)
        token = runner.setting.token
        if not token and _uses_github(workflow.policy):
            say("with no GITHUB_TOKEN or no repository on GitHub, the agent runs without GitHub's tools")
        if not token and (event.get("sender") or any(field(part, "user") for part in event.values())):
            say("checking the event's people takes a token; with none, remove its `sender` and each `user`")
        runner.run()
        if runner.results["agent"]["result"] != "skipped":
            events.keep(bench.events, name, event)
        return _report(runner)


def _uses_github(policy: Json) -> bool:
    return (policy.get("tools") or {}).get("github", False) is not False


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
