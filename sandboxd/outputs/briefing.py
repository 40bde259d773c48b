"""What a run's `safeoutputs` server is told. The daemon loads this, for a policy that has outputs."""

from collections.abc import Mapping
from typing import Any

from sandboxd.outputs.code import packing
from sandboxd.outputs.context import Context, Trigger, context_of
from sandboxd.outputs.policy_file import link_hosts
from sandboxd.outputs.settings import Settings, parse
from sandboxd.policy.model import Policy, convert_at, plain
from sandboxd.policy.toolbox import Outputs

PACK, READ = "outputs.pack", "outputs.read"
MAX_ASSET_BYTES = 10 << 20
# These run in the agent's own jail, since only there can its commits and files be seen. What they print is untrusted.
_COMMANDS = {
    PACK: packing.COMMAND,
    READ: ["bash", "-c", f'IFS= read -rd "" path; head -c {MAX_ASSET_BYTES + 1} <"$path"'],
}


def brief(policy: Policy, environment: Mapping[str, str], trigger: dict[str, Any] | None) -> Outputs:
    """Raises Invalid."""
    assert policy.safe_outputs is not None
    settings = parse(policy.safe_outputs)
    context = context_of(environment, None if trigger is None else convert_at(("trigger",), trigger, Trigger))
    return Outputs(
        briefing={
            "section": policy.safe_outputs,
            "context": plain(context),
            "hosts": link_hosts(policy.network, settings),
        },
        commands=_COMMANDS,
        repositories=_written(settings, context),
        visibility=settings.general.visibility,
        needs_transcripts=settings.detection is not None
        or any(each.rubric for each in settings.general.checks.values()),
    )


def _written(settings: Settings, context: Context) -> list[str]:
    """Names and patterns."""
    places = set()
    for kind, options in settings.types.values():
        if not settings.is_staged(options) and settings.permissions:
            places.add(getattr(options, "target_repo", None) or context.repository or "a repository")
            places.update(options.allowed_repos if kind.permissions else ())
    return sorted(place.lower() for place in places)
