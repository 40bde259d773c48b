"""The operator's settings: keys that no workflow need hold, prices, and what callers get and may ask for."""

import os
import pwd
import re
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from proxy.llm.policy import Price, ProviderTool
from proxy.llm.providers import NO_KEY, PROVIDERS, secrets_in
from sandboxd.errors import Refusal, explain
from sandboxd.policy.environment import MIN_SECRET_LENGTH
from sandboxd.policy.model import Limits, Policy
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
)

MAX_KEY_FILE_BYTES = 1 << 16
MAX_SETTING_LENGTH = 8192
_PART_OF_A_URL = ("AWS_REGION", "AWS_DEFAULT_REGION", "GOOGLE_CLOUD_LOCATION", "GOOGLE_CLOUD_PROJECT")
# Stricter than libpq, which would take a mistyped password for a user, host or database. Messages show those.
_STORE_HOST = r"(?:[\w.%-]*|\[[\w:.%]+\])(?::\d+)?"
_STORE_URL = re.compile(
    rf"postgres(?:ql)?://(?:[^@/:?=]*(?::[^@/]*)?@)?{_STORE_HOST}(?:,{_STORE_HOST})*(?:/[^@?=:]*)?(?:\?[^@]*)?"
)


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

    def variables_for(self, name: str) -> dict[str, str]:
        """`name` is its provider's. A key file is read for each run, so that it can be replaced at any time."""
        variable, key = PROVIDERS[name].usual_key, self.key
        if self.key_file:
            check_private(self.key_file, has_secrets=True)
            with open(self.key_file, encoding="utf-8-sig", errors="replace") as file:
                key = file.read(MAX_KEY_FILE_BYTES).strip()
            if fault := fault_in(variable, key):
                raise Refusal(f"the operator's key in {self.key_file} {fault}")
        return self.variables | ({variable: key} if key else {})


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


# Any caller may spend the operator's keys, so they are never without a cap.
_BESIDE_PROVIDERS = 50_000, "quotas.default.max-daily-ai-credits, which is 50000 unless it is set"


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
        usual = _BESIDE_PROVIDERS if self.settings.providers else (None, "")
        return min((cap for cap in caps if cap[0] is not None), default=usual)

    def variables_for(self, name: str) -> dict[str, str]:
        return self.settings.providers[name].variables_for(name)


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


def check_private(path: str, has_secrets: bool) -> None:
    try:
        status = os.stat(path)
    except OSError as error:
        raise Refusal(f"cannot read the operator's {explain(error)}") from None
    if has_secrets and not stat.S_ISREG(status.st_mode):
        raise Refusal(f"{path} must be a regular file")
    if status.st_uid != 0 or status.st_mode & (0o077 if has_secrets else 0o022):
        fix = f"sudo chown root {path} && sudo chmod {'600' if has_secrets else 'go-w'} {path}"
        raise Refusal(f"{path} must be {'private to' if has_secrets else 'writable only by'} root: {fix}")
