"""A request, turned into what each part of a run is told."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from firewall.names import Destination
from proxy.llm.policy import Upstream
from proxy.llm.providers import secrets_in
from sandboxd.errors import Refusal
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import LLM_PORT, MCP_PORT, Launch, Stdio
from sandboxd.jail.site import Wishes
from sandboxd.policy import environment, services, sidecars, tool_access
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.ceiling import Ceiling
from sandboxd.policy.credentials import mask_credentials, names_a_credential
from sandboxd.policy.engines import Engines
from sandboxd.policy.model import Registry, RunRequest, Window, plain
from sandboxd.policy.operator import Operator
from sandboxd.policy.toolbox import Toolbox
from sandboxd.policy.upstreams import choose_upstreams
from sandboxd.policy.way_out import choose_proxy
from sandboxd.records.events import RunStarted
from sandboxd.runs.daily import daily_budget
from sandboxd.runs.enclave_order import EnclavesOrder
from sandboxd.runs.jail_order import Caller, Common, JailOrder
from sandboxd.runs.tool_order import order_tools

_DESCRIPTORS = {"stdin": 0, "stdout": 1, "stderr": 2}
_ONLY_A_TOOLS = "and only its tool may have it; if it is no secret, write its value in the policy"
_ONLY_FOR_FETCHING = "and the enclaves' repositories are fetched with it; give the agent another token"


def _keys(upstreams: list[Upstream], callers: Mapping[str, str]) -> dict[str, str]:
    """Not the operator's: a refusal would tell the caller that a guess was right."""
    known = " ".join(callers.values())
    return {key: "the key for --llm" for upstream in upstreams for key in secrets_in(upstream.settings) if key in known}


class Order(JailOrder):
    def __init__(
        self,
        caller: Caller,
        request: RunRequest,
        operator: Operator,
        machines: Mapping[str, Registry],
        has_github_binary: bool = False,
    ) -> None:
        """`machines` are the registries of the machine's own package managers."""
        callers, ceiling = request.environment, Ceiling(operator, machines)
        policy = ceiling.settle(request.policy)
        self.outputs = None
        if policy.safe_outputs is not None:
            from sandboxd.outputs.briefing import brief  # other runs need not wait for it

            self.outputs = brief(policy, callers, request.trigger)
            policy = replace(policy, transcripts=policy.transcripts or self.outputs.needs_transcripts)
        assert policy.timeout
        self.timeout, self.command, self.canaries = policy.timeout, request.command, Canaries()
        window, terminal = request.window or Window(24, 80), sorted({_DESCRIPTORS[name] for name in request.terminal})
        self.stdio = Stdio(request.stdin, terminal, request.merge_stderr, window.rows, window.columns)
        self.timeout_grace = sidecars.TIMEOUT_GRACE_SECONDS if policy.awf_sidecars else None  # or else the usual
        self.sidecar_listeners = sidecars.LISTENERS if policy.awf_sidecars else []
        self._decoys = self.canaries.decoys()
        proxy = choose_proxy(policy, callers, operator)
        upstreams = choose_upstreams(policy, callers, operator, proxy)
        registries, notes = ceiling.trim({**machines, **request.registries})
        common = Common(caller, request, operator, ceiling, registries, proxy, upstreams, self.canaries)
        self.enclaves = EnclavesOrder(common, policy) if policy.enclaves else None
        common.upstreams = upstreams + (self.enclaves.upstreams if self.enclaves else [])
        common.held |= _keys(common.upstreams, callers)
        super().__init__(common, policy)
        self.notes[:0] = notes

        self._toolbox = toolbox = Toolbox(policy, callers, self.canaries, has_github_binary, self.outputs)
        self.tools, self.gateway = order_tools(common, policy, toolbox, self.firewall.blocked)
        servers = tool_access.urls([server.name for server in toolbox.servers], MCP_PORT)
        self._tool_files = tool_access.files(servers, toolbox.commands, MCP_PORT) if toolbox else {}
        own_urls = sidecars.URLS if policy.awf_sidecars else {}
        self._engines = Engines(upstreams, f"http://127.0.0.1:{LLM_PORT}", callers, self.canaries, servers, own_urls)
        self._own_variables = self._engines.variables | toolbox.variables
        if policy.awf_sidecars:
            self._own_variables |= sidecars.more_variables(self._engines.variables)

        self.signs_for_aws = any(upstream.provider == "bedrock" for upstream in upstreams)
        cap, self._daily_line = operator.daily_cap(caller.user.uid)
        self.daily = daily_budget(caller.user.uid, policy, callers, cap)
        self.proxy = replace(
            services.proxy_policy(policy, upstreams, operator, cap),
            canaries=self.canaries.minted,
            hides_key_usage=any(each.agent for each in policy.enclaves),
            warns_within=self.timeout.seconds if policy.budget_warnings else None,
            is_sidecar=policy.awf_sidecars,
        )
        self.variables = environment.select(policy, callers, [*common.held])
        self._keep_out(common.held)
        self.secrets_in_the_jail = self._passed_secrets()
        self.gateway = self.gateway and replace(self.gateway, agents_secrets=self.secrets_in_the_jail)

    @property
    def writes_directly(self) -> bool:
        policies = (self.policy, *(tool.policy for tool in self.tools.values()))
        return self.policy.live or any(mount.writable for policy in policies for mount in policy.mount)

    def _keep_out(self, held: dict[str, str]) -> None:
        carriers = [(f"--env {name}", value) for name, value in self.variables.chosen.items()]
        carriers += (("the command", word) for word in self.request.command)
        for carrier, text in carriers:
            for secret, what in held.items():
                if secret in text:
                    where = _ONLY_A_TOOLS if secret in self._toolbox.secrets else "which has a placeholder for it"
                    where = _ONLY_FOR_FETCHING if self.enclaves and secret == self.enclaves.token else where
                    raise Refusal(f"{carrier} would take {what} into the jail, {where}")

    def _passed_secrets(self) -> list[str]:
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
        line = self._daily_line if key == "max-daily-ai-credits" else self._common.operator.lines.get(f"ceiling.{key}")
        return f", as far as the operator allows at {line}" if line else ""

    def _wishes(self, authority: str | None) -> Wishes:
        home_files = self._engines.files | self._toolbox.home_files
        wishes = super()._wishes(authority)
        if self.policy.awf_sidecars:
            wishes = replace(wishes, hosts=sidecars.HOSTS, system_files=sidecars.files(self._engines.variables))
        return replace(wishes, home_files=home_files, decoys=self._decoys, tool_files=self._tool_files)

    def environment(self, plan: Plan) -> dict[str, str]:
        variables = super().environment(plan)
        if self.gateway:
            variables["SANDBOXD_MCP_CONFIG"] = tool_access.CONFIG
        if self._toolbox.commands:
            variables["PATH"] += f":{tool_access.COMMANDS}"
        return variables

    def first_event(self, run_id: str, run_uid: int, launch: Launch, plan: Plan) -> RunStarted:
        secrets = [*self.variables.secrets, *self.secrets_in_the_jail]
        policy = plain(self.policy)
        proxy = self.firewall.upstream_proxy
        policy["network"]["upstream-proxy"] = proxy and str(Destination(proxy.host, proxy.port))
        policy["env"] = [variable.name for variable in self.policy.env]
        policy["llm"] = [mask_credentials(provider, secrets) for provider in policy["llm"]]
        policy |= {
            key: _without_secrets(policy[key], secrets)
            for key in ("tools", "mcp-servers", "mcp-scripts", "safe-outputs")
        }
        return RunStarted(
            run=run_id,
            caller=self.caller.user.uid,
            uid=run_uid,
            command=[mask_credentials(word, secrets) for word in launch.command],
            workspace=launch.workspace,
            policy=policy,
            variables=sorted(launch.environment),
            withheld_variables=[name for name in self.variables.withheld if name not in self._placeholders],
            notes=[*self.notes, *plan.notes],
            repository=self.request.environment.get("GITHUB_REPOSITORY", "")[:200],
            workflow=self.request.environment.get("GITHUB_WORKFLOW", "")[:200],
        )


def _without_secrets(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(item, secrets) for item in value]
    return mask_credentials(value, secrets) if isinstance(value, str) else value
