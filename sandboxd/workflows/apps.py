"""The key `github-app`: a step makes an app's token, with only the permissions that its job needs."""

from msgspec import Struct

from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.values import Strict
from sandboxd.workflows.basics import Json, listed
from sandboxd.workflows.keys import mapping
from sandboxd.workflows.permissions import WRITE_ONLY
from sandboxd.workflows.pins import pin

KEY = "github-app"
_STEP = "sandboxd-app"
_TOKEN = f"${{{{ steps.{_STEP}.outputs.token || github.token }}}}"


class App(Strict, frozen=True):
    private_key: str
    client_id: str | int | None = None
    app_id: str | int | None = None  # its older name
    owner: str | None = None
    repositories: list[str] | str | None = None
    ignore_if_missing: bool = False


class Apps(Struct, frozen=True):
    keys: Json  # the frontmatter, with a token in place of each app
    reader: App | None
    writer: App | None


def take(given: Json) -> Apps:
    """A section's own app or token comes before the workflow's. Raises Invalid."""
    keys, usual = dict(given), _app(given.get(KEY), (KEY,))

    def replace_in(holder: Json, at: Location) -> App | None:
        section = {} if holder.get(name := str(at[-1])) is True else mapping(holder, name, at[:-1])
        own = _app(section.pop(KEY, None) or section.pop("app", None), (*at, KEY))
        if app := own or (None if "github-token" in section else usual):
            holder[name] = section | {"github-token": _TOKEN}
        return app

    keys["tools"] = tools = mapping(keys, "tools")
    reader = None if tools.get("github") is False else replace_in(tools, ("tools", "github"))
    return Apps(keys, reader, replace_in(keys, ("safe-outputs",)) if "safe-outputs" in keys else None)


def _app(given: object, at: Location) -> App | None:
    if given is None:
        return None
    if not ((app := convert_at(at, given, App)).client_id or app.app_id):
        raise Invalid(at, "an app needs its `client-id`")
    if not app.private_key.startswith("${{"):
        raise Invalid((*at, "private-key"), "the agent can read this file; write ${{ secrets.NAME }}")
    return app


def steps(app: App | None, granted: dict[str, str]) -> list[Json]:
    """A token that names no permission would have all of the app's. A local run uses the author's own."""
    if not app:
        return []
    inputs: Json = {"client-id": app.client_id or app.app_id, "private-key": app.private_key}
    if app.owner or app.repositories:
        inputs["owner"] = app.owner or "${{ github.repository_owner }}"
        if "*" not in (names := listed(app.repositories) or ["${{ github.event.repository.name }}"]):
            inputs["repositories"] = ",".join(names)
    scopes = {
        scope: level for scope, level in granted.items() if level != "none" and scope not in (*WRITE_ONLY, "models")
    }
    inputs |= {f"permission-{scope}": level for scope, level in sorted(({"contents": "read"} | scopes).items())}
    step = {
        "id": _STEP,
        "if": "${{ !env.SANDBOXD_LOCAL }}",
        "uses": pin("actions/create-github-app-token"),
        "with": inputs,
    }
    return [step | ({"continue-on-error": True} if app.ignore_if_missing else {})]
