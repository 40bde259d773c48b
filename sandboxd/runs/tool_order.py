"""What a run's gateway is told, and the jail of each of its tools."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from msgspec.structs import replace

from firewall.names import parse_host
from firewall.rules import TLS_PORT, RuleSet, is_proxy_only, parse_rule
from proxy.mcp.masks import Masks
from proxy.mcp.policy import GatewayPolicy
from sandboxd.errors import Refusal
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import Copy, Stdio
from sandboxd.jail.site import Wishes
from sandboxd.jail.steps import Cover, Overlay, Scratch
from sandboxd.policy import environment
from sandboxd.policy.model import Policy, plain
from sandboxd.policy.tool_model import McpScript
from sandboxd.policy.toolbox import GITHUB_KEY, Job, Toolbox, about
from sandboxd.policy.values import Mount
from sandboxd.runs.jail_order import Common, JailOrder

SCRIPTS_AT_ONCE = 8
ANY_UID = 4_294_967_291  # stands for a jail's in a plan that many will use
_STAGE = "/run/mounts"  # where a plan shows a container's mounts, on their way to it

HandOver = Callable[[list[int]], Awaitable[None]]  # a tool's three streams, to the gateway


class ToolOrder(JailOrder):
    def __init__(self, common: Common, run: Policy, key: str, job: Job, written: list[str]) -> None:
        """`written` is where any jail of the run writes directly. The run lends its limits, and what it forbids."""
        self.key, self.job, self.command, self._written = key, job, job.command, written
        self.stdio = Stdio(has_stdin=True, terminal=[], merge_stderr=False, rows=0, columns=0)
        self._is_copied = run.live and not job.image
        own = job.asked.network
        network = replace(
            own,
            blocked=[*own.blocked, *run.network.blocked],
            dns_servers=own.dns_servers or run.network.dns_servers,
            # GitHub's server has no key of its own for an Enterprise Server's private address.
            allow_addresses=run.network.allow_addresses if key == GITHUB_KEY else own.allow_addresses,
        )
        common.ceiling.check_network(network)
        self.is_vouched_for = bool(job.image and common.ceiling.vouches_for(job.image))
        mounts = job.mounts
        self.targets: dict[str, str] = {}
        if job.image:
            if any(not mount.target.startswith("/") for mount in mounts):
                raise Refusal("mounts: say where the container sees each, as in ./data:/data")
            places = (os.path.normpath(mount.target) for mount in mounts)
            self.targets = {f"{_STAGE}/{number}": at for number, at in enumerate(places)}
            mounts = [Mount(f"{m.source}:{at}{m.mode}") for m, at in zip(mounts, self.targets, strict=True)]
        policy = replace(run, network=network, credentials=job.asked.credentials, mount=mounts, devices=[], env=[])
        policy = replace(policy, workdir=None, awf_sidecars=False)
        # Of a container's plan only the mounts are used, and one of them may be the live workspace.
        super().__init__(common, replace(policy, env_all=False, stage=False, live=run.live and bool(job.image)))
        for rule in map(parse_rule, (text for text in own.allowed if "." in text)):
            if any(is_proxy_only(each, rule.host, rule.port or TLS_PORT) for each in self.firewall.proxy_only):
                raise Refusal(f"{rule.host} serves models, which only the agent reaches, through its metered proxy")
        if self.firewall.inspects and (written or run.live):
            raise Refusal("allow-urls and credentials cannot be enforced for a tool beside --live or a :rw mount")

    def choose_variables(self) -> None:
        """Once every secret of the run is known."""
        held = [*self._common.held]
        own = "\0".join((*self.job.env.values(), *self.command))
        usual = environment.select(self.policy, self.request.environment, held)
        self.variables = replace(usual, chosen=self.job.env, files=[path for path in usual.files if path not in own])
        self.secrets_in_the_jail = [secret for secret in held if secret in own]
        self.masks = Masks(
            [*self.secrets_in_the_jail, *map(str.lower, self.secrets_in_the_jail)]
        )  # as in a host's name

    def _wishes(self, authority: str | None) -> Wishes:
        wishes = super()._wishes(authority)
        # Only paths shape a plan, so tools that differ in nothing else can share one.
        paths = {name: value for name, value in wishes.environment.items() if "/" in value or name not in self.job.env}
        return replace(wishes, environment=paths, written_by_others=self._written, is_copied=self._is_copied)


@dataclass
class Tool:
    """The plan is made before the agent starts, so no link of the agent's can steer it."""

    order: ToolOrder
    plan: Plan
    copy: Copy | None = None
    may_pull: bool = True

    def plan_for(self, uid: int) -> Plan:
        def own(text: str | None) -> str | None:
            return text and text.replace(str(ANY_UID), str(uid))

        steps = [
            replace(step, patches=[replace(patch, text=own(patch.text)) for patch in step.patches])
            if isinstance(step, Overlay | Cover | Scratch)
            else step
            for step in self.plan.steps
        ]
        return replace(self.plan, steps=steps)


def order_tools(
    common: Common, run: Policy, toolbox: Toolbox, blocked: list[str]
) -> tuple[dict[str, ToolOrder], GatewayPolicy | None]:
    if not toolbox:
        return {}, None
    common.held |= toolbox.secrets
    mounts = [*run.mount, *(mount for job in toolbox.jobs.values() for mount in job.mounts)]
    orders, written = {}, sorted({mount.source for mount in mounts if mount.writable})
    for key, job in toolbox.jobs.items():
        with about(key):
            orders[key] = ToolOrder(common, run, key, job, written)
    for order in orders.values():
        order.choose_variables()
    for url in toolbox.dialled:
        common.ceiling.check_remote(url)
        parts = urlsplit(url)
        for rule in RuleSet(blocked).covering(host := parse_host(parts.hostname or "")):
            if rule.closes(parts.port or (TLS_PORT if parts.scheme == "https" else 80)):
                raise Refusal(f"a tool is at {host}, which network.blocked has as {rule.text}")
    servers = sum(not isinstance(job.asked, McpScript) for job in toolbox.jobs.values()) + bool(run.enclaves)
    return orders, GatewayPolicy(
        servers=toolbox.servers,
        github=toolbox.github,
        flow=toolbox.flow,
        secrets=[*toolbox.secrets],
        canaries=common.canaries.minted,
        large_result_bytes=run.tools.large_result.bytes,
        scripts_at_once=common.ceiling.scripts_at_once(servers, SCRIPTS_AT_ONCE if run.mcp_scripts else 0),
        dns_servers=plain(run.network.dns_servers),
        proxy=common.proxy,
    )
