"""The engine's run, in a jail."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import msgspec

from sandboxd.cli.output import say
from sandboxd.errors import Refusal, own_path
from sandboxd.outputs import sanitise
from sandboxd.outputs.inner_runs import result_in, visible_python
from sandboxd.policy.credentials import holds_a_credential, names_a_credential
from sandboxd.record_files import PROPOSALS
from sandboxd.workflows import events, lease
from sandboxd.workflows.agent import fetching, inside, launching
from sandboxd.workflows.agent.leftovers import Leftovers
from sandboxd.workflows.agent.setting_up import engine_of, policy_of, programs_of
from sandboxd.workflows.agent.settings import LATE, MODEL_VARIABLES, Engine
from sandboxd.workflows.basics import SHARED, Json, listed
from sandboxd.workflows.job import POLICY, PROMPT, Job, seal
from sandboxd.workflows.learning import recorder_of
from sandboxd.workflows.memory import keeping
from sandboxd.workflows.memory.files import remove
from sandboxd.workflows.prompt import WORKSPACE


def run(job: Job) -> int:
    policy, programs, pull = policy_of(job), programs_of(job), fetching.fetch_pull(job)
    engine = engine_of(job)
    engine = msgspec.structs.replace(engine, bash=_commands(engine, policy))
    _check_no_secret(job, engine)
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
    is_kept = _is_workspace_kept(job, pull)
    policy = _with_lease(policy, job)
    (job.directory / POLICY).write_text(json.dumps(_with_own_directory(policy, job), ensure_ascii=False), "utf-8")
    flags = [f"--policy={job.directory / POLICY}", f"--workspace={job.workspace}", f"--audit-dir={record}"]
    flags += [f"--mount={mount}" for mount in dict.fromkeys(mounts)]
    flags += [f"--env={name}={value}" for name, value in variables.items()]
    flags += ["--allow-provider-tools=web-search"] * engine.web_search + ["--stage"] * (not is_kept)
    environment = {**job.environment, "PATH": programs.path}
    if engine.model and engine.id in MODEL_VARIABLES:
        environment[MODEL_VARIABLES[engine.id]] = engine.model

    leftovers, arguments = Leftovers(job, is_kept), ["run", *flags, "--", *launching.program(python, "start")]
    try:
        status = _wait_for(arguments, job, environment, given / PROMPT, leftovers.set_aside)
        if (result := result_in(record)).get("reason") == "skipped":
            job.summarise(f"Skipped: {sanitise.literal(str(result['message']))}\n")
            job.set_outputs(skipped="true")
            return 0
        if result:
            if not is_kept:
                _discard(result, environment)
            keeping.pack(job)
            events.add_to_artifact(record, job.environment)
            job.set_outputs(seal=seal(record))
            if not job.is_preview:  # a run that never comes to write has cost money too
                recorder_of(job).record_cost()
    finally:
        leftovers.set_aside()
        if job.workflow.post_steps:
            leftovers.hand_back()
            _share_proposals(record / PROPOSALS, job.shared / "safeoutputs")
    return status


def _with_lease(policy: Json, job: Job) -> Json:
    """A preview writes nothing, so it holds up nobody."""
    taken = job.workflow.takes_lease and not job.is_preview and lease.of_run(policy, job.environment)
    return {key: value for key, value in policy.items() if key != lease.KEY} | ({lease.KEY: taken} if taken else {})


def _is_workspace_kept(job: Job, pull: fetching.Pull | None) -> bool:
    """Only the author's later steps have a use for the agent's files, and on a pull request they run the base's."""
    if pull or not job.workflow.post_steps:
        return False
    for entry in job.environment.get("PATH", os.defpath).split(":"):
        if (job.workspace / entry).resolve().is_relative_to(job.workspace.resolve()):
            say(f"post-steps will not get the agent's changes to the workspace, since PATH leads into it ({entry})")
            return False
    return True


def _check_no_secret(job: Job, engine: Engine) -> None:
    """An expression such as env.NAME shows what it holds only now."""
    named = [name for name in job.workflow.engine.secrets if not name.startswith(LATE)]
    named += ["GITHUB_TOKEN", *job.workflow.secrets.get("agent", {})]
    known = [value for name in named if names_a_credential(name) and len(value := job.environment.get(name, "")) >= 8]
    for key, text in [*((f"env.{name}", text) for name, text in engine.env.items()), ("args", " ".join(engine.args))]:
        if holds_a_credential(text) or any(value in text for value in known):
            fix = "give it to one of mcp-servers or mcp-scripts"
            raise Refusal(f"{job.workflow.path}: engine.{key}: the agent would see this secret; {fix}")


def _with_own_directory(policy: Json, job: Job) -> Json:
    """A mount from /tmp/gh-aw is of this job's, and never of the machine's."""

    def moved(mount: str) -> str:
        source, *rest = mount.split(":")
        if not (found := re.fullmatch(f"{SHARED}(/.*)?", source)):
            return mount
        place = [] if rest and rest[0] not in ("ro", "rw") else [source]
        return ":".join([f"{job.shared}{found[1] or ''}", *place, *rest])

    policy = deepcopy(policy)
    tools = [each for key in ("mcp-servers", "mcp-scripts") for each in policy.get(key, {}).values()]
    for holder, key in [(policy, "mount"), *((each, "mounts") for each in tools)]:
        if holder.get(key):
            holder[key] = [*map(moved, listed(holder[key]))]
    return policy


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


def _wait_for(
    arguments: list[str], job: Job, environment: dict[str, str], prompt: Path, on_cancel: Callable[[], None]
) -> int:
    with (
        open(prompt, "rb") as stdin,
        subprocess.Popen([own_path(), *arguments], stdin=stdin, cwd=job.workspace, env=environment) as client,
    ):

        def cancel(number: int, _: object) -> None:
            client.send_signal(number)  # which still leaves the record
            if client.returncode is None:
                on_cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, cancel)
        status = client.wait()
    return status if status >= 0 else 128 - status


def _share_proposals(proposals: Path, directory: Path) -> None:
    """Where steps written for gh-aw read them, in place of whatever the agent left there."""
    remove(directory)
    directory.mkdir()
    (directory / "outputs.jsonl").write_bytes(proposals.read_bytes() if proposals.exists() else b"")


def _discard(result: Json, environment: dict[str, str]) -> None:
    if any(tree["state"] == "staged" for tree in result["changes"]):
        command = [own_path(), "discard", result["id"]]
        if not subprocess.call(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL):
            say("the agent's changes to the workspace are discarded; its proposals remain")
