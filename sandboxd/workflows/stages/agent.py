"""The engine's run, in a jail."""

import json
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

import msgspec

from sandboxd.cli.output import say
from sandboxd.errors import own_path
from sandboxd.outputs.detection.jail import visible_python
from sandboxd.paths import PROPOSALS
from sandboxd.workflows.agent import fetching, inside, launching
from sandboxd.workflows.agent.setting_up import engine_of, policy_of, programs_of
from sandboxd.workflows.agent.settings import MODEL_VARIABLES, Engine
from sandboxd.workflows.basics import SHARED, Json
from sandboxd.workflows.job import POLICY, PROMPT, Job, seal
from sandboxd.workflows.memory import keeping
from sandboxd.workflows.prompt import WORKSPACE


def run(job: Job) -> int:
    policy, programs, pull = policy_of(job), programs_of(job), fetching.fetch_pull(job)
    engine = engine_of(job)
    engine = msgspec.structs.replace(engine, bash=_commands(engine, policy))
    program = programs.provide(engine, policy)
    python, mounts = visible_python()
    launch = launching.launch(engine, python)

    given, record = job.directory / "inside", job.directory / "agent"
    shutil.copytree(Path(inside.__file__).parent, given, ignore=shutil.ignore_patterns("__*"), dirs_exist_ok=True)
    plan = {"command": [program, *launch.arguments], "settings": launch.settings, "pull": pull}
    (given / "plan.json").write_bytes(msgspec.json.encode(plan | {"bash": engine.bash, "edit": engine.edit}))
    prompt = (job.activation / PROMPT).read_bytes().replace(WORKSPACE.encode(), bytes(job.workspace))
    (given / PROMPT).write_bytes(prompt + _notes(engine, pull).encode())

    (job.shared / "agent").mkdir(parents=True, exist_ok=True)
    mounts += [*programs.mounts, f"{given}:{launching.INSIDE}", f"{job.shared}:{SHARED}:rw", f"{job.shared}:rw"]
    variables = programs.variables | launch.variables | engine.env
    # Only the author's later steps have a use for the agent's files, and on a pull request they must run the base's.
    is_kept = bool(job.workflow.post_steps) and not pull
    flags = [f"--policy={job.activation / POLICY}", f"--workspace={job.workspace}", f"--audit-dir={record}"]
    flags += [f"--mount={mount}" for mount in dict.fromkeys(mounts)]
    flags += [f"--env={name}={value}" for name, value in variables.items()]
    flags += ["--allow-provider-tools=web-search"] * engine.web_search + ["--stage"] * (not is_kept)
    environment = {**job.environment, "PATH": programs.path}
    if engine.model and engine.id in MODEL_VARIABLES:
        environment[MODEL_VARIABLES[engine.id]] = engine.model

    status = _wait_for(["run", *flags, "--", *launching.program(python, "start")], job, environment, given / PROMPT)
    if (record / "result.json").exists():
        if not is_kept:
            _discard(json.loads((record / "result.json").read_bytes()), environment)
        keeping.pack(job)
        if job.workflow.post_steps:
            _share_proposals(record / PROPOSALS, job.shared / "safeoutputs")
        job.set_outputs(seal=seal(record))
    return status


def _commands(engine: Engine, policy: Json) -> list[str] | None:
    """A tool that is offered as a command is on the list."""
    if not engine.bash:
        return engine.bash
    tools = policy.get("tools") or {}
    servers = tools.get("cli-proxy") or []
    if servers is True:
        servers = ["github", "mcpscripts", "enclave", *policy.get("mcp-servers", {})]
    has_gh = isinstance(github := tools.get("github"), dict) and github.get("mode") == "gh-proxy"
    return [*engine.bash, *servers, *["safeoutputs"] * ("safe-outputs" in policy), *["gh"] * has_gh]


def _notes(engine: Engine, pull: fetching.Pull | None) -> str:
    notes = []
    if pull:
        notes.append(
            f"The pull request's head, {pull.head}, is checked out. In the working tree, .github and the instructions "
            f"for agents are those of {pull.base}; see the pull request's own with git show or git diff."
        )
    if engine.bash:
        notes.append(f"The shell runs only these commands: {', '.join(engine.bash)}.")
    if engine.web_fetch:
        notes.append("Read web pages with the tool `fetch` of the MCP server `web-fetch`.")
    if engine.playwright:
        notes.append("Drive a browser from the shell: `playwright-cli open URL`; see `playwright-cli --help`.")
    return "\n".join(["", "<environment>", *notes, "</environment>", ""]) if notes else ""


def _wait_for(arguments: list[str], job: Job, environment: dict[str, str], prompt: Path) -> int:
    with (
        open(prompt, "rb") as stdin,
        subprocess.Popen([own_path(), *arguments], stdin=stdin, cwd=job.workspace, env=environment) as client,
    ):
        for number in (signal.SIGINT, signal.SIGTERM):  # a job that is cancelled still leaves its record
            signal.signal(number, lambda number, _: client.send_signal(number))
        status = client.wait()
    return status if status >= 0 else 128 - status


def _share_proposals(proposals: Path, directory: Path) -> None:
    """Where steps written for gh-aw read them. Whatever the agent left there goes, since it may be a link."""
    if directory.is_symlink() or directory.exists():
        directory.rename(f"{directory}-{secrets.token_hex(8)}")
    directory.mkdir()
    (directory / "outputs.jsonl").write_bytes(proposals.read_bytes() if proposals.exists() else b"")


def _discard(result: Json, environment: dict[str, str]) -> None:
    if any(tree["state"] == "staged" for tree in result["changes"]):
        command = [own_path(), "discard", result["id"]]
        if not subprocess.call(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL):
            say(f"the agent's changes to the workspace are discarded; its proposals and {SHARED} remain")
