"""Where a runner's package managers fetch from, as they themselves say. The client imports this, so it imports little.

An earlier agent may have written anything into the workspace, so no program, setting or file is taken from there.
"""

import os
import sys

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
_SETTINGS = {
    "python": """
        /etc/pip.conf /etc/xdg/pip/pip.conf ~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf $PIP_CONFIG_FILE
        /etc/uv/uv.toml /etc/xdg/uv/uv.toml $XDG_CONFIG_HOME/uv/uv.toml $UV_CONFIG_FILE
        /etc/conda/.condarc ~/.condarc ~/.conda/.condarc $XDG_CONFIG_HOME/conda/.condarc ~/.mambarc $CONDARC
    """,
    "node": """
        /etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc ~/.npmrc $NPM_CONFIG_USERCONFIG $NPM_CONFIG_GLOBALCONFIG
        ~/.yarnrc ~/.yarnrc.yml
    """,
    "go": "$XDG_CONFIG_HOME/go/env $GOENV",
    "rust": "$CARGO_HOME/config.toml $CARGO_HOME/config",
    "java": "/etc/maven/settings.xml ~/.m2/settings.xml",
    "linux-distros": "/etc/apt/sources.list /etc/apt/sources.list.d",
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
        self._untrusted = tuple(os.path.join(os.path.realpath(path), "") for path in untrusted)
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
        return not any(f"{spelling}/".startswith(self._untrusted) for spelling in spellings)

    def settings(self) -> list[str]:
        """The files that exist, of those that say where to fetch from."""
        return [path for path in self._places() if os.path.exists(path) and self.trusts(path)]

    def _places(self) -> list[str]:
        home = self.environment["HOME"]
        places = {"~": home, "$XDG_CONFIG_HOME": f"{home}/.config", "$CARGO_HOME": f"{home}/.cargo"}
        places |= {f"${name.upper()}": value for name, value in self.environment.items()}
        paths = (
            places.get(top, top) + slash + rest for top, slash, rest in map(_split, _SETTINGS[self.family].split())
        )
        return [path for path in paths if path.startswith("/")]

    def state(self) -> str:
        """While this stays the same, so does what its package managers would say."""
        files = [(path, os.stat(path).st_mtime_ns) for path in (*self.settings(), *self.programs.values())]
        own = sorted(item for item in self.environment.items() if item[0].upper() not in _GENERAL)
        return repr((files, own, self.hides_home, sys.executable))


def families_in(*lists: list[str]) -> set[str]:
    """Those of the ecosystems that these rules name."""
    return {FAMILIES[name] for rules in lists for name in FAMILIES.keys() & map(str.lower, rules)}


def _split(path: str) -> tuple[str, str, str]:
    return path.partition("/")
