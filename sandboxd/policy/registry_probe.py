"""Asks a runner's package managers for their indexes, and learns the hosts behind them. It is slow."""

import html
import json
import re
import subprocess
import sys
import threading
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from firewall.names import bracketed
from sandboxd.policy.mirror_trail import MAX_PAGE_BYTES, URL, Index, destinations, follow
from sandboxd.policy.registries import NOWHERE, Runner

T = TypeVar("T")
R = TypeVar("R")

PROGRAM_SECONDS = 20
TRAIL_SECONDS = 10
MAX_INDEXES = 50

_PIPS_DEFAULT = (
    "from pip._internal.models.index import PyPI as p; print(p.simple_url, 'https://' + p.file_storage_domain)"
)
_NPMS_WITH_PASSWORD = re.compile(r"""(?im)^ *(@[\w.-]+:)?registry *= *["']?(https?://[^\s/]*@[^\s"';#]+)""")
_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


class Learnt(NamedTuple):
    hosts: list[str]  # as rules
    mirrors: list[str]  # HOST:PORT, of the indexes that the settings name
    is_whole: bool  # every mirror answered


def learn(runner: Runner, user: tuple[int, int] | None = None) -> Learnt:
    """`user` is who runs the programs."""
    asking = _Asking(runner, user)
    answers = _all_at_once(lambda ask: [*ask(asking)], _QUESTIONS[runner.family], 2 * PROGRAM_SECONDS)
    indexes = list(dict.fromkeys(index for answer in answers for index in answer or ()))[:MAX_INDEXES]
    defaults = destinations(index.url for index in indexes if index.is_default)
    mirrors = [index for index in indexes if not destinations([index.url]) <= defaults]
    trails = _all_at_once(follow, mirrors, TRAIL_SECONDS)
    reached = destinations([*(index.url for index in indexes), *(url for trail in trails for url in trail or ())])
    rules = {f"={bracketed(to.host) if to.port in (80, 443) else to}" for to in reached}
    is_whole = None not in answers and None not in trails
    return Learnt(sorted(rules), sorted(map(str, destinations(each.url for each in mirrors))), is_whole)


def _all_at_once(work: Callable[[T], R], items: list[T], seconds: float) -> list[R | None]:
    """None for each that is late. A pool would wait for those, and a reply that trickles never times out."""
    results: list[R | None] = [None] * len(items)

    def do(number: int) -> None:
        results[number] = work(items[number])

    threads = [threading.Thread(target=do, args=(number,), daemon=True) for number in range(len(items))]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return list(results)


class _Asking:
    def __init__(self, runner: Runner, user: tuple[int, int] | None) -> None:
        self.runner = runner
        self._as: dict[str, Any] = {"user": user[0], "group": user[1], "extra_groups": []} if user else {}

    def output(self, program: str, *arguments: str, environment: dict[str, str] | None = None) -> str:
        """Empty if it is missing or fails."""
        variables = dict(self.runner.environment if environment is None else environment, PATH=self.runner.search_path)
        if self.runner.hides_home:
            variables |= {"HOME": NOWHERE, "XDG_CONFIG_HOME": NOWHERE}
        if not (path := program if program.startswith("/") else self.runner.programs.get(program)):
            return ""
        try:
            done = subprocess.run(
                [path, *arguments],
                cwd="/",
                env=variables,
                input=b"",
                capture_output=True,
                timeout=PROGRAM_SECONDS,
                check=True,
                **self._as,
            )
        except (OSError, subprocess.SubprocessError):
            return ""
        return bytes(done.stdout).decode(errors="replace")

    def texts(self, *endings: str) -> Iterator[str]:
        for path in self.runner.settings():
            with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                yield file.read(MAX_PAGE_BYTES) if path.endswith(endings) else ""

    def tables(self) -> Iterator[dict[str, object]]:
        for text in self.texts(".toml", "/config"):
            with suppress(ValueError):
                yield tomllib.loads(text)


def _at(table: object, key: str) -> object:
    return table.get(key) if isinstance(table, dict) else None


def _pips_default(asking: _Asking) -> Iterator[Index]:
    said = asking.output(sys.executable, "-Ic", _PIPS_DEFAULT) or asking.output("python3", "-Ic", _PIPS_DEFAULT)
    return (Index(url, is_default=True) for url in URL.findall(said))


def _pip(asking: _Asking) -> Iterator[Index]:
    name = next((name for name in ("pip", "pip3") if name in asking.runner.programs), None)
    said = asking.output(*([name] if name else [sys.executable, "-Im", "pip"]), "config", "list")
    for key, value in re.findall(r"(?m)^(?::env:|global|install|download)\.(.*index-url|find-links)=(.*)", said):
        yield from (Index(url, page=None if key == "find-links" else "pip/") for url in URL.findall(value))


def _uv(asking: _Asking) -> Iterator[Index]:
    values: list[object] = [asking.runner.environment.get(name) for name in _UV_VARIABLES]
    for settings in asking.tables():
        for table in (settings, settings.get("pip")):
            values += (_at(table, key) for key in ("index", "index-url", "extra-index-url"))
    return (Index(url, page="pip/") for url in URL.findall(repr(values)))


def _conda(asking: _Asking) -> Iterator[Index]:
    if name := next((name for name in ("micromamba", "mamba", "conda") if name in asking.runner.programs), None):
        bare = {"HOME": NOWHERE, "CONDA_CHANNELS": "defaults,conda-forge"}
        for environment in (bare, None):
            with suppress(ValueError, LookupError, TypeError):
                channels = json.loads(asking.output(name, "info", "--json", environment=environment))["channels"]
                # What it says with no home may still be the machine's own mirror.
                yield from (Index(url) for url in URL.findall(repr(channels)))


_QUIETLY = ("--logs-max=0", "--no-update-notifier", f"--cache={NOWHERE}")


def _npms_default(asking: _Asking) -> Iterator[Index]:
    environment = {name: value for name, value in asking.runner.environment.items() if "NPM_" not in name.upper()}
    unset = (f"--userconfig={NOWHERE}/user", f"--globalconfig={NOWHERE}/global")
    said = asking.output("npm", "config", "get", "registry", *unset, *_QUIETLY, environment=environment)
    return (Index(url, is_default=True) for url in URL.findall(said))


def _npm(asking: _Asking) -> Iterator[Index]:
    said = asking.output("npm", "config", "list", "--json", *_QUIETLY)
    for scope, url in re.findall(r'(?m)^ *"(@[^"]*:)?registry": "(https?://[^"]*)"', said):
        yield Index(url, page=None if scope else "ms/latest")
    # npm leaves out a value that holds a password.
    variables = (f"{name[len('npm_config_') :]}={value}" for name, value in asking.runner.environment.items())
    for scope, url in _NPMS_WITH_PASSWORD.findall("\n".join([*asking.texts("npmrc"), *variables])):
        yield Index(url, page=None if scope else "ms/latest")


def _apt(asking: _Asking) -> Iterator[Index]:
    said = asking.output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for path in set(re.findall(r"(?m)^mirror\+file:(/.*?)/?$", said)):
        with suppress(OSError), open(path, errors="replace") as file:
            said += "\n" + re.sub("#.*", "", file.read(MAX_PAGE_BYTES))
    return map(Index, URL.findall(said))


def _yarn(asking: _Asking) -> Iterator[Index]:
    settings = "\n".join(asking.texts(".yarnrc", ".yarnrc.yml"))
    values = re.findall(r'(?im)^\s*"?(?:@[^:]*:)?(?:npm)?registry(?:server)?\b(.*)', settings)
    values += (value for name, value in asking.runner.environment.items() if name.upper().startswith("YARN_"))
    return (Index(url, page="ms/latest") for url in URL.findall(" ".join(values)))


def _go(asking: _Asking) -> Iterator[Index]:
    for unset in ({"GOENV": "off", "GOPROXY": "", "GOSUMDB": ""}, {}):
        environment = asking.runner.environment | unset | {"GOTOOLCHAIN": "local"}
        said = asking.output("go", "env", "GOPROXY", "GOSUMDB", environment=environment)
        yield from (Index(url, is_default=bool(unset)) for url in URL.findall(said.replace("|", ",")))


def _cargo(asking: _Asking) -> Iterator[Index]:
    values: list[object] = [
        value for name, value in asking.runner.environment.items() if name.endswith(("_INDEX", "_SERVER"))
    ]
    for settings in asking.tables():
        for section, key in (("registries", "index"), ("source", "registry")):
            entries = settings.get(section)
            values += (_at(entry, key) for entry in (entries.values() if isinstance(entries, dict) else ()))
    return (Index(url, page="config.json") for url in URL.findall(repr(values)))


def _maven(asking: _Asking) -> Iterator[Index]:
    settings = re.sub("(?s)<!--.*?-->", "", "".join(asking.texts(".xml")))
    return (Index(html.unescape(url)) for url in re.findall(r"<url>\s*(https?://[^<\s]+)", settings))


_QUESTIONS: dict[str, list[Callable[[_Asking], Iterator[Index]]]] = {
    "python": [_pips_default, _pip, _uv, _conda],
    "node": [_npms_default, _npm, _yarn],
    "go": [_go],
    "rust": [_cargo],
    "java": [_maven],
    "linux-distros": [_apt],
}
