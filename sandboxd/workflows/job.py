"""The job that a stage runs in: its variables, its directories, and what it hands to later jobs."""

import hashlib
import os
import secrets
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from sandboxd.errors import Refusal
from sandboxd.workflows.model import Workflow

WORKFLOW, POLICY, PROMPT = "workflow.json", "policy.json", "prompt.md"  # in the artifact `activation`


class Job:
    def __init__(self, environment: Mapping[str, str]) -> None:
        if not (temporary := environment.get("RUNNER_TEMP")):
            raise Refusal("a stage runs in a job of Actions; to try a workflow here, use `sandboxd workflow run`")
        self.environment = environment
        self.workspace = Path(environment.get("GITHUB_WORKSPACE") or ".").absolute()
        self.shared = Path(temporary, "gh-aw")
        self.directory = Path(temporary, "sandboxd")  # each artifact is here, under its name
        self.is_preview = environment.get("SANDBOXD_PREVIEW") == "1"  # then no stage writes anywhere

    @cached_property
    def activation(self) -> Path:
        """Any job of a run can replace an artifact, but not another job's outputs."""
        if seal(path := self.directory / "activation") != self.environment.get("SANDBOXD_ACTIVATION"):
            raise Refusal("the artifact `activation` is not the one that its job made; run all of the jobs again")
        return path

    @cached_property
    def workflow(self) -> Workflow:
        return msgspec.json.decode((self.activation / WORKFLOW).read_bytes(), type=Workflow)

    def set_outputs(self, **outputs: str) -> None:
        end = secrets.token_hex(16)
        self._append("GITHUB_OUTPUT", "".join(f"{name}<<{end}\n{text}\n{end}\n" for name, text in outputs.items()))

    def summarise(self, markdown: str) -> None:
        self._append("GITHUB_STEP_SUMMARY", markdown)

    def _append(self, variable: str, text: str) -> None:
        with open(self.environment.get(variable) or os.devnull, "a", encoding="utf-8", errors="replace") as file:
            file.write(text)


def seal(directory: Path) -> str:
    """Of its files' names and contents."""
    digest = hashlib.sha256()
    for path in sorted(each for each in directory.rglob("*") if each.is_symlink() or not each.is_dir()):
        if path.is_symlink() or not path.is_file():
            raise Refusal(f"the artifact `{directory.name}` holds a link or a special file; run all of the jobs again")
        with open(path, "rb") as file:
            digest.update(bytes(path.relative_to(directory)) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
