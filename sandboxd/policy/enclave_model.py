"""The key `enclaves`."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta

from sandboxd.policy.values import Duration, HostPath, Label, MemorySize, ModelProvider, Size, Strict, Text

Kind = Literal["script", "agent"]
Sensitivity = Literal["public", "internal", "confidential", "sealed"]

RUN_BITS: dict[Sensitivity, int | None] = {"public": None, "internal": 64, "confidential": 8, "sealed": 0}
RUNS_A_DAY = 10  # the daily budget is this many whole runs'
MAX_SECONDS = 540
# The providers that each engine can use, with its own first.
SPOKEN = {
    "claude": ("anthropic", "bedrock", "vertex", "copilot"),
    "codex": ("openai", "azure", "copilot"),
    "copilot": ("copilot", "anthropic", "openai", "azure"),
    "gemini": ("gemini", "vertex"),
}

_TextBytes = Annotated[int, Meta(ge=1, le=65536)]


class RepositoryName(Text):
    def check(self) -> None:
        if not re.fullmatch(r"(?i)\w[\w-]{0,38}/(?!\.\.?\Z|.*\.git\Z)[\w.-]{1,100}", self, re.ASCII):
            raise ValueError("expected owner/name, with no host and no .git")


class Repository(Strict, frozen=True):
    repo: RepositoryName
    sensitivity: Sensitivity
    path: HostPath | None = None
    max_daily_bits: Annotated[int, Meta(ge=0, le=1_000_000_000)] | None = None

    def __post_init__(self) -> None:
        if self.max_daily_bits is not None and not self.run_bits:
            raise ValueError(f"a {self.sensitivity} repository has no bits to count; drop max-daily-bits")

    @property
    def name(self) -> str:
        return self.repo.lower()

    @property
    def run_bits(self) -> int | None:
        return RUN_BITS[self.sensitivity]

    @property
    def daily_bits(self) -> int:
        return RUNS_A_DAY * (self.run_bits or 0) if self.max_daily_bits is None else self.max_daily_bits


class Script(Strict, frozen=True):
    max_script_bytes: _TextBytes = 65536


class Agent(Strict, frozen=True):
    model: Label
    engine: Literal["claude", "codex", "copilot", "gemini"] = "copilot"
    profile: Literal["openai", "anthropic"] | None = None
    llm: ModelProvider | None = None
    max_task_bytes: _TextBytes = 4096
    max_model_requests: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    max_model_tokens: Annotated[int, Meta(ge=1, le=10_000_000)] | None = None
    max_ai_credits: Annotated[float, Meta(gt=0, le=100_000_000)] | None = None

    def __post_init__(self) -> None:
        if self.llm and self.profile:
            raise ValueError("give llm or profile, not both")
        if (provider := self.llm.name if self.llm else self.profile) and provider not in SPOKEN[self.engine]:
            raise ValueError(f"{self.engine} cannot use {provider}; choose from {', '.join(SPOKEN[self.engine])}")


class Enclave(Strict, frozen=True):
    repos: Annotated[list[Repository], Meta(min_length=1, max_length=32)]
    script: Script | None = None
    agent: Agent | None = None
    timeout: Duration | None = None
    memory_limit: MemorySize | None = None
    cpu_limit: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    pids_limit: Annotated[int, Meta(ge=4, le=4096)] | None = None
    tmpfs_limit: Size | None = None
    max_output_bytes: Annotated[int, Meta(ge=1, le=8192)] = 8192
    max_invocations: Annotated[int, Meta(ge=1, le=10_000)] = 32
    runtime: Any = None
    image: Any = None

    def __post_init__(self) -> None:
        if bool(self.script) == bool(self.agent):
            raise ValueError("give each entry exactly one of script and agent")
        if self.image or self.runtime not in (None, "docker"):
            raise ValueError("an enclave is a jail on this machine's kernel, with no image; drop runtime and image")
        if self.timeout and self.timeout.seconds > MAX_SECONDS:
            raise ValueError(f"timeout is at most {MAX_SECONDS} seconds")

    @property
    def kind(self) -> Kind:
        return "agent" if self.agent else "script"

    @property
    def max_text_bytes(self) -> int:
        return self.agent.max_task_bytes if self.agent else self.script.max_script_bytes if self.script else 0


def catalogue(enclaves: Iterable[Enclave]) -> list[Repository]:
    """Either tool can ask about any of them. Raises ValueError."""
    found: dict[str, Repository] = {}
    for each in (repository for enclave in enclaves for repository in enclave.repos):
        first = found.setdefault(each.name, each)
        if (first.sensitivity, first.path, first.max_daily_bits) != (each.sensitivity, each.path, each.max_daily_bits):
            raise ValueError(f"enclaves: {each.repo} is listed twice, in different ways; make the two agree")
    return [*found.values()]


def withheld(enclaves: Iterable[Enclave]) -> list[str]:
    return [each.name for each in catalogue(enclaves) if each.sensitivity != "public"]
