"""A request, turned into what each part of a run is told."""

import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from firewall.names import Destination
from firewall.policy import Credential
from proxy.llm.policy import Upstream
from proxy.llm.providers import secrets_in
from sandboxd.errors import Refusal
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import LLM_PORT, PROXY_PORT, Launch, Stdio
from sandboxd.jail.site import AllowedPaths, Wishes
from sandboxd.jail.steps import Owner
from sandboxd.policy import environment, injection, services
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.ceiling import Ceiling
from sandboxd.policy.credentials import mask_credentials, names_a_credential
from sandboxd.policy.domains import Domains
from sandboxd.policy.engines import Engines
from sandboxd.policy.model import Registry, RunRequest, Window, plain
from sandboxd.policy.operator import Operator
from sandboxd.policy.upstreams import choose_upstreams
from sandboxd.policy.way_out import choose_proxy
from sandboxd.processes.privileges import User
from sandboxd.records.events import RunStarted
from sandboxd.runs.daily import daily_budget
from sandboxd.workers.errands import MakePlan

_DESCRIPTORS = {"stdin": 0, "stdout": 1, "stderr": 2}


class Caller(Struct, frozen=True):
    """As the kernel names the peer of the socket."""

    user: User
    pid: int


def _held_outside(
    upstreams: list[Upstream], credentials: list[Credential], callers: Mapping[str, str]
) -> dict[str, str]:
    """The secrets that the run's services hold, and what each is.

    Not the operator's keys: a refusal would tell the caller that a guess was right.
    """
    known = " ".join(callers.values())
    keys = [key for upstream in upstreams for key in secrets_in(upstream.settings) if key in known]
    injected = {each.secret.rpartition(" ")[2]: f"the value of {each.variable}" for each in credentials}
    return dict.fromkeys(keys, "the key for --llm") | injected


class Order:
    def __init__(
        self, caller: Caller, request: RunRequest, operator: Operator, machines: Mapping[str, Registry]
    ) -> None:
        """`machines` are the registries of the machine's own package managers."""
        self.caller, self.request = caller, request
        self._operator, ceiling = operator, Ceiling(operator, machines)
        self.policy = policy = ceiling.settle(request.policy)
        assert policy.timeout and policy.memory and policy.pids and policy.disk
        self.timeout, self.pids = policy.timeout, policy.pids
        self.memory_bytes, self.disk_bytes = policy.memory.bytes, policy.disk.bytes
        self.canaries = Canaries()
        self._decoys = self.canaries.decoys()
        proxy = choose_proxy(policy, request.environment, operator)
        upstreams = choose_upstreams(policy, request.environment, operator, proxy)
        registries, self._notes = ceiling.trim({**machines, **request.registries})
        domains = Domains(policy.network, plain(operator.settings.ecosystems), registries)
        self._notes += domains.notes
        credentials = injection.injected(policy, request.environment)
        self._placeholders = injection.placeholders(credentials, self.canaries)
        self.engines = Engines(upstreams, f"http://127.0.0.1:{LLM_PORT}", request.environment, self.canaries)
        self.firewall = services.firewall_policy(policy, domains, credentials, upstreams, operator, proxy)
        self.firewall = replace(self.firewall, canaries=self.canaries.minted)
        ceiling.check_way_out(self.firewall, upstreams)
        self.signs_for_aws = any(upstream.provider == "bedrock" for upstream in upstreams)
        cap, self._daily_line = operator.daily_cap(caller.user.uid)
        self.daily = daily_budget(caller.user.uid, policy, request.environment, cap)
        self.proxy = replace(services.proxy_policy(policy, upstreams, operator, cap), canaries=self.canaries.minted)
        held = _held_outside(upstreams, credentials, request.environment)
        self.variables = environment.select(policy, request.environment, [*held])
        self._keep_out(held)

    def _keep_out(self, held: dict[str, str]) -> None:
        carriers = [(f"--env {name}", value) for name, value in self.variables.chosen.items()]
        carriers += (("the command", word) for word in self.request.command)
        for carrier, text in carriers:
            for secret, what in held.items():
                if secret in text:
                    raise Refusal(f"{carrier} would take {what} into the jail, which has a placeholder for it")

    @property
    def secrets_in_the_jail(self) -> list[str]:
        """The caller's credentials that the caller passes in."""
        passed = "\0".join((*self.variables.chosen.values(), *self.request.command))
        named = (value for name, value in self.variables.chosen.items() if names_a_credential(name))
        return [
            secret
            for secret in {*self.variables.secrets, *named}
            if secret in passed and len(secret) >= environment.MIN_SECRET_LENGTH
        ]

    def ceiling_on(self, key: str) -> str:
        """For the end of advice to raise a limit."""
        line = self._daily_line if key == "max-daily-ai-credits" else self._operator.lines.get(f"ceiling.{key}")
        return f", as far as the operator allows at {line}" if line else ""

    @property
    def behind_sudo(self) -> Owner | None:
        """Who typed the command, and must be able to delete what it leaves."""
        ids = [self.request.environment.get(name, "") for name in ("SUDO_UID", "SUDO_GID")]
        is_sudo = self.caller.user.uid == 0 and all(re.fullmatch("[0-9]{1,9}", number) for number in ids)
        return Owner(*map(int, ids)) if is_sudo else None

    def plan_job(self, run_uid: int, own_paths: list[str], is_dry_run: bool, authority: str | None = None) -> MakePlan:
        policy, request = self.policy, self.request
        callers = {name: value for name in environment.PLANNING_VARIABLES if (value := request.environment.get(name))}
        wishes = Wishes(
            cwd=request.cwd,
            workspace=plain(policy.workspace),
            live=policy.live,
            mounts=plain(policy.mount),
            hide=plain(policy.hide),
            audit_dir=plain(policy.audit_dir),
            environment=self.variables.inherited | self.variables.chosen | callers,
            home_files=self.engines.files,
            devices=plain(policy.devices),
            decoys=self._decoys,
            ceiling=self._allowed_paths(),
            authority=authority,
        )
        return MakePlan(
            self.caller.user, self.caller.pid, wishes, run_uid, own_paths, request.umask, is_dry_run, self.behind_sudo
        )

    def _allowed_paths(self) -> dict[str, AllowedPaths]:
        ceiling, lines = self._operator.settings.ceiling, self._operator.lines
        return {
            key: AllowedPaths(plain(getattr(ceiling, key)), lines[f"ceiling.{key}"])
            for key in ("workspace", "mount", "devices")
            if lines.get(f"ceiling.{key}") and getattr(ceiling, key) is not None
        }

    def environment(self, plan: Plan) -> dict[str, str]:
        return (
            self.variables.inherited
            | {"HOME": plan.home, "USER": plan.user_name, "LOGNAME": plan.user_name, "PWD": plan.cwd}
            | services.proxy_variables(f"http://127.0.0.1:{PROXY_PORT}")
            | self.engines.variables
            | self._placeholders
            | self.variables.chosen
            | plan.variables  # a bundle that --env names is among these, with the run's authority added
        )

    def launch(self, plan: Plan) -> Launch:
        request = self.request
        window = request.window or Window(24, 80)
        terminal = sorted({_DESCRIPTORS[name] for name in request.terminal})
        return Launch(
            caller=self.caller.user,
            steps=plan.steps,
            workspace=plan.workspace,
            cwd=plan.cwd,
            command=request.command,
            environment=self.environment(plan),
            umask=request.umask,
            max_file_bytes=self.disk_bytes,
            stdio=Stdio(request.stdin, terminal, request.merge_stderr, window.rows, window.columns),
            decoys=plan.decoys,
        )

    def first_event(self, run_id: str, run_uid: int, launch: Launch, plan: Plan) -> RunStarted:
        secrets = [*self.variables.secrets, *self.secrets_in_the_jail]
        policy = plain(self.policy)
        proxy = self.firewall.upstream_proxy
        policy["network"]["upstream-proxy"] = proxy and str(Destination(proxy.host, proxy.port))
        policy["env"] = [variable.name for variable in self.policy.env]
        policy["llm"] = [mask_credentials(provider, secrets) for provider in policy["llm"]]
        return RunStarted(
            run=run_id,
            caller=self.caller.user.uid,
            uid=run_uid,
            command=[mask_credentials(word, secrets) for word in launch.command],
            workspace=launch.workspace,
            policy=policy,
            variables=sorted(launch.environment),
            withheld_variables=[name for name in self.variables.withheld if name not in self._placeholders],
            notes=[*self._notes, *plan.notes],
        )
