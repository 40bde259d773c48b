"""Reads and checks the operator's file. No message quotes what could be a key."""

import json
import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from proxy.llm.policy import Price
from proxy.llm.providers import PROVIDERS
from sandboxd.errors import Refusal
from sandboxd.policy.credentials import holds_a_credential, names_a_credential
from sandboxd.policy.domains import NAME, Domains
from sandboxd.policy.model import Invalid, Limits, Location, convert_at, plain
from sandboxd.policy.network_model import Network
from sandboxd.policy.operator import Operator, ProviderEntry, Quota, Settings, StoreUrl, check_private, fault_in
from sandboxd.policy.values import (
    DomainRule,
    amount,
)

T = TypeVar("T")

DEFAULT_PATH = "/etc/sandboxd/config.yaml"
_NO_DEFAULT = """
    workspace workdir awf-sidecars audit-dir credentials budget-key stage live env-all tools mcp-servers mcp-scripts
    safe-outputs enclaves private-to-public-flows lease
""".split()


def read_operator(path: str) -> Operator:
    """With no path, the default one if it exists."""
    if not path and not os.path.exists(DEFAULT_PATH):
        return Operator()
    from sandboxd.policy.file import read_settings  # YAML is slow to import

    data, settings, line_of = read_settings(path := path or DEFAULT_PATH, _build)
    entries = settings.providers.values()
    check_private(path, _has_secrets(settings))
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
        entry.variables_for(name)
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
