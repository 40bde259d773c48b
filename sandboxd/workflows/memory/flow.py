"""Memory is a place to write, which the run's own rule on information flow does not know of."""

from proxy.mcp.policy import SCRIPTS
from sandboxd.errors import Refusal
from sandboxd.outputs.settings import KEY
from sandboxd.policy.model import Policy, convert
from sandboxd.workflows.basics import Json
from sandboxd.workflows.memory.settings import Memory


def check_flow(saved: list[Memory], settings: Json) -> None:
    """Raises Refusal."""
    policy, outputs = convert(settings, Policy), settings.get(KEY) or {}
    lifted = policy.private_to_public_flows
    if lifted == "allow" or outputs.get("staged") or outputs.get("visibility") == "private":
        return
    if policy.tools.github and not any(each.repository for each in saved):  # the run asks GitHub about its own
        return
    private = [name for name, each in policy.mcp_servers.items() if each.visibility == "private"]
    private += [SCRIPTS for each in policy.mcp_scripts.values() if each.visibility == "private"]
    if sources := [name for name in private if name not in lifted]:
        raise Refusal(
            f"{sources[0]} is private, and {saved[0].name} may be public; if its repository is private, "
            f"write `visibility: private` under {KEY}"
        )
