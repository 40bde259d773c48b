"""The operator's file: keys that no workflow need hold, prices, the way out, lists of hosts, and devices."""

import os
import re
import stat
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from proxy.llm.policy import Price
from proxy.llm.providers import NO_KEY, PROVIDERS, secrets_in
from sandboxd.errors import Refusal, explain
from sandboxd.policy.domains import NAME
from sandboxd.policy.environment import MIN_SECRET_LENGTH
from sandboxd.policy.model import Invalid, Location, Strict, WayOut, convert
from sandboxd.policy.values import BaseUrl, DevicePattern, DomainRule

T = TypeVar("T")

DEFAULT_PATH = "/etc/sandboxd/config.yaml"
MAX_KEY_FILE_BYTES = 1 << 16
MAX_SETTING_LENGTH = 8192
_PART_OF_A_URL = ("AWS_REGION", "AWS_DEFAULT_REGION", "GOOGLE_CLOUD_LOCATION", "GOOGLE_CLOUD_PROJECT")


class ProviderEntry(Strict, frozen=True):
    base_url: BaseUrl | None = None
    key: str | None = None
    key_file: str | None = None
    variables: dict[str, str] = {}  # as a caller would set them

    def __post_init__(self) -> None:
        if self.key and self.key_file:
            raise ValueError("give key or key-file, not both")
        if self.key_file and not self.key_file.startswith("/"):
            raise ValueError("key-file must be an absolute path")


class Defaults(Strict, frozen=True):
    network: WayOut = msgspec.field(default_factory=WayOut)


class Ceiling(Strict, frozen=True):
    devices: list[DevicePattern] = []


class Settings(Strict, frozen=True):
    ceiling: Ceiling = msgspec.field(default_factory=Ceiling)
    ecosystems: dict[str, list[DomainRule]] = {}
    defaults: Defaults = msgspec.field(default_factory=Defaults)
    providers: dict[str, ProviderEntry] = {}
    prices: dict[str, Price] = {}


@dataclass(frozen=True)
class Operator:
    settings: Settings = field(default_factory=Settings)
    files: list[str] = field(default_factory=list)  # which no jail may see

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

    settings = read_settings(path := path or DEFAULT_PATH, _build)
    entries = settings.providers.values()
    has_password = "@" in (settings.defaults.network.upstream_proxy or "")
    _check_private(path, has_secrets=has_password or any(entry.key or entry.variables for entry in entries))
    return Operator(
        settings, [os.path.realpath(file) for file in (path, *(entry.key_file for entry in entries)) if file]
    )


def _build(data: dict[str, Any]) -> Settings:
    """Each entry is first converted alone, since msgspec does not say which one of a mapping is wrong."""
    providers, prices, ecosystems = (
        each if isinstance(each := data.get(key), dict) else {} for key in ("providers", "prices", "ecosystems")
    )
    for name, rules in ecosystems.items():
        if not NAME.fullmatch(name):
            raise _invalid(("ecosystems", name), "a name is lower-case letters, digits and hyphens, with no dot")
        _convert_at(("ecosystems", name), rules, list[DomainRule])
    for name, entry in providers.items():
        _check_provider(name, entry)
    for pattern, price in prices.items():
        _convert_at(("prices", pattern), price, Price)
    return _convert_at((), data, Settings)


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
        return convert(data, model)
    except Invalid as error:
        raise _invalid((*location, *error.location), error.problem) from None


def _invalid(location: Location, problem: str) -> Invalid:
    """One slip, such as no space after a colon, makes a key part of a name. So only plain words are quoted."""
    is_word = re.compile("[a-z_-]{1,20}|[A-Z_]{1,40}").fullmatch
    error = Invalid(tuple(part if is_word(str(part)) else "NAME" for part in location), problem)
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
