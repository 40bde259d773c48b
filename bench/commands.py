"""Every command but `run`, whole, on a small input and a large one. A row's peer has the large one too."""

import copy
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from bench import console
from bench.awf import AWF
from bench.figures import Row, in_turns, milliseconds
from bench.outputs import report
from bench.setting import KEY, Setting
from firewall.events import ConnectionClosed, NetworkVerdict
from lab.console import serving
from lab.daemon import Daemon
from lab.hub import Hub
from lab.models import ScriptedModel, Turn
from lab.places import SANDBOXD
from proxy.llm.events import ModelCallEnded, ModelCallStarted, Usage
from sandboxd.audit.events import ProgramStarted
from sandboxd.enclaves import causes
from sandboxd.record_files import EVENTS
from sandboxd.records.events import Event, RunEnded, RunStarted
from sandboxd.records.store import Store, new_run_id
from tests.test_outputs_approvals import Hub as ReviewsHub

FEW, EVENT_COUNT, RUNS, FILES, ITEMS = 100, 100_000, 100_000, 10_000, 100
CLICK = "Python loading click"
CLEAR = json.dumps(dict.fromkeys(("prompt_injection", "secret_leak", "malicious_patch"), False) | {"reasons": []})
WORKFLOW_FILE = ".github/workflows/report.md"
WORKFLOW = """---
on: workflow_dispatch
engine: {id: claude, command: ./agent}
safe-outputs: {threat-detection: false, create-issue: {}}
---
Report.
"""

Timed = Callable[[], float]


def _calling(setting: Setting, *command: str | Path, says: str = "", times: int = 1, **options: Any) -> Timed:
    """The first call, which warms up, must print `says` at least so many times.

    Later output is dropped, since reading megabytes here would add the same to both sides of a ratio.
    """
    given = {"env": setting.environment, "cwd": setting.workspace, "stdin": subprocess.DEVNULL} | options

    def call() -> None:
        nonlocal says
        stdout = subprocess.PIPE if says else subprocess.DEVNULL
        if (done := subprocess.run(command, check=False, stdout=stdout, stderr=subprocess.PIPE, **given)).returncode:
            raise SystemExit(f"{command[:3]} failed with status {done.returncode}: {done.stderr.decode()}")
        if says and (said := done.stdout + done.stderr).count(says.encode()) < times:
            raise SystemExit(f"{command[:3]} did not print {times:,} of {says!r}: {said[-500:]!r}")
        says = ""

    return milliseconds(call)


def _loading(setting: Setting, modules: str = "click") -> Timed:
    return _calling(setting, sys.executable, "-c", f"import {modules}")


def _row(work: str, ours: Timed, peer_name: str, peer: Timed, small: Timed | None = None, rounds: int = 3) -> Row:
    ms = in_turns({"ours": ours, "peer": peer} | ({"small": small} if small else {}), rounds, rest=0)
    return Row(work + (f" (small: {ms['small']:,.0f} ms)" if small else ""), "ms", ms["ours"], peer_name, ms["peer"])


def _slowest(contenders: dict[str, Timed], peer_name: str, peer: Timed, rounds: int = 5) -> Row:
    ms = in_turns(contenders | {peer_name: peer}, rounds, rest=0)
    theirs = ms.pop(peer_name)
    *others, slowest = (f"`{name}`" for name in sorted(ms, key=ms.__getitem__))
    work = f"{slowest}, the slowest beside {', '.join(others)} (from {min(ms.values()):,.0f} ms)"
    return Row(work, "ms", max(ms.values()), peer_name, theirs)


def _session(count: int) -> list[tuple[datetime, Event]]:
    """As an agent's: a model call, then the programs and connections of a tool."""
    chance, events = random.Random(count), []
    while len(events) < count:
        call = (number := len(events), "anthropic", "POST /v1/messages", "claude-sonnet-4-6")
        events += [ModelCallStarted(*call, 50_000), ModelCallEnded(*call, 200, 2.5, Usage(900, 0, 0, number), 1.5)]
        for pid in range(number, number + chance.randrange(60)):
            program = chance.choice(["gcc", "git", "python3", "sed"])
            events.append(ProgramStarted(pid, 2, "make", f"/usr/bin/{program}", [program, "-c", f"src/a file {pid}.c"]))
        for link in range(number + 1, number + chance.randrange(20)):
            host, is_allowed = f"host{int(500 ** chance.random())}.test", chance.random() < 0.9
            fix, tunnel = (None, link) if is_allowed else (f"--allow-domains {host}", None)
            events.append(NetworkVerdict("connect", host, 443, is_allowed, "by the rules", None, fix, tunnel))
            events += [ConnectionClosed(link, host, 443, "203.0.113.9", 700, link)] * is_allowed
    began = datetime.now(UTC)
    return [(began + timedelta(milliseconds=10 * at), event) for at, event in enumerate(events[:count])]


def _record(setting: Setting, events: int) -> Path:
    """Its directory. It is written by the daemon's own code."""
    record = Store(str(setting.daemon.state)).create(0, run := new_run_id())
    record.add(RunStarted(run, 0, 70000, ["agent"], str(setting.workspace), {}, [], []))
    record.extend(_session(events - 2))
    record.end(RunEnded("exited", 0))
    record.finish()
    record.close()
    return Path(record.directory)


def simple(setting: Setting) -> Iterator[Row]:
    (causes_file := _record(setting, FEW) / causes.FILE).write_text("{}\n")
    commands = {name: name.split() for name in ("--help", "--version", "completion bash", "workflow schema")}
    commands["enclave cost"] = ["enclave", "cost", '{"type": "boolean"}']
    commands["enclave causes"] = ["enclave", "causes", causes_file.parent.name, f"--state-dir={setting.daemon.state}"]
    contenders = {name: _calling(setting, SANDBOXD, *words) for name, words in commands.items()}
    tab = {"_SANDBOXD_COMPLETE": "bash_complete", "COMP_WORDS": "sandboxd logs ", "COMP_CWORD": "2"}
    contenders["logs <Tab>"] = _calling(setting, SANDBOXD, env=setting.environment | tab)
    contenders["workflow new"] = milliseconds(lambda: setting.call(SANDBOXD, "workflow", "new", new_run_id()))
    yield _slowest(contenders, CLICK, _loading(setting))
    shutil.rmtree(setting.workspace / ".github")

    def stop() -> float:
        with setting.serving(SANDBOXD, "run", "--", "sh", "-c", "echo; exec sleep 60", stdout=subprocess.PIPE) as run:
            run.stdout.readline()
            return _calling(setting, SANDBOXD, "stop", json.loads(setting.call(SANDBOXD, "ps", "--json"))[0]["id"])()

    asking = "ps", "key", "leases", "reload", "ecosystems", "enclave ledger"
    contenders = {name: _calling(setting, SANDBOXD, *name.split()) for name in asking}
    yield _slowest(contenders | {"stop": stop}, CLICK, _loading(setting))
    doctor = _calling(setting, SANDBOXD, "doctor", f"--state-dir={setting.daemon.state}")
    yield _row("`doctor`", doctor, CLICK, _loading(setting))


def records(setting: Setting) -> Iterator[Row]:
    small, large = _record(setting, FEW), _record(setting, EVENT_COUNT)

    size = f"{EVENT_COUNT:,} events"

    def row(words: str, peer_name: str, *peer: str, **check: Any) -> Row:
        calling = partial(_calling, setting, SANDBOXD, *words.split())
        few, many = calling(small.name), calling(large.name, **check)
        return _row(f"`{words}`, {size}", many, peer_name, _calling(setting, *peer, large / EVENTS), few)

    fields = r'"\(.time) \(.type) \(.host // .program)"'
    yield row("logs", "jq, three fields", "jq", "-r", fields, says="\n", times=EVENT_COUNT)
    yield row("logs --json", "cat", "cat", says="\n", times=EVENT_COUNT)
    yield row("logs --verdict denied", "jq", "jq", "-c", "select(.allowed == false)", says="DENY")
    one_host = 'select(.host == "host77.test")'
    yield row("logs --grep host77.test", "jq, one field", "jq", "-c", one_host, says="host77.test:443")
    counting = "jq", "-n", "reduce inputs.type as $type ({}; .[$type] += 1)"
    yield row("report", "jq, counting types", *counting, says=size)
    yield row("suggest", "jq, counting types", *counting, says="=host77.test")
    yield row("verify", "sha256sum", "sha256sum", says=size)

    for each in (small, large):
        (each / "access.log").write_text(setting.call(SANDBOXD, "logs", "--format=squid", each.name))
    requests = len((large / "access.log").read_text().splitlines())
    for words, script in (("logs", "{print $1, $6, $3, $7}"), ("logs stats", "{n[$3]++} END {for (h in n) print h}")):
        calling = partial(_calling, setting, AWF, *words.split(), says=".test")
        few, many = calling(f"--source={small}"), calling(f"--source={large}")
        awk = _calling(setting, "awk", script, large / "access.log")
        yield _row(f"`awf {words}`, {requests:,} requests", many, "awk", awk, few)


def changes(setting: Setting) -> Iterator[Row]:
    """A run appends a line to each file. The peers work on a copy that has that line too."""
    small, large = setting.checkout("few", 1, files_each=10), setting.checkout("changed", FILES // 100)
    edit = 'for each in package*/*/*; do echo more >> "$each"; done'
    setting.call("sh", "-ec", f"git add -A; cp -a . ../edited; cd ../edited; {edit}", cwd=large)
    edited = setting.directory / "edited"

    def staged(top: Path) -> str:
        setting.call(SANDBOXD, "run", "--stage", "--", "sh", "-c", edit, cwd=top)
        return json.loads(setting.call(SANDBOXD, "ps", "--all", "--limit=1", "--json"))[0]["id"]

    def on_new_changes(command: str, top: Path, says: str = "") -> Timed:
        return lambda: _calling(setting, SANDBOXD, command, staged(top), says=says)()

    def removing() -> float:
        setting.call("cp", "-a", *edited.glob("package*"), twin := setting.checkout(new_run_id(), 0))
        os.sync()  # as changes that are kept are
        return _calling(setting, "rm", "-rf", twin)()

    size = f"{FILES:,} changed files"
    few = _calling(setting, SANDBOXD, "diff", staged(small))
    many = _calling(setting, SANDBOXD, "diff", staged(large), says="+more", times=FILES)
    yield _row(f"`diff`, {size}", many, "git diff", _calling(setting, "git", "diff", cwd=edited), few)
    copying = _calling(setting, "cp", "-a", "--remove-destination", *edited.glob("package*"), large)
    for command, says, peer_name, peer in (
        ("apply", f"{FILES:,} files written", "cp -a", copying),
        ("discard", "discarded", "rm -rf", removing),
    ):
        few, many = on_new_changes(command, small), on_new_changes(command, large, says)
        yield _row(f"`{command}`, {size}", many, peer_name, peer, few, rounds=1)


def history(setting: Setting) -> Iterator[Row]:
    tops, fewer = {runs: setting.directory / f"commands{runs}" for runs in (RUNS // 100, RUNS)}, f"{RUNS // 100:,} runs"
    with ExitStack() as undo:
        environments = []
        for runs, top in tops.items():
            undo.callback((daemon := Daemon(top)).stop)
            console.fill(daemon.state, runs)
            environments.append(setting.environment | {"SANDBOXD_SOCKET": str(daemon.socket)})
        os.sync()
        for words, says in (("ps --all", "make test"), ("outcomes", "workflow"), ("outcomes list", "add_comment")):
            few, many = (_calling(setting, SANDBOXD, *words.split(), says=says, env=each) for each in environments)
            yield _row(f"`{words}`, {RUNS:,} runs", many, fewer, few)

    def serve(top: Path) -> float:
        began = time.perf_counter()
        daemon = Daemon(top)
        setting.call(SANDBOXD, "run", "--", "true", env=setting.environment | {"SANDBOXD_SOCKET": str(daemon.socket)})
        ms = (time.perf_counter() - began) * 1000
        daemon.stop()
        return ms

    few, many = (partial(serve, top) for top in tops.values())
    yield _row(f"`serve`, until its first run has ended, with {RUNS:,} runs", many, fewer, few, rounds=1)

    def open_console() -> float:
        began = time.perf_counter()
        with serving(setting.environment) as started:
            started.get("/")
            return (time.perf_counter() - began) * 1000

    peer = _loading(setting, "click, aiohttp.web, jinja2")
    yield _row("`console`, until its first page", open_console, "Python loading click, aiohttp and Jinja2", peer)


def outputs(setting: Setting) -> Iterator[Row]:
    (top := setting.directory / "proposed").mkdir()
    setting.internet.site("api.github.com", hub := Hub(top / "hub"))
    setting.internet.site("api.anthropic.com", ScriptedModel(KEY, Turn(CLEAR)))
    environment = setting.environment | setting.internet.trust_variables() | hub.environment()
    sandboxd = partial(_calling, setting, SANDBOXD, env=environment)
    policy = {"llm": "anthropic", "safe-outputs": {"create-issue": {"max": ITEMS}}}
    (top / "policy.yaml").write_text(json.dumps(policy))

    def given(items: int) -> tuple[str, Path]:
        """New ones each time, or `apply` would find them written."""
        (audit := top / new_run_id()).mkdir()
        issues = ({"type": "create_issue", "title": new_run_id(), "body": report(n, 2000)} for n in range(items))
        (audit / "proposals.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in issues))
        return f"--policy={top}/policy.yaml", audit

    def apply(items: int) -> float:
        arguments = given(items)
        sandboxd("outputs", "detect", *arguments, f"--output={top}/verdict")()
        return sandboxd("outputs", "apply", *arguments, f"--verdict={top}/verdict", says='"applied"', times=items)()

    python = _loading(setting, "click, msgspec, ruamel.yaml, markdown_it")
    few, vetting = (sandboxd("outputs", "vet", *given(items), says='"approved"', times=items) for items in (1, ITEMS))
    yield _row(f"`outputs vet`, {ITEMS} items of 2 KB", vetting, "Python loading four of its libraries", python, few)
    detecting = partial(sandboxd, "outputs", "detect", f"--output={top}/verdict", says="no threat was found")
    few, many = (detecting(*given(items)) for items in (1, ITEMS))
    yield _row(f"`outputs detect`, {ITEMS} items", many, "`outputs vet`", vetting, few, rounds=1)
    python = _loading(setting, "click, githubkit")
    peer = "Python loading click and githubkit"
    yield _row("`outputs apply`, 10 items", partial(apply, 10), peer, python, partial(apply, 1), rounds=1)
    setting.internet.site("git.test", reviews := ReviewsHub())
    following = {name: sandboxd(*name.split()) for name in ("outputs expire", "outcomes sync")}
    following["outputs approvals"] = sandboxd("outputs", "approvals", "7", env=environment | reviews.environment)
    yield _slowest(following, peer, python, rounds=1)

    def lesson(*words: str) -> Timed:
        add = partial(setting.call, SANDBOXD, "lessons", "add", "--workflow=triage", env=environment)
        return lambda: sandboxd("lessons", words[0], add(new_run_id()).strip(), *words[1:])()

    teaching = {"list": sandboxd("lessons", "list"), "add": sandboxd("lessons", "add", "--workflow=w", "Ask.")}
    teaching |= {"edit": lesson("edit", "Be brief."), "delete": lesson("delete")}
    yield _slowest({f"lessons {name}": each for name, each in teaching.items()}, CLICK, _loading(setting), rounds=3)


def workflows(setting: Setting) -> Iterator[Row]:
    tops = setting.checkout("author", 1), setting.checkout("large author", FILES // 100)
    for top in tops:
        (top / WORKFLOW_FILE).parent.mkdir(parents=True)
        (top / WORKFLOW_FILE).write_text(WORKFLOW)
        (top / "agent").write_text("#!/bin/sh\nsafeoutputs create_issue --title Report --body 'All is well, today.'\n")
        commit = "git -c user.name=A -c user.email=a@bench.test commit -qm First"
        setting.call("sh", "-ec", f"chmod +x agent; git add -A; {commit}", cwd=top)
    few, many = (
        _calling(setting, SANDBOXD, "workflow", "run", WORKFLOW_FILE, says="All is well", cwd=top) for top in tops
    )
    cloning = milliseconds(lambda: setting.call("git", "clone", "-q", tops[1], setting.directory / new_run_id()))
    yield _row(f"`workflow run` in {FILES:,} files", many, "git clone", cloning, few, rounds=1)
    both = _calling(setting, SANDBOXD, "workflow", "eval", WORKFLOW_FILE, "--model=haiku", cwd=tops[0])
    yield _row("`workflow eval` of one event, on both sides", both, "`workflow run`", few, rounds=1)


def measure(setting: Setting) -> Iterator[Row]:
    """With a daemon of its own, since what these make it load would count in the memory of the shared one."""
    own = copy.copy(setting)
    own.daemon = Daemon(setting.directory / "commands", setting.internet.trust_variables())
    own.environment = setting.environment | {"SANDBOXD_SOCKET": str(own.daemon.socket)}
    try:
        for part in (simple, records, changes, outputs, workflows, history):
            yield from part(own)
    finally:
        own.daemon.stop()
        os.sync()  # or the next group would pay for these writes
