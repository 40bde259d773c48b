"""`sandboxd workflow eval`: the same events for two versions of a workflow, judged by the same checks."""

import json
import os
import shutil
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from sandboxd.cli.output import say, write_lines
from sandboxd.errors import Refusal, explain
from sandboxd.outputs.checks.finding import told
from sandboxd.outputs.checks.running import run_checks
from sandboxd.outputs.checks.settings import Checks, respelled
from sandboxd.outputs.detection.detect import task_of
from sandboxd.outputs.inner_runs import result_in
from sandboxd.outputs.proposals import vet
from sandboxd.outputs.settings import KEY
from sandboxd.policy.model import convert_at
from sandboxd.workflows import detector, events, expressions, lock
from sandboxd.workflows.basics import Json
from sandboxd.workflows.choice import AS_WRITTEN, Choice
from sandboxd.workflows.job import POLICY, PROMPT
from sandboxd.workflows.local import EXIT_INTERRUPTED, EXIT_JOB_FAILED, comparing, lending
from sandboxd.workflows.local import setting as settings
from sandboxd.workflows.local.comparing import Pair, Replay
from sandboxd.workflows.local.preparing import Bench, read_runnable, workbench
from sandboxd.workflows.local.runner import Runner
from sandboxd.workflows.local.snapshot import git
from sandboxd.workflows.model import Workflow


@dataclass(frozen=True)
class _Version:
    label: str
    file: str
    commit: str  # that holds the file
    choice: Choice


def evaluate(
    file: str,
    choice: Choice,
    *,
    places: Sequence[str],
    against: str | None,
    allowed: Sequence[str],
    limit: int,
    repeat: int,
    as_json: bool,
) -> int:
    written = read_runnable(file, AS_WRITTEN)
    say(*written.warnings)
    with workbench(file, written, apply=False) as bench:
        stored = _events(written, bench, places)[:limit]
        chosen = " and ".join(filter(None, (choice.engine, choice.model)))
        versions = (
            _baseline(file, written, bench, against, choice),
            _Version("the working tree" + f" with {chosen}" * bool(chosen), file, bench.snapshot.commit, choice),
        )
        # Before any model is paid.
        lending.check([_prepare(bench, version, *stored[0][1:]) for version in versions], allowed)
        judge, pairs = _Judge(written, _prepare(bench, replace(versions[1], choice=AS_WRITTEN), *stored[0][1:])), []
        say(f"the agent will run up to {2 * repeat * len(stored)} times, and nothing is written")
        shutil.rmtree(kept := bench.state / "last-eval" / written.id, ignore_errors=True)
        try:
            for number, (label, name, event) in enumerate(stored, 1):
                pair = Pair(label, [], [])
                for turn in range(1, repeat + 1):
                    for side, version in zip(comparing.SIDES, versions, strict=True):
                        say(f"event {number} of {len(stored)} ({label}), {side}")
                        replay = _replay(bench, version, name, event, judge, kept / f"{number}-{side}-{turn}")
                        getattr(pair, side).append(replay)
                pairs.append(pair)
        except KeyboardInterrupt:
            say(f"interrupted, after {len(pairs)} of the events")
    report = comparing.compare(pairs, [each.label for each in versions])
    write_lines(1, [json.dumps(msgspec.to_builtins(report))] if as_json else comparing.lines(report))
    say(f"each run's prompt, record and proposals are in {kept}")
    if len(pairs) < len(stored):
        return EXIT_INTERRUPTED
    states = {each.state for pair in pairs for each in (*pair.baseline, *pair.candidate)}
    return EXIT_JOB_FAILED if not report.compared or states & {"failed", "not scored"} else 0


def _events(workflow: Workflow, bench: Bench, places: Sequence[str]) -> list[tuple[str, str, Json]]:
    """Each with a label and its name."""
    directories = [*map(Path, places)] or [each for each in [bench.events] if each.exists()]
    found = []
    for path in dict.fromkeys(path for each in directories for path in events.files_in(each)):
        try:
            name, event = settings.event_of(workflow, str(path), None)
        except Refusal as refusal:
            say(f"{path.name} is left out: {refusal}")
            continue
        thread = next(filter(None, map(event.get, ("pull_request", "issue", "discussion"))), None)
        about = f" #{thread.get('number')}" if isinstance(thread, dict) else ""
        found.append((f"{path.parent.name if path.name == events.FILE else path.stem} {name}{about}"[:80], name, event))
    if not found:
        fix = "`sandboxd workflow run` stores each that it is given, and --events names others"
        raise Refusal(f"there is no event to replay for {workflow.path}; {fix}")
    return found


def _baseline(file: str, written: Workflow, bench: Bench, against: str | None, choice: Choice) -> _Version:
    """One thing differs at a time: with another engine or model, the prompt is the same."""
    snapshot = bench.snapshot
    if against is None and choice != AS_WRITTEN:
        return _Version("the working tree", file, snapshot.commit, AS_WRITTEN)
    name = against or "HEAD"
    commit = git(snapshot.root, "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}", check=False)
    if not (commit and git(snapshot.path, "ls-tree", commit, "--", written.path)):
        fix = "commit it first, name another commit with --against, or compare a --model or an --engine"
        raise Refusal(f"{name} has no {written.path} to compare with; {fix}")
    if commit == snapshot.commit and choice == AS_WRITTEN:
        say(f"nothing has changed since {name}, so this shows only how much the scores vary by chance")
    (root := bench.scratch / "baseline").mkdir()
    git(root, "init", "-q", "--template=")
    (root / ".git/objects/info/alternates").write_bytes(bytes(snapshot.path / "objects") + b"\n")
    git(root, "sparse-checkout", "set", "--cone", "--", *lock.source_directories(written))
    git(root, "checkout", "-q", "--detach", commit)
    return _Version(f"{name} ({commit[:7]})", str(root / written.path), commit, AS_WRITTEN)


def _prepare(bench: Bench, version: _Version, name: str, event: Json) -> Runner:
    choice = msgspec.structs.replace(version.choice, is_replay=True)
    return bench.runner(version.file, choice, name, deepcopy(event), source=version.commit)


class _Judge:
    """The working tree's checks and their models, for both sides, or a change could move its own yardstick."""

    def __init__(self, workflow: Workflow, runner: Runner) -> None:
        self._keys = {name: expressions.fill(each, runner.keys) for name, each in workflow.engine.secrets.items()}
        given = (workflow.policy.get(KEY) or {}).get("checks") or {}
        checks: Checks = convert_at((KEY,), respelled(given, (KEY,)), Checks)
        self._checks = detector.graders(workflow.engine, checks, self._keys)
        if not checks:
            say("the workflow has no safe-outputs.checks, so nothing is scored, and only costs are compared")

    def judge(self, runner: Runner, replay: Replay) -> None:
        setting = runner.setting
        activation, agent = (setting.scratch / "artifacts" / each for each in ("activation", "agent"))
        if KEY not in json.loads((activation / POLICY).read_bytes()):
            replay.score = 0 if self._checks else None
            return
        environment = {**os.environ, **setting.variables, **{key: each for key, each in self._keys.items() if each}}
        vetted = vet(str(activation / POLICY), str(agent), environment)
        vetted.policy = replace(vetted.policy, settings=vetted.policy.settings.changed(checks=self._checks))
        objects = str(setting.snapshot.path / "objects")
        checked = run_checks(vetted, lambda: task_of(str(agent), str(activation / PROMPT)), environment, objects)
        replay.findings, replay.check_credits = checked.findings, checked.credits
        replay.proposals, rejected = len(vetted.outcomes), len(vetted.outcomes) - len(vetted.approved)
        say(*told(checked.findings))
        if any(comparing.is_void(each, self._checks[each.check]) for each in checked.findings):
            replay.state = "not scored"
        elif self._checks:
            replay.score = comparing.score(checked.findings, rejected)

    @property
    def is_scoring(self) -> bool:
        return bool(self._checks)


def _replay(bench: Bench, version: _Version, name: str, event: Json, judge: _Judge, kept: Path) -> Replay:
    try:
        (runner := _prepare(bench, version, name, event)).run()
    except Refusal as refusal:
        say(str(refusal))
        return Replay("not started")
    if runner.is_cancelled:
        raise KeyboardInterrupt
    results, artifacts = {each["result"] for each in runner.results.values()}, runner.setting.scratch / "artifacts"
    replay = Replay("failed" if "failure" in results else "not started")
    replay.credits = result_in(artifacts / "agent").get("llm", {}).get("credits", 0)
    if runner.results["agent"]["result"] == "success":
        replay.state = "ran"
        try:
            judge.judge(runner, replay)
        except (Refusal, OSError) as error:  # the runs so far have been paid for
            say(explain(error))
            replay.state = "not scored"
    elif replay.state == "failed" and judge.is_scoring:
        replay.score = 0
    if artifacts.is_dir():
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(artifacts, kept)
    shutil.rmtree(runner.setting.scratch, ignore_errors=True)
    return replay
