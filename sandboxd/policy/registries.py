"""Where a runner's package managers fetch from, as they themselves say. The client imports this, so it imports little.

An earlier agent may have written anything into the workspace, so no program, setting or file is taken from there.
"""

import os
import sys

from sandboxd.paths import is_within

# The ecosystems that hold a registry, and whose.
FAMILIES = {name: name for name in ("python", "node", "linux-distros", "go", "rust", "java")}
FAMILIES["python-native"] = "python"
UNLISTED = ("python", "node", "linux-distros")  # whose default registries are known only by asking
NOWHERE = "/sys/nonexistent"  # not even root can make it, as npm would try to

_PROGRAMS = {
    "python": ("pip", "pip3", "python3", "conda", "mamba", "micromamba"),
    "node": ("npm",),
    "linux-distros": ("apt-get",),
    "go": ("go",),
}
# Where each tool keeps its settings: on the machine, in a home, and in a file that a variable names in their stead.
SYSTEM_FILES = {
    "pip": ["/etc/pip.conf", "/etc/xdg/pip/pip.conf"],
    "uv": ["/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml"],
    "conda": ["/etc/conda/.condarc"],
    "npm": ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"],
    "maven": ["/etc/maven/settings.xml"],
    "apt": ["/etc/apt/sources.list"],
}
HOME_FILES = {
    "pip": [".config/pip/pip.conf", ".pip/pip.conf"],
    "uv": [".config/uv/uv.toml"],
    "conda": [".condarc", ".conda/.condarc", ".config/conda/.condarc", ".mambarc"],
    "npm": [".npmrc"],
    "classic-yarn": [".yarnrc"],
    "yarn": [".yarnrc.yml"],
    "go": [".config/go/env"],
    "maven": [".m2/settings.xml"],
}
FILE_VARIABLES = {
    "pip": ["PIP_CONFIG_FILE"],
    "uv": ["UV_CONFIG_FILE"],
    "conda": ["CONDARC"],
    "npm": ["npm_config_userconfig", "NPM_CONFIG_USERCONFIG"],
    "go": ["GOENV"],
}
# Each family's tools, and any other places that say where it fetches from.
_TOOLS = {
    "python": ("pip uv conda", ""),
    "node": ("npm classic-yarn yarn", "$NPM_CONFIG_GLOBALCONFIG"),
    "go": ("go", ""),
    "rust": ("", "$CARGO_HOME/config.toml $CARGO_HOME/config"),
    "java": ("maven", ""),
    "linux-distros": ("apt", "/etc/apt/sources.list.d"),
}
_PREFIXES = {
    "python": ("PIP_", "UV_", "CONDA", "MAMBA"),
    "node": ("NPM_CONFIG_", "YARN_REGISTRY", "YARN_NPM_REGISTRY_SERVER"),
    "go": ("GOPROXY", "GOSUMDB", "GOENV", "GOROOT"),
    "rust": ("CARGO_HOME", "CARGO_REGISTRIES_", "RUSTUP_DIST_SERVER"),
}
_GENERAL = """
    HOME XDG_CONFIG_HOME XDG_CONFIG_DIRS PYENV_ROOT PYENV_VERSION VOLTA_HOME ASDF_DATA_DIR LD_LIBRARY_PATH
    SSL_CERT_FILE SSL_CERT_DIR HTTP_PROXY HTTPS_PROXY NO_PROXY
""".split()


class Runner:
    """One family's programs and settings, less all that lies in the `untrusted` directories."""

    def __init__(self, family: str, environment: dict[str, str], untrusted: list[str]) -> None:
        self.family = family
        self._untrusted = [os.path.realpath(path) for path in untrusted]
        directories = [path for path in environment.get("PATH", os.defpath).split(":") if path.startswith("/")]
        directories = [*filter(self.trusts, directories)]
        self.environment = {
            name: value
            for name, value in environment.items()
            if (name.upper() in _GENERAL or name.upper().startswith(_PREFIXES.get(family, ())))
            and all(self.trusts(part) for part in value.split(":") if part.startswith("/") and part[:2] != "//")
        }
        self.environment.setdefault("HOME", NOWHERE)
        self.programs: dict[str, str] = {}
        for name in _PROGRAMS.get(family, ()):
            found = (path for directory in directories if os.access(path := f"{directory}/{name}", os.X_OK))
            if path := next(filter(self.trusts, found), ""):
                self.programs[name] = path
        self.search_path = ":".join(directories)
        # A program cannot be told to pass over one file, so it is shown no home if one there is not to be trusted.
        self.hides_home = not all(map(self.trusts, self._places()))

    def trusts(self, path: str) -> bool:
        spellings = os.path.abspath(path), os.path.realpath(path)
        return not any(is_within(spelling, directory) for spelling in spellings for directory in self._untrusted)

    def settings(self) -> list[str]:
        """The files that exist, of those that say where to fetch from."""
        return [path for path in self._places() if os.path.exists(path) and self.trusts(path)]

    def _places(self) -> list[str]:
        home = self.environment["HOME"]
        places = {"~": home, "$XDG_CONFIG_HOME": f"{home}/.config", "$CARGO_HOME": f"{home}/.cargo"}
        places |= {f"${name.upper()}": value for name, value in self.environment.items()}
        parts = (path.partition("/") for path in _places_of(self.family))
        paths = (places.get(top, top) + slash + rest for top, slash, rest in parts)
        return [path for path in paths if path.startswith("/")]

    def state(self) -> str:
        """While this stays the same, so does what its package managers would say."""
        files = [(path, os.stat(path).st_mtime_ns) for path in (*self.settings(), *self.programs.values())]
        own = sorted(item for item in self.environment.items() if item[0].upper() not in _GENERAL)
        return repr((files, own, self.hides_home, sys.executable))


def families_in(*lists: list[str]) -> set[str]:
    """Those of the ecosystems that these rules name."""
    return {FAMILIES[name] for rules in lists for name in FAMILIES.keys() & map(str.lower, rules)}


def _places_of(family: str) -> list[str]:
    """As a shell would write them."""
    tools, others = _TOOLS[family]
    places: list[str] = []
    for tool in tools.split():
        places += SYSTEM_FILES.get(tool, ())
        places += (f"~/{name}".replace("~/.config/", "$XDG_CONFIG_HOME/") for name in HOME_FILES.get(tool, ()))
        places += (f"${name}" for name in FILE_VARIABLES.get(tool, ()))
    return places + others.split()
