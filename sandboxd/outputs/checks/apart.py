"""The jail in which a check or a scanner meets a proposal's code. It sees no more of the host than the agent did."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.errors import Refusal
from sandboxd.outputs.code.checkout import directories
from sandboxd.outputs.inner_runs import own_command, result_in, way_out
from sandboxd.outputs.policy_file import OutputsPolicy
from sandboxd.paths import ancestors, is_within
from sandboxd.policy.enclave_model import catalogue
from sandboxd.policy.environment import DEFAULT_PATH
from sandboxd.policy.model import Policy, plain

_LIMITS = ("memory", "cpus", "pids", "disk", "exclude-env")  # the agent's bind its code too


@dataclass(frozen=True)
class Apart:
    top: Path
    policy: OutputsPolicy
    checkouts: list[str]
    environment: dict[str, str]  # for the client

    @property
    def workspace(self) -> Path:
        return self.top / "workspace"

    def command(self, words: list[str], allowed: list[str], **keys: Any) -> list[str]:
        """Built from nothing, so that it has none of the agent's models, tools, credentials or variables."""
        run = self.policy.run
        limits = {key: value for key in _LIMITS if (value := getattr(run, key.replace("-", "_"))) is not None}
        private = [*self.checkouts, *(_resolved(each.path) for each in catalogue(run.enclaves) if each.path)]
        histories = [os.path.abspath(each) for top in private for each in directories(top)]
        # The policy may spell out a tool's secret.
        hidden = filter(os.path.exists, [*private, *histories, os.path.realpath(self.policy.path)])
        policy = limits | {
            "network": way_out(run) | {"allowed": allowed, "blocked": run.network.blocked},
            "hide": [*run.hide, *hidden],
            "workspace": str(self.workspace),
            "audit-dir": str(self.top / "record"),
        }
        (path := self.top / "policy.json").write_text(json.dumps(plain(policy | keys), ensure_ascii=False), "utf-8")
        return own_command("run", "--policy", str(path), "--", *words)

    def result(self, said: str) -> dict[str, Any]:
        """Raises Refusal, with the client's words, if the command never ran."""
        if (result := result_in(self.top / "record")).get("reason") in (None, "failed"):
            raise Refusal(said.strip().removeprefix("sandboxd: ") or "the daemon did not answer; see `sandboxd doctor`")
        return result


@contextmanager
def apart(policy: OutputsPolicy, environment: Mapping[str, str]) -> Iterator[Apart]:
    checkouts = _checkouts(policy.run, environment)
    # The client runs package managers from PATH, outside any jail, to learn their registries.
    trusted = [
        each
        for each in environment.get("PATH", "").split(":")
        if each.startswith("/")
        and not any(is_within(path, top) for path in (each, os.path.realpath(each)) for top in checkouts)
    ]
    with tempfile.TemporaryDirectory(
        prefix="sandboxd-check-", dir=environment.get("RUNNER_TEMP") or None, ignore_cleanup_errors=True
    ) as top:
        jail = Apart(Path(top).resolve(), policy, checkouts, {**environment, "PATH": ":".join(trusted) or DEFAULT_PATH})
        jail.workspace.mkdir()
        yield jail


def _checkouts(run: Policy, environment: Mapping[str, str]) -> list[str]:
    """Where the agent may have written, and the job's token may lie. No workspace holds a home."""
    home, found = os.path.realpath(environment.get("HOME") or "/root"), set()
    for place in map(_resolved, filter(None, (".", run.workspace, environment.get("GITHUB_WORKSPACE")))):
        tops = (each for each in (place, *ancestors(place)) if os.path.exists(f"{each}/.git"))
        if (top := next(tops, None)) and not is_within(home, top):
            found.add(top)
    return sorted(found)


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
