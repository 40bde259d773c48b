"""The operator's file: keys that no workflow need hold, and prices."""

import os
from dataclasses import dataclass, field

from proxy.llm.policy import Price
from proxy.llm.providers import PROVIDERS
from sandboxd.errors import Refusal, explain
from sandboxd.policy.model import Strict, convert
from sandboxd.policy.values import BaseUrl

DEFAULT_PATH = "/etc/sandboxd/config.yaml"
MAX_KEY_FILE_BYTES = 1 << 16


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


class Settings(Strict, frozen=True):
    providers: dict[str, ProviderEntry] = {}
    prices: dict[str, Price] = {}


@dataclass(frozen=True)
class Operator:
    settings: Settings = field(default_factory=Settings)
    files: list[str] = field(default_factory=list)  # which no jail may see

    def variables_for(self, name: str) -> dict[str, str]:
        """A key file is read for each run, so that it can be replaced at any time."""
        entry, key = self.settings.providers[name], self.settings.providers[name].key
        if entry.key_file:
            _check_private(entry.key_file, has_secrets=True)
            with open(entry.key_file, encoding="utf-8-sig", errors="replace") as file:
                key = file.read(MAX_KEY_FILE_BYTES)
        return entry.variables | ({PROVIDERS[name].usual_key: key} if key else {})


def read_operator(path: str) -> Operator:
    """With no path, the default one if it exists."""
    if not path and not os.path.exists(DEFAULT_PATH):
        return Operator()
    from sandboxd.policy.file import read_settings  # YAML is slow to import

    settings = read_settings(path := path or DEFAULT_PATH, lambda data: convert(data, Settings))
    entries = settings.providers.values()
    _check_private(path, has_secrets=any(entry.key or entry.variables for entry in entries))
    operator = Operator(
        settings, [os.path.realpath(file) for file in (path, *(entry.key_file for entry in entries)) if file]
    )
    for name, entry in settings.providers.items():
        if name not in PROVIDERS:
            raise Refusal(f"{path}: providers.{name} is not a provider; choose from {', '.join(PROVIDERS)}")
        for variable in entry.variables.keys() - PROVIDERS[name].variables:
            known = ", ".join(PROVIDERS[name].variables)
            raise Refusal(f"{path}: providers.{name}.variables.{variable} is not one of {known}")
        operator.variables_for(name)
    return operator


def _check_private(path: str, has_secrets: bool) -> None:
    try:
        status = os.stat(path)
    except OSError as error:
        raise Refusal(f"cannot read the operator's {explain(error)}") from None
    if status.st_uid != 0 or status.st_mode & (0o077 if has_secrets else 0o022):
        fix = f"sudo chown root {path} && sudo chmod {'600' if has_secrets else 'go-w'} {path}"
        raise Refusal(f"{path} must be {'private to' if has_secrets else 'writable only by'} root: {fix}")
