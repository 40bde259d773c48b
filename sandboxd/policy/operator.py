"""The operator's file: keys that no workflow need hold, prices, and what callers get and may ask for."""

import json
import os
import pwd
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from proxy.llm.policy import Price, ProviderTool
from proxy.llm.providers import NO_KEY, PROVIDERS, secrets_in
from sandboxd.errors import Refusal, explain
from sandboxd.policy.credentials import holds_a_credential, names_a_credential
from sandboxd.policy.domains import NAME, Domains
from sandboxd.policy.environment import MIN_SECRET_LENGTH
from sandboxd.policy.model import Invalid, Limits, Location, Policy, convert_at, plain
from sandboxd.policy.network_model import Network
from sandboxd.policy.values import (
    UNUSABLE,
    AddressRange,
    Age,
    BaseUrl,
    ByteCount,
    DevicePattern,
    DomainRule,
    Duration,
    HostPath,
    Label,
    ModelProvider,
    Mount,
    Size,
    Strict,
    Text,
    amount,
)

T = TypeVar("T")

DEFAULT_PATH = "/etc/sandboxd/config.yaml"
MAX_KEY_FILE_BYTES = 1 << 16
MAX_SETTING_LENGTH = 8192
_PART_OF_A_URL = ("AWS_REGION", "AWS_DEFAULT_REGION", "GOOGLE_CLOUD_LOCATION", "GOOGLE_CLOUD_PROJECT")
# Stricter than libpq, which would take a mistyped password for a user, host or database. Messages show those.
_STORE_HOST = r"(?:[\w.%-]*|\[[\w:.%]+\])(?::\d+)?"
_STORE_URL = re.compile(
    rf"postgres(?:ql)?://(?:[^@/:?=]*(?::[^@/]*)?@)?{_STORE_HOST}(?:,{_STORE_HOST})*(?:/[^@?=:]*)?(?:\?[^@]*)?"
)
_NO_DEFAULT = """
    workspace workdir awf-sidecars audit-dir credentials budget-key stage live env-all tools mcp-servers mcp-scripts
    safe-outputs enclaves private-to-public-flows lease
""".split()


class ProviderEntry(Strict, frozen=True):
    base_url: BaseUrl | None = None
    key: str | None = None
    key_file: str | None = None
    variables: dict[str, str] = {}  # as a caller would set them

    def __post_init__(self) -> None:
        if self.key and self.key_file:
            raise ValueError("give key or key-file, not both")
        if self.key_file and (not self.key_file.startswith("/") or UNUSABLE.search(self.key_file)):
            raise ValueError("key-file must be an absolute path")


class NetworkCeiling(Strict, frozen=True):
    allowed: list[str] | None = None
    allow_addresses: list[AddressRange] | None = None
    allow_host_ports: list[int] | None = None
    containers: list[str] | None = None


class Ceiling(Limits, frozen=True):
    """What is not given has no ceiling, but for devices."""

    network: NetworkCeiling = msgspec.field(default_factory=NetworkCeiling)
    llm: list[ModelProvider] | None = None
    allow_provider_tools: list[ProviderTool] | None = None
    workspace: list[HostPath] | None = None
    mount: list[Mount] | None = None
    devices: list[DevicePattern] = []
    containers: list[Label] | None = None  # images, which the daemon then runs for callers who cannot use Docker
    tool_jails: Annotated[int, Meta(ge=0)] | None = None
    live: bool = True
    env_all: bool = True


class Quota(Strict, frozen=True):
    runs: Annotated[int, Meta(ge=0)] | None = None  # at once
    max_daily_ai_credits: Annotated[float, Meta(ge=0, le=100_000_000)] | None = None


class Retention(Strict, frozen=True):
    age: Age | None = None
    size: Size | None = None


class Alerts(Strict, frozen=True):
    refusals: Annotated[int, Meta(ge=1, le=1_000_000)] = 30
    upload: ByteCount = msgspec.field(default_factory=lambda: ByteCount("10M"))


class StoreUrl(Text):
    def check(self) -> None:
        if not _STORE_URL.fullmatch(self) or not re.fullmatch("[!-~]+", self):
            raise ValueError("expected postgresql://USER:PASSWORD@HOST/DATABASE, with any @, / or space as %XX")

    @property
    def has_password(self) -> bool:
        return bool(re.match("[^/]*//[^/]*:[^/]*@", self) or re.search("(password|secret|_key)=", unquote(self)))


class StoreSettings(Strict, frozen=True):
    url: StoreUrl | None = None  # with none, SQLite in the state directory
    expiry: Duration = msgspec.field(default_factory=lambda: Duration("30s"))

    def __post_init__(self) -> None:
        if not 1 <= self.expiry.seconds <= 3600:
            raise ValueError("expiry must be from 1s to 1h")


class Settings(Strict, frozen=True):
    store: StoreSettings = msgspec.field(default_factory=StoreSettings)
    ceiling: Ceiling = msgspec.field(default_factory=Ceiling)
    quotas: dict[str, Quota] = {}  # by a user's name or uid, or "default"
    retention: Retention = msgspec.field(default_factory=Retention)
    alerts: Alerts = msgspec.field(default_factory=Alerts)
    ecosystems: dict[str, list[DomainRule]] = {}
    defaults: Policy = msgspec.field(default_factory=Policy)
    providers: dict[str, ProviderEntry] = {}
    prices: dict[str, Price] = {}


@dataclass(frozen=True)
class Operator:
    settings: Settings = field(default_factory=Settings)
    files: list[str] = field(default_factory=list)  # which no jail may see
    lines: dict[str, str] = field(default_factory=dict)  # for each key of the ceiling and the quotas: FILE:LINE: text
    has_defaults: bool = False

    def quota(self, uid: int, name: str) -> tuple[Any, str]:
        """The caller's own, or else the default one, and its line. None if there is neither."""
        owners = [str(uid), "default"]
        with suppress(KeyError):
            owners[1:1] = [pwd.getpwuid(uid).pw_name] if self.settings.quotas else []
        for owner in owners:
            if (value := getattr(self.settings.quotas.get(owner), name, None)) is not None:
                return value, self.lines[f"quotas.{owner}.{name.replace('_', '-')}"]
        return None, ""

    def daily_cap(self, uid: int) -> tuple[float | None, str]:
        """The lower of the ceiling and the caller's quota, and its line."""
        ceiling = self.settings.ceiling.max_daily_ai_credits, self.lines.get("ceiling.max-daily-ai-credits", "")
        caps = ceiling, self.quota(uid, "max_daily_ai_credits")
        return min((cap for cap in caps if cap[0] is not None), default=(None, ""))

    def variables_for(self, name: str) -> dict[str, str]:
        """A key file is read for each run, so that it can be replaced at any time."""
        return _variables(name, self.settings.providers[name])


def fault_in(variable: str, value: str) -> str | None:
    """What is wrong with a provider's setting, be it the operator's or a caller's. It never quotes the value."""
    is_secret = bool(secrets_in({variable: value}))
    least = MIN_SECRET_LENGTH if is_secret else 1
    shape = r"[\w.:-]" if variable in _PART_OF_A_URL else "[!-~]"
    if re.fullmatch(rf"{shape}{{{least},{MAX_SETTING_LENGTH}}}", value, re.ASCII):
        return None
    is_key = any(variable in provider.keys for provider in PROVIDERS.values())
    keyless = f"; for a server that takes no key, set it to {NO_KEY}" if is_key else ""
    return f"must be {least} to {MAX_SETTING_LENGTH} plain characters with no spaces{keyless}"


def read_operator(path: str) -> Operator:
    """With no path, the default one if it exists."""
    if not path and not os.path.exists(DEFAULT_PATH):
        return Operator()
    from sandboxd.policy.file import read_settings  # YAML is slow to import

    data, settings, line_of = read_settings(path := path or DEFAULT_PATH, _build)
    entries = settings.providers.values()
    _check_private(path, _has_secrets(settings))
    files = [os.path.realpath(file) for file in (path, *(entry.key_file for entry in entries)) if file]
    lines = {
        ".".join(keys): f"{path}:{line_of(keys)}: {keys[-1]}: {_abridged(value)}"
        for section in ("ceiling", "quotas")
        for keys, value in _entries((section,), data.get(section, {}))
    }
    return Operator(settings, files, lines, "defaults" in data)


def _has_secrets(settings: Settings) -> bool:
    given = [(each.name, each.value) for each in settings.defaults.env if each.value and each.value[0] != "/"]
    return (
        "@" in (settings.defaults.network.upstream_proxy or "")
        or bool(settings.store.url and settings.store.url.has_password)
        or any(entry.key or entry.variables for entry in settings.providers.values())
        or any(names_a_credential(name) or holds_a_credential(value) for name, value in given)
    )


def _entries(keys: tuple[str, ...], value: object) -> Iterator[tuple[tuple[str, ...], object]]:
    yield keys, value
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _entries((*keys, key), inner)


def _abridged(value: object) -> str:
    text = json.dumps(value).replace('"', "")
    return text if len(text) <= 200 else f"{text[:200]}..."


def _build(data: dict[str, Any]) -> Settings:
    """Each entry is first converted alone, since msgspec does not say which one of a mapping is wrong."""
    providers, prices, ecosystems, quotas = (
        each if isinstance(each := data.get(key), dict) else {}
        for key in ("providers", "prices", "ecosystems", "quotas")
    )
    for name, rules in ecosystems.items():
        if not NAME.fullmatch(name):
            raise _invalid(("ecosystems", name), "a name is lower-case letters, digits and hyphens, with no dot")
        _convert_at(("ecosystems", name), rules, list[DomainRule])
    for name, entry in providers.items():
        _check_provider(name, entry)
    for pattern, price in prices.items():
        _convert_at(("prices", pattern), price, Price)
    for owner, quota in quotas.items():
        _convert_at(("quotas", owner), quota, Quota)
        if owner != "default" and not owner.isdecimal() and not _is_user(owner):
            raise _invalid(("quotas", owner), "no user has this name; give a name, a uid, or `default`")
    if isinstance(url := data.get("store"), str):
        data = data | {"store": {"url": str(_convert_at(("store",), url, StoreUrl))}}
    settings = _convert_at((), data, Settings)
    _check_policy_keys(settings, data.get("defaults", {}))
    return settings


def _is_user(name: str) -> bool:
    with suppress(KeyError, ValueError):
        return bool(pwd.getpwnam(name))
    return False


def _check_policy_keys(settings: Settings, defaults: dict[str, Any]) -> None:
    for key in _NO_DEFAULT:
        if key in defaults:
            raise _invalid(("defaults", key), "this is for each request to choose, and can have no default")
    ceiling, lists = settings.ceiling, plain(settings.ecosystems)
    for name in Limits.__struct_fields__:
        default, highest = getattr(settings.defaults, name), getattr(ceiling, name)
        if default is not None and highest is not None and amount(default) > amount(highest):
            raise _invalid(("defaults", name.replace("_", "-")), f"it is over the ceiling of {highest}")
    for section, network in (
        ("defaults", settings.defaults.network),
        ("ceiling", Network(allowed=ceiling.network.allowed or [])),
    ):
        try:
            Domains(network, lists, {})
        except Invalid as error:
            raise _invalid((section, *error.location[1:]), error.problem) from None
    for number, path in enumerate(ceiling.workspace or ()):
        if not re.fullmatch("/[^:]*(:rw)?", path):
            raise _invalid(("ceiling", "workspace", number), "expected an absolute path, with no colon")
    for number, mount in enumerate(ceiling.mount or ()):
        if not re.fullmatch("/[^:]*(:r[ow])?", mount):
            raise _invalid(("ceiling", "mount", number), "expected an absolute path, with :rw if it may be written")


def _check_provider(name: str, data: object) -> None:
    at = ("providers", name)
    if name not in PROVIDERS:
        raise _invalid(at, f"not a provider; choose from {', '.join(PROVIDERS)}")
    provider, entry = PROVIDERS[name], _convert_at(at, data, ProviderEntry)
    for variable, value in entry.variables.items():
        if variable not in provider.variables:
            raise _invalid((*at, "variables", variable), f"not one of {', '.join(provider.variables)}")
        if fault := fault_in(variable, value.strip()):
            raise _invalid((*at, "variables", variable), fault)
    if entry.key is not None and (fault := fault_in(provider.usual_key, entry.key.strip())):
        raise _invalid((*at, "key"), fault)
    try:
        _variables(name, entry)
    except Refusal as refusal:
        raise _invalid((*at, "key-file"), str(refusal)) from None


def _convert_at(location: Location, data: object, model: type[T]) -> T:
    try:
        return convert_at(location, data, model)
    except Invalid as error:
        raise _invalid(error.location, error.problem) from None


def _invalid(location: Location, problem: str) -> Invalid:
    """One slip, such as no space after a colon, makes a key part of a name. So only plain words are quoted."""
    is_word = re.compile("[a-z_-]{1,20}|[A-Z_]{1,40}").fullmatch
    error = Invalid(tuple(part if isinstance(part, int) or is_word(part) else "NAME" for part in location), problem)
    error.location = location
    return error


def _variables(name: str, entry: ProviderEntry) -> dict[str, str]:
    variable, key = PROVIDERS[name].usual_key, entry.key
    if entry.key_file:
        _check_private(entry.key_file, has_secrets=True)
        with open(entry.key_file, encoding="utf-8-sig", errors="replace") as file:
            key = file.read(MAX_KEY_FILE_BYTES).strip()
        if fault := fault_in(variable, key):
            raise Refusal(f"the operator's key in {entry.key_file} {fault}")
    return entry.variables | ({variable: key} if key else {})


def _check_private(path: str, has_secrets: bool) -> None:
    try:
        status = os.stat(path)
    except OSError as error:
        raise Refusal(f"cannot read the operator's {explain(error)}") from None
    if has_secrets and not stat.S_ISREG(status.st_mode):
        raise Refusal(f"{path} must be a regular file")
    if status.st_uid != 0 or status.st_mode & (0o077 if has_secrets else 0o022):
        fix = f"sudo chown root {path} && sudo chmod {'600' if has_secrets else 'go-w'} {path}"
        raise Refusal(f"{path} must be {'private to' if has_secrets else 'writable only by'} root: {fix}")
