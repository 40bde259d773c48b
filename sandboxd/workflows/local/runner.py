"""Runs a lock's jobs on this machine, one after another, each in directories of its own."""

import json
import os
import platform
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sandboxd.cli.output import say
from sandboxd.errors import Refusal, explain, own_path
from sandboxd.workflows import expressions
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field, github_context
from sandboxd.workflows.local import shell, stores
from sandboxd.workflows.local.setting import Setting
from sandboxd.workflows.local.stand_ins import Call, action_of, hash_files, stand_in_for

_JOB_MINUTES = 360
_FILES = ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY", "GITHUB_STATE")
_NEEDS_A_RUNNER = {"uses": "another workflow", "strategy": "a matrix", "container": "a container"}
_HARMLESS_WRITES = ("copilot-requests", "id-token")
_INHERITED = re.compile(r"(?!(GITHUB|RUNNER|ACTIONS|GH_AW)_|GH_TOKEN$|SANDBOXD_(PREVIEW|NEEDS|VARS|INPUTS)$)")


class Runner:
    def __init__(self, setting: Setting, lock: Json) -> None:
        self.setting, self.lock = setting, lock
        self.results: dict[str, Json] = {}  # as the context `needs` has them
        self.summaries: dict[str, str] = {}
        self.is_cancelled = False
        text = json.dumps(lock["jobs"]) + json.dumps([lock.get("env"), setting.workflow.policy])
        self.secrets = _from_caller("secrets", text) | {"GITHUB_TOKEN": setting.token}
        self.vars = _from_caller("vars", text)
        self.keys: Json = {
            "secrets": self.secrets,
            "vars": self.vars,
            "github": {"token": setting.token},
        }  # as contexts
        # As on a runner, a step has only the secrets that the lock gives it.
        self.inherited = {k: v for k, v in os.environ.items() if _INHERITED.match(k) and k not in self.secrets}
        self.inherited["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(own_path())}"

    def check(self) -> None:
        """Before any model is paid: what is sure to be reached, and cannot run here."""
        for name, job in self.lock["jobs"].items():
            for step in job.get("steps", ()):
                is_sure = not step.keys() & {"if", "continue-on-error"} and name == "agent"
                if "uses" in step and is_sure:
                    stand_in_for(step["uses"])

    def run(self) -> None:
        for name, job in self.lock["jobs"].items():
            self.results[name] = {"result": "failure", "outputs": {}}
            try:
                self.results[name] = _Job(self, name, job).run()
            except (Refusal, OSError, ValueError) as error:
                say(f"{name}: {_cause(error)}")

    def status_after(self, job: Json) -> str:
        """A job is skipped if any job before it was, however far back."""
        results = set()
        for name in job.get("needs") or ():
            results |= {self.results[name]["result"], self.status_after(self.lock["jobs"][name])}
        return next((each for each in ("cancelled", "failure", "skipped") if each in results), "success")


def _from_caller(context: str, text: str) -> dict[str, str]:
    names = {name.upper() for name in re.findall(rf"(?i)\b{context}(?:\.|\[')(\w+)", text)}
    return {name: os.environ[name] for name in names if name in os.environ}


def _cause(error: Exception) -> str:
    return f"cannot work out an expression or a number: {error}" if isinstance(error, ValueError) else explain(error)


class _Job:
    def __init__(self, runner: Runner, name: str, job: Json) -> None:
        self.runner, self.setting, self.name, self.job = runner, runner.setting, name, job
        self.directory = self.setting.scratch / "jobs" / name
        self.workspace = self.setting.scratch / "workspace"  # as on one runner, each job has it at the same path
        self.temporary = self.directory / "temp"
        self.processes, self.afterwards = shell.Processes(), list[Callable[[], object]]()
        self.variables = self.setting.variables | {
            "CI": "true",
            "GITHUB_JOB": name,
            "GITHUB_WORKSPACE": str(self.workspace),
            "RUNNER_TEMP": str(self.temporary),
            "RUNNER_OS": "Linux",
            "RUNNER_ARCH": "ARM64" if platform.machine() == "aarch64" else "X64",
        }
        self.path = runner.inherited["PATH"]
        self.contexts: Json = {
            "github": github_context(self.variables)
            | {"token": self.setting.token, "event_path": self.variables["GITHUB_EVENT_PATH"]},
            "runner": {key: self.variables[f"RUNNER_{key.upper()}"] for key in ("temp", "os", "arch")},
            "job": {"status": "cancelled" if runner.is_cancelled else runner.status_after(job)},
            "needs": {each: runner.results[each] for each in job.get("needs") or ()},
            "inputs": self.setting.inputs,
            "secrets": runner.secrets,
            "vars": runner.vars,
            "steps": {},
            "hashFiles": lambda patterns: hash_files(self.workspace, patterns),
        }

    def run(self) -> Json:
        job, contexts = self.job, self.contexts
        if self.setting.is_preview and self.name in self.setting.workflow.output_jobs:
            say(f"{self.name}: this job makes writes of its own, so a preview does not run it")
            return {"result": "skipped", "outputs": {}}
        if not expressions.is_true(job.get("if"), contexts):
            return {"result": "skipped", "outputs": {}}
        for key in job.keys() & _NEEDS_A_RUNNER.keys():
            raise Refusal(f"only a runner of Actions can run a job with {_NEEDS_A_RUNNER[key]}")
        if job.get("services"):
            say(f"{self.name}: services are not started here; start {', '.join(job['services'])} yourself")
        ours = {"SANDBOXD_LOCAL": "1"} | ({"SANDBOXD_PREVIEW": "1"} if self.setting.is_preview else {})
        contexts["env"] = self._filled(self.runner.lock.get("env"), contexts)
        contexts["env"] |= self._filled(job.get("env"), contexts) | ours
        contexts["job"]["status"] = "success"
        self.deadline = time.monotonic() + self._seconds(job, contexts)
        for directory in (self.workspace, self.temporary):
            directory.mkdir(parents=True)
        try:
            for number, step in enumerate(job["steps"]):
                self._take(number, step)
            for finish in self.afterwards if contexts["job"]["status"] == "success" else ():
                finish()
        finally:
            self.processes.end()
            self.workspace.rename(self.directory / "workspace")
        status = contexts["job"]["status"]
        is_excused = status == "failure" and self._text(job.get("continue-on-error"), contexts) == "true"
        return {"result": "success" if is_excused else status, "outputs": self._filled(job.get("outputs"), contexts)}

    def _take(self, number: int, step: Json) -> None:
        title = step.get("name") or shell.stage_of(step) or action_of(step.get("uses", "")) or f"step {number + 1}"
        outcome, outputs, contexts = "failure", {}, self.contexts
        try:
            if not expressions.is_true(step.get("if"), contexts):
                outcome = "skipped"
            elif "run" in step and not shell.stage_of(step) and self.setting.is_preview and may_write(self.job):
                outcome = "skipped"
                say(f"{self.name}: {title}: its job may write, so a preview does not run it")
            else:
                own = contexts | {"env": contexts["env"] | self._filled(step.get("env"), contexts)}
                if "uses" in step:
                    outcome, outputs = "success", self._use(step, own)
                else:
                    say(f"{self.name}: {title}")
                    outcome, outputs = self._run(self.directory / f"step-{number}", title, step, own)
        except (Refusal, OSError, ValueError) as error:
            say(f"{self.name}: {title}: {_cause(error)}")
        except KeyboardInterrupt:
            if self.runner.is_cancelled:
                raise
            outcome, self.runner.is_cancelled = "cancelled", True
        is_excused = outcome == "failure" and self._text(step.get("continue-on-error"), contexts) == "true"
        conclusion = "success" if is_excused else outcome
        if conclusion in ("failure", "cancelled") and contexts["job"]["status"] != "cancelled":
            contexts["job"]["status"] = conclusion
        if "id" in step:
            contexts["steps"][step["id"]] = {"outcome": outcome, "conclusion": conclusion, "outputs": outputs}
        if outcome in ("success", "failure"):
            self._keep_repo_memory(shell.stage_of(step), outputs)

    def _use(self, step: Json, contexts: Json) -> dict[str, str]:
        inputs = self._filled(step.get("with"), contexts)
        call = Call(action_of(step["uses"]), inputs, self.setting, self.workspace, self.temporary, self.afterwards)
        return stand_in_for(step["uses"])(call)

    def _run(self, directory: Path, title: str, step: Json, contexts: Json) -> tuple[str, dict[str, str]]:
        step = (field(self.job, "defaults", "run") or {}) | step
        directory.mkdir()
        for name in _FILES:
            (directory / name).touch()
        variables = self.runner.inherited | {"PATH": self.path} | contexts["env"] | self.variables
        status = self.processes.run(
            shell.command_for(self._text(step["run"], contexts), step.get("shell", ""), directory / "script"),
            self.workspace / self._text(step.get("working-directory"), contexts),
            variables | {name: str(directory / name) for name in _FILES},
            min(self._seconds(step, contexts), max(self.deadline - time.monotonic(), 0)),
        )
        if status:
            say(f"{self.name}: {title}: failed, with status {status}")
        self.contexts["env"] |= shell.read_pairs(directory / "GITHUB_ENV")
        self.path = ":".join([*reversed(shell.read_file(directory / "GITHUB_PATH").splitlines()), self.path])
        if summary := shell.read_file(directory / "GITHUB_STEP_SUMMARY"):
            self.runner.summaries[self.name] = f"{self.runner.summaries.get(self.name, '')}{summary}\n"
        return "failure" if status else "success", shell.read_pairs(directory / "GITHUB_OUTPUT")

    def _keep_repo_memory(self, stage: str | None, outputs: dict[str, str]) -> None:
        """A preview pushes nothing, so a copy on this machine takes the branch's place, until a run that does push."""
        for memory in (each for each in self.setting.workflow.memories if each.kind == "repo"):
            kept = self.setting.state / "repo-memory" / self.setting.workflow.id / memory.name
            laid = self.temporary / "gh-aw" / memory.directory
            if stage == "apply" and not self.setting.is_preview:
                shutil.rmtree(kept, ignore_errors=True)
            elif stage == "apply" and outputs.get(memory.name) == "true":
                stores.replace(kept, laid)
            elif stage == "prepare" and self.setting.is_preview and kept.is_dir():
                stores.replace(laid, kept)

    def _seconds(self, holder: Json, contexts: Json) -> float:
        return 60 * float(self._text(holder.get("timeout-minutes"), contexts) or _JOB_MINUTES)

    def _filled(self, mapping: Any, contexts: Json) -> dict[str, str]:
        if not isinstance(mapping, str):
            return {key: self._text(value, contexts) for key, value in (mapping or {}).items()}
        if not isinstance(given := expressions.evaluate(mapping, contexts), dict):
            raise ValueError(f"{mapping} gives no mapping")
        return {key: expressions.as_text(value) for key, value in given.items()}

    @staticmethod
    def _text(value: object, contexts: Json) -> str:
        return expressions.fill(expressions.as_text(value), contexts)


def may_write(job: Json) -> bool:
    if isinstance(permissions := job.get("permissions") or {}, str):
        return permissions == "write-all"
    return any(level == "write" and name not in _HARMLESS_WRITES for name, level in permissions.items())
