"""The key `permissions`, which is for the agent's job."""

from sandboxd.policy.model import Invalid
from sandboxd.policy.nearest import nearest
from sandboxd.workflows.basics import Warn
from sandboxd.workflows.source import Source

KEY = "permissions"
READ_ALL = """
    actions attestations checks contents deployments discussions issues packages pages pull-requests
    repository-projects security-events statuses
""".split()
WRITE_ONLY = ("copilot-requests", "id-token")  # neither changes a repository
SCOPES = [*READ_ALL, *WRITE_ONLY, "artifact-metadata", "code-quality", "models", "vulnerability-alerts"]
_OF_APPS = ("metadata", "administration", "environments", "members", "secret-scanning-alerts", "workflows")
_LEVELS = ("none", "read", "write")
_NO_WRITES = "the agent's job cannot write; use `read`, and name each write under `safe-outputs`"


def read(given: object, warn: Warn) -> dict[str, str]:
    """Raises Invalid."""
    if given in ("write-all", "write"):
        raise Invalid((KEY,), _NO_WRITES)
    if given in ("read-all", "read"):
        given = {"all": "read"}
    if given in (None, "none"):
        return {}
    if not isinstance(given, dict):
        raise Invalid((KEY,), "expected read-all, or scopes such as `issues: read`")
    granted = dict.fromkeys(READ_ALL if given.get("all") == "read" else (), "read")
    for scope, level in given.items():
        if level not in _LEVELS or (level == "read" and scope in WRITE_ONLY):
            raise Invalid((KEY, scope), f"expected {'write' if scope in WRITE_ONLY else 'read'} or none")
        if level == "write" and scope not in WRITE_ONLY:
            raise Invalid((KEY, scope), _NO_WRITES)
        if scope in SCOPES:
            granted[scope] = level
        elif scope in _OF_APPS or scope.startswith("organization-"):
            warn((KEY, scope), "a job's token has no such scope, so it is ignored")
        elif scope != "all":
            raise Invalid((KEY, scope), f"unknown scope; the nearest is {nearest(scope, SCOPES)}")
    return granted


def check_import(source: Source, main: Source) -> None:
    """An import says what it needs, and grants nothing."""
    levels = []
    for each in (source, main):
        try:
            levels.append(read(each.keys.get(KEY), lambda *_: None))
        except Invalid as error:
            raise each.refusal(error.location, error.problem) from None
    granted = {"contents": "read"} | levels[1]
    for scope, level in levels[0].items():
        if _LEVELS.index(level) > _LEVELS.index(granted.get(scope, "none")):
            raise main.refusal((KEY,), f"{source.place((KEY, scope))} needs `{scope}: {level}`; add it here")
