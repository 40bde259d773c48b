"""A request, turned into what each part of a run is told."""

import os
import re

from msgspec import Struct

from firewall.names import Destination
from proxy.llm.providers import secrets_in
from sandboxd.errors import Refusal
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import LLM_PORT, PROXY_PORT, Launch, Stdio
from sandboxd.jail.site import Wishes
from sandboxd.jail.steps import Owner
from sandboxd.policy import environment, injection, services
from sandboxd.policy.credentials import mask_credentials
from sandboxd.policy.domains import Domains
from sandboxd.policy.engines import Engines
from sandboxd.policy.model import RunRequest, Window, plain
from sandboxd.policy.operator import Operator
from sandboxd.policy.upstreams import choose_upstreams
from sandboxd.policy.way_out import choose_proxy
from sandboxd.processes.privileges import User
from sandboxd.records.events import RunStarted
from sandboxd.runs.daily import daily_budget
from sandboxd.workers.errands import MakePlan

DEFAULT_MEMORY_SHARE = 0.8
_DESCRIPTORS = {"stdin": 0, "stdout": 1, "stderr": 2}


class Caller(Struct, frozen=True):
    """As the kernel names the peer of the socket."""

    user: User
    pid: int


class Order:
    def __init__(self, caller: Caller, request: RunRequest, operator: Operator) -> None:
        self.caller, self.request = caller, request
        self.policy = policy = request.policy
        proxy = choose_proxy(policy, request.environment, operator)
        upstreams = choose_upstreams(policy, request.environment, operator, proxy)
        self._domains = Domains(policy.network, plain(operator.settings.ecosystems), request.registries)
        credentials = injection.injected(policy, request.environment)
        self._placeholders = injection.placeholders(credentials)
        self._allowed_devices = plain(operator.settings.ceiling.devices)
        self.firewall = services.firewall_policy(policy, self._domains, credentials, upstreams, operator, proxy)
        self.proxy = services.proxy_policy(policy, upstreams, operator)
        self.signs_for_aws = any(upstream.provider == "bedrock" for upstream in upstreams)
        self.daily = daily_budget(caller.user.uid, policy, request.environment)
        self.engines = Engines(upstreams, f"http://127.0.0.1:{LLM_PORT}", request.environment)
        # Not the operator's keys: a refusal would tell the caller that a guess was right.
        callers = " ".join(request.environment.values())
        keys = [key for upstream in upstreams for key in secrets_in(upstream.settings) if key in callers]
        holders = dict.fromkeys(keys, "the key for --llm")
        holders |= {each.secret.rpartition(" ")[2]: f"the value of {each.variable}" for each in credentials}
        self.variables = environment.select(policy, request.environment, [*holders])
        carriers = {f"--env {name}": value for name, value in self.variables.chosen.items()}
        for carrier, text in (*carriers.items(), *(("the command", word) for word in request.command)):
            for what in (what for key, what in holders.items() if key in text):
                raise Refusal(f"{carrier} would take {what} into the jail, which has a placeholder for it")

    @property
    def memory_bytes(self) -> int:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.policy.memory.bytes if self.policy.memory else int(machine * DEFAULT_MEMORY_SHARE)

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
            allowed_devices=self._allowed_devices,
            authority=authority,
        )
        return MakePlan(
            self.caller.user, self.caller.pid, wishes, run_uid, own_paths, request.umask, is_dry_run, self.behind_sudo
        )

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
            max_file_bytes=self.policy.disk.bytes,
            stdio=Stdio(request.stdin, terminal, request.merge_stderr, window.rows, window.columns),
        )

    def first_event(self, run_id: str, run_uid: int, launch: Launch, plan: Plan) -> RunStarted:
        secrets = self.variables.secrets
        policy = plain(self.policy)
        policy["memory"] = policy["memory"] or f"{self.memory_bytes >> 20}M"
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
            notes=[*self._domains.notes, *plan.notes],
        )
