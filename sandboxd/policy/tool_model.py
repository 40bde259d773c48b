"""The keys `tools`, `mcp-servers` and `mcp-scripts`."""

import re
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, field

from proxy.mcp.policy import BUILT_IN, Language, script_variable
from sandboxd.policy.github import GitHubTools
from sandboxd.policy.network_model import Credential, Network
from sandboxd.policy.values import FEW, ByteCount, CallCount, CappedTool, Duration, Label, Strict, Text

MAX_SCRIPT_LENGTH = 1 << 20
_INPUT_TYPES = {"string": str, "number": float, "integer": int, "boolean": bool, "array": list, "object": dict}
_Source = Annotated[str, Meta(min_length=1, max_length=MAX_SCRIPT_LENGTH)]
# Docker's own grammar. The name becomes part of a URL, where `..` would lead past the operator's patterns.
_PART = r"[a-z0-9]++(?:(?:[._]|__|-++)[a-z0-9]++)*+"
_IMAGE = re.compile(
    rf"(?:\w[\w.-]*(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]*)?(?:@sha256:[0-9a-f]{{64}})?", re.ASCII
)
# Each key that only some kinds of server can honour.
_ONLY_FOR = {
    "headers": ("url",),
    "entrypoint": ("container",),
    "entrypoint_args": ("container",),
    "version": ("container",),
    "credentials": ("command",),
    **dict.fromkeys(("args", "env", "mounts"), ("command", "container")),
}


def check_server_name(name: str) -> None:
    """It becomes part of a URL, a shell command, and each engine's name for a tool."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,39}", name):
        raise ValueError("a server's name is a letter, then up to 39 letters, digits, - or _")
    if name.lower() in BUILT_IN:
        raise ValueError(f"{name} is the name of a built-in server; choose another" + _OWN_KEYS.get(name.lower(), ""))


_OWN_KEYS = {"github": ", or use tools.github"}


def check_script_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name is a letter, then up to 63 letters, digits, - or _")


class Confined(Strict, frozen=True):
    """What the policy says of a tool's own jail. A null in `env` takes the caller's variable of that name."""

    env: Annotated[dict[str, Text | None], FEW] = {}
    network: Network = field(default_factory=Network)
    credentials: Annotated[list[Credential], Meta(max_length=100)] = []
    mounts: Annotated[list[Text], Meta(max_length=100)] = []
    visibility: Literal["public", "private"] | None = None
    max_calls: CallCount | None = None
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        if self.network.upstream_proxy or self.network.no_proxy:
            raise ValueError(
                "a tool leaves by the run's proxy; set upstream-proxy and no-proxy under the top `network`"
            )
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
                raise ValueError("env: the name of a variable is letters, digits and underscores")

    @property
    def reaches_out(self) -> bool:
        network = self.network
        nearby = network.allow_host_ports or network.host_gateway_ports or network.containers
        return bool(network.allowed or network.allow_urls or nearby or self.credentials)


class McpServer(Confined, frozen=True):
    type: Literal["stdio", "local", "http", "sse"] | None = None
    command: Text | None = None
    args: Annotated[list[Text], FEW] = []
    container: Label | None = None
    version: Label | None = None
    entrypoint: Text | None = None
    entrypoint_args: Annotated[list[Text], FEW] = field(default=[], name="entrypointArgs")
    url: Text | None = None
    headers: Annotated[dict[str, Text], Meta(max_length=50)] = {}
    allowed: Annotated[list[str | CappedTool], FEW] | None = None
    required: bool = True
    startup_timeout: Duration | None = None
    registry: Text | None = None  # only says where the server came from

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = [kind for kind in ("command", "container", "url") if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError("give exactly one of command, container and url")
        if self.type and (self.type in ("http", "sse")) != bool(self.url):
            raise ValueError(f"type {self.type} does not go with {kinds[0]}; leave type out")
        for key, takers in _ONLY_FOR.items():
            if getattr(self, key) and kinds[0] not in takers:
                raise ValueError(f"{key.replace('_a', 'A')} is only for a {' or a '.join(takers)}, not a {kinds[0]}")
        if self.url and self.network != Network():
            raise ValueError("a server at a url runs elsewhere, so it can have no network rules; drop `network`")
        if self.image and not _IMAGE.fullmatch(self.image):
            raise ValueError("container: expected an image such as ghcr.io/acme/server:1.2, and its tag only once")
        if self.container and self.network.allow_urls:
            raise ValueError("allow-urls cannot be enforced in a container; use network.allowed, or a command")
        if self.container and self.args and (self.entrypoint_args or self.args[0].startswith("-")):
            raise ValueError(
                "args would be options for docker, and none is passed on; use entrypointArgs, env, mounts or network"
            )
        for name in self.headers:
            if not re.fullmatch(r"(?i)(?!(host|connection|content-.*|transfer-.*|mcp-.*)\Z)[a-z0-9_-]{1,100}", name):
                raise ValueError("headers: expected the name of a header such as Authorization, and none that frames")

    @property
    def image(self) -> str | None:
        return self.container and f"{self.container}{f':{self.version}' if self.version else ''}"

    @property
    def reaches_out(self) -> bool:
        return bool(self.url) or super().reaches_out


class Input(Strict, frozen=True):
    type: Literal["string", "number", "integer", "boolean", "array", "object"] = "string"
    description: str | None = None
    required: bool = False
    default: Any = None
    enum: Annotated[list[Any], Meta(min_length=1, max_length=1000)] | None = None

    def __post_init__(self) -> None:
        for value in [*(self.enum or ()), *([] if self.default is None else [self.default])]:
            try:
                msgspec.convert(value, _INPUT_TYPES[self.type])
            except msgspec.ValidationError:
                raise ValueError(f"{value!r:.60} is not of the type {self.type}; set type, or quote it") from None
        if self.enum and self.default is not None and self.default not in self.enum:
            raise ValueError("the default is not in the enum")


class McpScript(Confined, frozen=True, kw_only=True):
    description: Annotated[str, Meta(min_length=1, max_length=10_000)]
    inputs: Annotated[dict[str, Input], Meta(max_length=100)] = {}
    run: _Source | None = None
    py: _Source | None = None
    script: _Source | None = None
    go: _Source | None = None
    dependencies: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(bool(getattr(self, language)) for language in get_args(Language)) != 1:
            raise ValueError("give exactly one of run, py, script and go")
        if self.dependencies:
            raise ValueError("dependencies are not installed; install them in a step before the run, and drop the key")
        for name in self.inputs:
            check_script_name(name)
        if len({*map(script_variable, self.inputs)}) < len(self.inputs):
            raise ValueError("two inputs differ only in case, or in - and _, so they would share a variable")

    @property
    def language(self) -> Language:
        found: Language = next(language for language in get_args(Language) if getattr(self, language))
        return found

    @property
    def schema(self) -> dict[str, Any]:
        keys = ("type", "description", "default", "enum")
        return {
            "type": "object",
            "properties": {
                name: {key: value for key in keys if (value := getattr(each, key)) is not None}
                # Some providers refuse an array that says nothing of its items.
                | ({"items": {}} if each.type == "array" else {})
                for name, each in self.inputs.items()
            },
            "required": [name for name, each in self.inputs.items() if each.required and each.default is None],
            "additionalProperties": False,
        }


class Tools(Strict, frozen=True):
    github: GitHubTools | None = None
    timeout: Duration = field(default_factory=lambda: Duration("60"))
    startup_timeout: Duration = field(default_factory=lambda: Duration("120"))
    large_result: ByteCount = field(default_factory=lambda: ByteCount("512K"))
    cli_proxy: bool | Annotated[list[str], FEW] = False
