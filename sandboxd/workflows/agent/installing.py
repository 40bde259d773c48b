"""The programs that a run needs: found on PATH, or else installed once for each version, in the runner's tool cache."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.policy import github
from sandboxd.policy.environment import is_public, private_places
from sandboxd.workflows.agent.settings import VERSION, Engine, Playwright
from sandboxd.workflows.basics import SHARED, Json, listed

# Each program's npm package, and the version that the tests run.
PACKAGES = {
    "claude": ("@anthropic-ai/claude-code", "2.1.358"),
    "codex": ("@openai/codex", "0.177.4"),
    "copilot": ("@github/copilot", "1.0.102"),
    "gemini": ("@google/gemini-cli", "0.72.0"),
    "playwright-cli": ("@playwright/cli", "0.1.22"),
}
MAX_SECONDS, MAX_DOWNLOAD_BYTES = 600, 200 << 20
_RELEASES = f"{github.PUBLIC_SERVER}/github/{github.BINARY}/releases/download"
_CHROMIUMS = ("chromium", "chromium-browser", "google-chrome")


class Programs:
    """Gathers what a run must be given to find them."""

    def __init__(self, environment: Mapping[str, str], workspace: Path, secrets: list[str]) -> None:
        """`secrets` name the variables that no installer gets."""
        self.mounts: list[str] = []
        self.variables: dict[str, str] = {}
        self.path = environment.get("PATH", os.defpath)
        self._workspace, withheld = workspace.resolve(), {*secrets, *github.TOKEN_VARIABLES}
        self._environment = {
            name: value for name, value in environment.items() if name not in withheld and name[:8] != "ACTIONS_"
        }
        usual = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME") or Path.home(), ".cache")
        self._cache = Path(environment.get("RUNNER_TOOL_CACHE") or usual, "sandboxd")

    def provide(self, engine: Engine, policy: Json) -> str:
        """The engine's path."""
        asked = (policy.get("tools") or {}).get("github", False)
        if asked is not False and (keys := asked if isinstance(asked, dict) else {}).get("mode", "local") == "local":
            self._github(keys.get("version"))
        if engine.playwright:
            self._browsers(engine.playwright)
        program = self._shown(engine.command or self._from_npm(engine.id, engine.version))
        for agent in (each["agent"] or {} for each in listed(policy.get("enclaves")) if "agent" in each):
            if (name := agent.get("engine", "copilot")) in PACKAGES:  # the run refuses any other
                self._from_npm(name, None)
        return program

    def _shown(self, program: str) -> str:
        """One that is installed in the author's checkout, of which a jail sees only what it is given."""
        found = program if "/" in program else self._which(program)
        if not (found and os.path.isabs(found) and os.path.isfile(found)):
            return program
        real, places = Path(found).resolve(), private_places(self._environment)
        if not any(path.is_relative_to(place) for path in (Path(found), real) for place in places):
            return program
        self.mounts += _packages_of(real) or [str(real)] * any(map(real.is_relative_to, places))
        return str(real)

    def _which(self, name: str) -> Path | None:
        """Never one in the workspace, which a pull request could replace."""
        places = [each for each in self.path.split(":") if not Path(each).resolve().is_relative_to(self._workspace)]
        return Path(found) if (found := shutil.which(name, path=":".join(places))) else None

    def _from_npm(self, name: str, asked: str | None) -> str:
        package, pinned = PACKAGES[name]
        found = self._which(name)
        if not found or asked not in (None, _version_of(found, package)):
            version = self._exact(package, asked or pinned)

            def install(directory: Path) -> None:
                flags = ("--no-audit", "--no-fund", "--no-update-notifier", f"--prefix={directory}")
                self._run(f"install {package}", "npm", "install", *flags, f"{package}@{version}", cwd=directory)

            found = self._once(name, version, install) / "node_modules/.bin" / name
            self.path = f"{found.parent}:{self.path}"
        # A jail shows an entry of PATH without the package that it links to.
        self.mounts += [top for top in _packages_of(found) if not is_public(top, self._environment)]
        return str(found)

    def _exact(self, package: str, version: str) -> str:
        if not re.fullmatch(VERSION, version):
            raise Refusal(f"{version[:60]!r} is not a version of {package}; write one such as 1.2.3, or latest")
        if version.count(".") >= 2:
            return version
        printed = self._run(f"look up {package}", "npm", "view", "--json", f"{package}@{version}", "version")
        if not (found := json.loads(printed or "[]")):
            raise Refusal(f"{package} has no version {version}; name one that it has")
        return str(found[-1] if isinstance(found, list) else found)

    def _browsers(self, asked: Playwright) -> None:
        command, wanted = self._from_npm("playwright-cli", asked.version), [*asked.browsers]
        # Chromium's own sandbox needs the user namespaces that a jail refuses.
        self.variables |= {"PLAYWRIGHT_MCP_BROWSER": wanted[0], "PLAYWRIGHT_MCP_SANDBOX": "false"}
        self.variables |= {"PLAYWRIGHT_MCP_OUTPUT_DIR": f"{SHARED}/agent/playwright", "NO_UPDATE_NOTIFIER": "1"}
        if wanted == ["chromium"] and (found := next(filter(None, map(self._which, _CHROMIUMS)), None)):
            self.variables["PLAYWRIGHT_MCP_EXECUTABLE_PATH"] = str(found)
            return
        place = self._environment.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(self._cache / "browsers"))
        for browser in wanted:  # which does nothing if it is there
            self._run(f"install {browser}", command, "install-browser", browser)
        self.variables["PLAYWRIGHT_BROWSERS_PATH"] = place
        self.mounts.append(place)

    def _github(self, asked: str | None) -> None:
        if self._which(github.BINARY):
            return
        version = str(asked or github.VERSION).removeprefix("v")
        machine = {"aarch64": "arm64"}.get(platform.machine(), platform.machine())

        def install(directory: Path) -> None:
            name, release = f"{github.BINARY}_Linux_{machine}.tar.gz", f"{_RELEASES}/v{version}"
            archive, sums = (
                _download(f"{release}/{name}"),
                _download(f"{release}/{github.BINARY}_{version}_checksums.txt"),
            )
            if [hashlib.sha256(archive).hexdigest(), name] not in map(str.split, sums.decode().splitlines()):
                raise ValueError("its checksum is not the release's")
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                if not (member := files.getmember(github.BINARY)).isfile() or member.size > MAX_DOWNLOAD_BYTES:
                    raise ValueError("the release does not hold the program")
                (program := directory / github.BINARY).write_bytes(files.extractfile(member).read())  # type: ignore[union-attr]
            program.chmod(0o755)

        try:
            self.path = f"{self._once(github.BINARY, version, install)}:{self.path}"
        except (OSError, HTTPException, ValueError, KeyError, EOFError, tarfile.TarError) as error:
            fix = "put it on the runner's PATH, or set tools.github.mode to remote or gh-proxy"
            raise Refusal(f"cannot install {github.BINARY} {version}: {error}; {fix}") from None

    def _once(self, name: str, version: str, install: Callable[[Path], None]) -> Path:
        """It appears whole or not at all, so jobs may race."""
        if not (directory := self._cache / f"{name}-{version}").is_dir():
            say(f"installing {name} {version} in {directory}")
            self._cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
                (fresh := Path(scratch, name)).mkdir()
                install(fresh)
                try:
                    fresh.rename(directory)
                except OSError:
                    if not directory.is_dir():
                        raise
        return directory

    def _run(self, purpose: str, name: str, *arguments: str, cwd: Path = Path("/")) -> str:
        """Away from the workspace, whose .npmrc could name another registry."""
        if not (program := self._which(name)):
            raise Refusal(f"cannot {purpose} without {name}; install Node.js on the runner, or add `runtimes: node`")
        try:
            done = subprocess.run(
                [program, *arguments],
                cwd=cwd,
                env=self._environment | {"PATH": self.path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=MAX_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Refusal(f"cannot {purpose} in {MAX_SECONDS} seconds; install it on the runner") from None
        if done.returncode:
            said = " ".join((done.stderr or done.stdout).split())[:500]
            raise Refusal(f"cannot {purpose}: {said}; check its version, or install it on the runner")
        return done.stdout


def _packages_of(program: Path) -> list[str]:
    """The outermost node_modules that holds it, if any does."""
    return [str(each) for each in program.resolve().parents if each.name == "node_modules"][-1:]


def _version_of(program: Path, package: str) -> str | None:
    for directory in program.resolve().parents:
        with suppress(OSError, ValueError, LookupError):
            if (manifest := json.loads((directory / "package.json").read_bytes()))["name"] == package:
                return str(manifest["version"])
    return None


def _download(url: str) -> bytes:
    with urlopen(url, timeout=60) as reply:
        if len(content := reply.read(MAX_DOWNLOAD_BYTES + 1)) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"{url} is over {MAX_DOWNLOAD_BYTES >> 20} MiB")
    return bytes(content)
