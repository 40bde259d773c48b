"""The key `safe-outputs.gates`."""

from typing import Annotated, Literal

from msgspec import Meta, field

from sandboxd.policy.values import BaseUrl, Duration, HostPath, Strict, Text, VariableName

Level = Literal["note", "warning", "error"]
Language = Literal["actions", "c-cpp", "csharp", "java", "javascript-typescript", "python", "ruby"]
Words = Annotated[list[Text], Meta(min_length=1, max_length=200)]


class Scanner(Strict, frozen=True, kw_only=True):
    level: Level = "warning"  # the lowest that rejects
    timeout: Duration = field(default_factory=lambda: Duration("10m"))
    env: Annotated[list[VariableName], Meta(max_length=100)] = []  # what it gets of the step's variables
    allowed_domains: Annotated[list[str], Meta(max_length=200)] = []
    reads: Annotated[list[HostPath], Meta(max_length=100)] = []  # what it needs that a jail would hide


class Command(Scanner, frozen=True, kw_only=True):
    command: Words  # with {source} and {sarif}
    exit_codes: Annotated[list[int], Meta(min_length=1, max_length=256)] = field(default_factory=lambda: [0])

    def __post_init__(self) -> None:
        if not any("{source}" in word for word in self.command):
            raise ValueError("command: it runs in an empty directory, so it would scan nothing; give it {source}")


class Semgrep(Scanner, frozen=True, kw_only=True):
    config: Words = field(default_factory=lambda: [Text("p/default")])

    def __post_init__(self) -> None:
        if not all(each.startswith(("/", "p/", "r/", "s/", "https://")) for each in self.config):
            raise ValueError(
                "config: give absolute paths, https URLs, or names in Semgrep's registry such as p/default"
            )


class CodeQL(Scanner, frozen=True, kw_only=True):
    languages: Annotated[list[Language], Meta(min_length=1)] | None = None


class Gates(Strict, frozen=True):
    secrets: bool = True
    dependencies: bool = True
    advisories_url: BaseUrl | None = None  # a GitHub API to ask in place of the job's own
    semgrep: Semgrep | bool = False
    codeql: CodeQL | bool = False
    scanners: Annotated[dict[str, Command | bool], Meta(max_length=20)] = {}

    def __post_init__(self) -> None:
        if any(each is True for each in self.scanners.values()):
            raise ValueError("each of `scanners` needs a `command`")
