"""What one jail and its firewall are told, be it the agent's or a tool's."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from firewall.names import parse_host
from firewall.upstream_proxy import UpstreamProxy
from proxy.llm.policy import Upstream
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import PROXY_PORT, Launch, Stdio
from sandboxd.jail.site import AllowedPaths, Wishes
from sandboxd.jail.steps import Owner
from sandboxd.policy import environment, injection, services, sidecars
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.ceiling import Ceiling
from sandboxd.policy.domains import Domains
from sandboxd.policy.enclave_model import catalogue, withheld
from sandboxd.policy.model import Policy, Registry, RunRequest, plain
from sandboxd.policy.operator import Operator
from sandboxd.processes.privileges import User
from sandboxd.workers.errands import MakePlan
from sandboxd.workers.neighbours import USUAL_ENGINE, FindContainers


class Caller(Struct, frozen=True):
    """As the kernel names the peer of the socket."""

    user: User
    pid: int


@dataclass
class Common:
    """To all the jails of a run."""

    caller: Caller
    request: RunRequest
    operator: Operator
    ceiling: Ceiling
    registries: Mapping[str, Registry]
    proxy: UpstreamProxy | None
    upstreams: list[Upstream]
    canaries: Canaries
    held: dict[str, str] = field(default_factory=dict)  # the secrets that services and tools hold, and what each is


class JailOrder:
    variables: environment.Selection  # once every secret of the run is known
    command: list[str]
    stdio: Stdio
    secrets_in_the_jail: list[str]

    def __init__(self, common: Common, policy: Policy) -> None:
        assert policy.memory and policy.pids and policy.disk
        self.caller, self.request, self.policy, self._common = common.caller, common.request, policy, common
        self.pids, self.memory_bytes, self.disk_bytes = policy.pids, policy.memory.bytes, policy.disk.bytes
        self._apparent_memory = self.memory_bytes if policy.enclaves else 0
        domains = Domains(policy.network, plain(common.operator.settings.ecosystems), common.registries)
        self.notes = domains.notes
        credentials = injection.injected(policy, common.request.environment)
        common.held |= {each.secret.rpartition(" ")[2]: f"the value of {each.variable}" for each in credentials}
        self._placeholders = injection.placeholders(credentials, common.canaries)
        self._own_variables: dict[str, str] = {}
        firewall = services.firewall_policy(
            policy, domains, credentials, common.upstreams, common.operator, common.proxy
        )
        self.firewall = replace(firewall, canaries=common.canaries.minted)
        common.ceiling.check_way_out(self.firewall, common.upstreams)

    @property
    def behind_sudo(self) -> Owner | None:
        """Who typed the command, and must be able to delete what it leaves."""
        ids = [self.request.environment.get(name, "") for name in ("SUDO_UID", "SUDO_GID")]
        is_sudo = self.caller.user.uid == 0 and all(re.fullmatch("[0-9]{1,9}", number) for number in ids)
        return Owner(*map(int, ids)) if is_sudo else None

    @property
    def container_search(self) -> FindContainers | None:
        if not (names := {parse_host(name): str(name) for name in self.policy.network.containers}):
            return None
        engine = self._common.ceiling.docker_host(self.request.environment, os.environ)
        return FindContainers(self.caller.user, engine or USUAL_ENGINE, [*names.values()])

    def plan_job(self, run_uid: int, own_paths: list[str], is_dry_run: bool, authority: str | None = None) -> MakePlan:
        caller, wishes, umask = self.caller, self._wishes(authority), self.request.umask
        return MakePlan(caller.user, caller.pid, wishes, run_uid, own_paths, umask, is_dry_run, self.behind_sudo)

    def _wishes(self, authority: str | None) -> Wishes:
        policy, request = self.policy, self.request
        callers = {name: value for name in environment.PLANNING_VARIABLES if (value := request.environment.get(name))}
        variables = self.variables.inherited | self.variables.chosen | callers
        return Wishes(
            cwd=request.cwd,
            workspace=plain(policy.workspace),
            workdir=plain(policy.workdir),
            live=policy.live,
            mounts=plain(policy.mount),
            hide=plain(policy.hide),
            audit_dir=plain(policy.audit_dir),
            environment=variables,
            home_files={},
            devices=plain(policy.devices),
            decoys={},
            ceiling=self._allowed_paths(),
            authority=authority,
            enclosed=[str(each.path) for each in catalogue(policy.enclaves) if each.path],
            withheld=withheld(policy.enclaves),
            apparent_memory=self._apparent_memory,
            passed_summary=self.variables.chosen.get("GITHUB_STEP_SUMMARY"),
            credential_files=self.variables.files,
        )

    def _allowed_paths(self) -> dict[str, AllowedPaths]:
        ceiling, lines = self._common.operator.settings.ceiling, self._common.operator.lines
        return {
            key: AllowedPaths(plain(getattr(ceiling, key)), lines[f"ceiling.{key}"])
            for key in ("workspace", "mount", "devices")
            if lines.get(f"ceiling.{key}") and getattr(ceiling, key) is not None
        }

    def environment(self, plan: Plan) -> dict[str, str]:
        url, unproxied = f"http://127.0.0.1:{PROXY_PORT}", plain(self.policy.network.containers)
        if self.policy.awf_sidecars:
            url, unproxied = sidecars.SQUID_URL, [*sidecars.UNPROXIED, *unproxied]
        return (
            self.variables.inherited
            | {"HOME": plan.home, "USER": plan.user_name, "LOGNAME": plan.user_name, "PWD": plan.cwd}
            | services.proxy_variables(url, unproxied)
            | self._own_variables
            | self._placeholders
            | self.variables.chosen
            | plan.variables  # a bundle that --env names is among these, with the run's authority added
        )

    def launch(self, plan: Plan) -> Launch:
        return Launch(
            caller=self.caller.user,
            steps=plan.steps,
            veil=plan.veil,
            workspace=plan.workspace,
            cwd=plan.cwd,
            command=self.command,
            environment=self.environment(plan),
            umask=self.request.umask,
            max_file_bytes=self.disk_bytes,
            stdio=self.stdio,
            decoys=plan.decoys,
            apparent_memory=self._apparent_memory,
        )
