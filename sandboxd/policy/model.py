"""The policy, and the request that carries it."""

import difflib
import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

from proxy.llm.policy import ProviderTool
from sandboxd.policy.enclave_model import Enclave, catalogue
from sandboxd.policy.lease_model import Lease
from sandboxd.policy.locations import Invalid as Invalid
from sandboxd.policy.locations import Location as Location
from sandboxd.policy.network_model import Credential, Network
from sandboxd.policy.tool_model import McpScript, McpServer, Tools, check_script_name, check_server_name
from sandboxd.policy.values import (
    FEW,
    UNUSABLE,
    Alias,
    AuthHeader,
    ByteCount,
    DevicePattern,
    DomainRule,
    Duration,
    HostPath,
    Label,
    MemorySize,
    ModelProvider,
    Mount,
    Size,
    Strict,
    Text,
    Variable,
)

T = TypeVar("T")

USUAL_CREDITS = 10_000  # for a run that has a model and names no cap
NO_CAP = 100_000_000  # as max-ai-credits: only the operator's default and ceiling apply

_Credits = Annotated[float, Meta(ge=0, le=NO_CAP)]
_Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]


class Models(Strict, frozen=True):
    allowed: Annotated[list[Label], FEW] | None = None  # None allows all
    blocked: Annotated[list[Label], FEW] = []
    aliases: Annotated[list[Alias], FEW] = []


class Limits(Strict, frozen=True):
    """One that is not given is the operator's default, or else that in DEFAULTS, or else no limit."""

    max_ai_credits: _Credits | None = None
    max_daily_ai_credits: _Credits | None = None
    max_turns: Annotated[int, Meta(ge=0, le=1_000_000_000)] | None = None
    max_cache_misses: _Count | None = None
    max_permission_denied: _Count | None = None
    rate_limit_rpm: _Count | None = None
    rate_limit_rph: _Count | None = None
    rate_limit_bytes_pm: ByteCount | None = None
    timeout: Duration | None = None
    memory: MemorySize | None = None
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    pids: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    disk: Size | None = None


_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
DEFAULTS: dict[str, Any] = {
    "timeout": Duration("6h"),
    "memory": MemorySize(f"{int(0.8 * _MACHINE_BYTES) >> 20}M"),
    "pids": 8192,
    "disk": Size("20G"),
}


class Policy(Limits, frozen=True):
    network: Network = field(default_factory=Network)
    credentials: Annotated[list[Credential], Meta(max_length=100)] = []
    llm: list[ModelProvider] = []
    llm_auth_headers: Annotated[list[AuthHeader], FEW] = []
    models: Models = field(default_factory=Models)
    allow_provider_tools: list[ProviderTool] = []
    budget_key: Label | None = None
    budget_warnings: bool = False
    awf_sidecars: bool = False
    lease: Lease | None = None
    transcripts: bool = False
    workspace: HostPath | None = None
    workdir: HostPath | None = None
    stage: bool = False
    live: bool = False
    mount: Annotated[list[Mount], FEW] = []
    hide: Annotated[list[HostPath], FEW] = []
    devices: Annotated[list[DevicePattern], Meta(max_length=100)] = []
    env: Annotated[list[Variable], FEW] = []
    env_all: bool = False
    exclude_env: Annotated[list[Label], FEW] = []
    audit_dir: HostPath | None = None
    tools: Tools = field(default_factory=Tools)
    mcp_servers: Annotated[dict[str, McpServer], Meta(max_length=32)] = {}
    mcp_scripts: Annotated[dict[str, McpScript], Meta(max_length=100)] = {}
    safe_outputs: dict[str, Any] | None = None  # outputs/settings.py checks it
    enclaves: Annotated[list[Enclave], Meta(max_length=2)] = []
    private_to_public_flows: Literal["allow"] | Annotated[list[str], FEW] = []

    def __post_init__(self) -> None:
        for name in self.mcp_servers:
            check_server_name(name)
        for name in self.mcp_scripts:
            check_script_name(name)
        if len({each.kind for each in self.enclaves}) < len(self.enclaves):
            raise ValueError("enclaves has two entries of one kind; list all their repos under one")
        catalogue(self.enclaves)
        if self.stage and self.live:
            raise ValueError("stage and live exclude each other; choose one")
        if len({provider.name for provider in self.llm}) < len(self.llm):
            raise ValueError("llm names a provider twice; give each once")


class Window(Strict, frozen=True):
    rows: Annotated[int, Meta(ge=0, le=65535)]
    columns: Annotated[int, Meta(ge=0, le=65535)]


class Registry(Strict, frozen=True):
    hosts: Annotated[list[DomainRule], FEW] = []
    mirrors: Annotated[
        list[Text], Meta(max_length=1000, description="HOST:PORT. These may have private addresses.")
    ] = []


class RunRequest(Strict, frozen=True):
    command: Annotated[list[str], Meta(min_length=1)]
    cwd: Annotated[str, Meta(description="The caller's directory. Relative paths start here.")]
    policy: Policy = field(default_factory=Policy)
    environment: Annotated[
        dict[str, str], Meta(description="The caller's. Keys are read from it; the jail gets what is allowed.")
    ] = {}
    registries: Annotated[
        dict[str, Registry],
        Meta(description="Where the caller's package managers fetch from. Default: where the machine's own do."),
    ] = {}
    trigger: Annotated[
        dict[str, Any] | None, Meta(description="For safe-outputs: the `subject` and `number` that started the job.")
    ] = None
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    stdin: Annotated[bool, Meta(description="Keep stdin open for PUT /stdin. Otherwise it is empty.")] = False
    terminal: Annotated[
        list[Literal["stdin", "stdout", "stderr"]], Meta(description="The streams that are one terminal.")
    ] = []
    window: Window | None = None
    merge_stderr: Annotated[bool, Meta(description="Send stderr down stdout, which keeps their order.")] = False

    def __post_init__(self) -> None:
        if not self.cwd.startswith("/"):
            raise ValueError("cwd must be an absolute path")
        texts = " ".join((self.cwd, *self.command, *self.environment, *self.environment.values()))
        if UNUSABLE.search(texts):
            raise ValueError("a command, a path or a variable holds a NUL character, or is not Unicode")


def convert(data: object, model: type[T]) -> T:
    """Numbers may come as text, as they do from flags."""
    try:
        return msgspec.convert(data, model, strict=False, dec_hook=lambda kind, value: kind.parse(value))
    except UnicodeError:
        raise Invalid((), "a key or a number is not valid text") from None
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
    steps = re.findall(r"\.([\w-]+)|\[(\d+)\]", path)
    location: Location = tuple(key or int(index) for key, index in steps)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        location += (unknown[1][:80],)
        raise Invalid(location, f"unknown key; the nearest is {_nearest_key(model, location)}")
    if problem.startswith("Invalid enum value") and (choices := _choices(model, location)):
        problem += f"; choose from {', '.join(dict.fromkeys(choices))}"
    problem = re.sub(
        "`(int|float)`",
        lambda kind: "a whole number" if kind[1] == "int" else "a number",
        problem.replace(" | null`", "`"),
    )
    raise Invalid(location, problem[:1].lower() + problem[1:])


def convert_at(location: Location, data: object, model: type[T]) -> T:
    """For one entry of a mapping, since msgspec does not say which of them is wrong."""
    try:
        return convert(data, model)
    except Invalid as error:
        raise Invalid((*location, *error.location), error.problem) from None


def plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=Text.__str__)


def _choices(model: Any, location: Location) -> list[str]:
    """Those of the Literal at this place."""
    if get_origin(model) is Literal:
        return [*get_args(model)]
    if isinstance(model, type) and issubclass(model, Struct):
        keys = [key for key in location if isinstance(key, str)]
        inner = [info.type for info in msgspec.structs.fields(model) if [info.encode_name] == keys[:1]]
        location = tuple(keys[1:])
    else:
        inner = [*get_args(model)]
    return [choice for each in inner for choice in _choices(each, location)]


def _nearest_key(model: type, location: Location) -> str:
    wrong = [str(key).lower().replace("_", "-") for key in location]

    def likeness(key: tuple[str, ...]) -> float:
        return difflib.SequenceMatcher(None, key[-1], wrong[-1]).ratio() + 0.1 * (list(key[:-1]) == wrong[:-1])

    return ".".join(max(_keys(model), key=likeness)).removeprefix("policy.")


def _keys(model: type) -> Iterator[tuple[str, ...]]:
    for info in msgspec.structs.fields(model):
        yield (info.encode_name,)
        if inner := _struct_in(info.type):
            yield from ((info.encode_name, *key) for key in _keys(inner))
        elif get_origin(info.type) is dict and get_origin(entry := get_args(info.type)[1]) is None:
            yield from ((info.encode_name, "NAME", *key) for key in (_keys(entry) if issubclass(entry, Struct) else ()))


def _struct_in(kind: Any) -> type | None:
    """That which it is, may be, or lists."""
    if isinstance(kind, type) and issubclass(kind, Struct):
        return kind
    return next(filter(None, map(_struct_in, () if get_origin(kind) is dict else get_args(kind))), None)
