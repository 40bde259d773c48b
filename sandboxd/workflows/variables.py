"""Where a workflow's secrets may go: to the services that need them, in variables that the jail never gets."""

import hashlib
import re
from collections.abc import Iterable

from sandboxd.policy.credentials import holds_a_credential, names_a_credential
from sandboxd.policy.environment import is_harmless
from sandboxd.policy.model import Invalid, Location
from sandboxd.workflows import expressions
from sandboxd.workflows.basics import Json, Warn

SECRET_PATH = re.compile(r"(?i)secrets\b|github(\.token|\.\*)?\Z")
_ONLY_IN_ITS_JOB = re.compile(r"(?i)steps\.(?!sanitized\.)|(job|runner|matrix|strategy)\b|github\.workspace\Z")
_OURS = ("ACTIONS_", "SANDBOXD_", "GITHUB_TOKEN")
# Each would become the token of everything in its step that names none.
_DEFAULT_TOKENS = ("GH_AW_GITHUB_MCP_SERVER_TOKEN", "GH_AW_GITHUB_TOKEN", "GH_TOKEN")


def paths_in(text: str, at: Location) -> list[str]:
    """Those of its expressions. Raises Invalid."""
    try:
        return expressions.references(text) if "${{" in text else []
    except ValueError as error:
        raise Invalid(at, str(error)) from None


def has_secret(text: str, at: Location) -> bool:
    return any(map(SECRET_PATH.match, paths_in(text, at)))


def is_jobs_token(text: str) -> bool:
    return bool(re.fullmatch(r"(?i)\$\{\{\s*(secrets\.GITHUB_TOKEN|github\.token)\s*\}\}", text.strip()))


def check_early(text: str, at: Location) -> None:
    """For a setting that the first stage works out, and writes where later jobs can read it."""
    for path in paths_in(text, at):
        if SECRET_PATH.match(path):
            raise Invalid(at, "a secret can go only in a token's key, or a server's or script's settings; use `vars`")
        if _ONLY_IN_ITS_JOB.match(path):
            raise Invalid(at, f"{path} is not known when the first job works this out; use inputs, vars or needs")


class Variables:
    """Of one step."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.named: dict[str, str] = {}  # each with its expression
        self._taken = {*taken, *_DEFAULT_TOKENS}

    def refer(self, text: str, at: Location, is_token: bool = False) -> str:
        """With ${NAME} for each expression that holds a secret, or has a value only in the step's own job."""
        paths_in(text, at)
        for start, end, inner in reversed([*expressions.find(text)]):
            context, _, key = inner.partition(".")
            is_simple = key.isascii() and key.isidentifier()
            if is_jobs_token(text[start:end]):
                name = "GITHUB_TOKEN"
            elif is_simple and context == "env":  # an earlier step may have set it
                name = key
            elif is_simple and is_harmless(name := f"{context}_{key}".upper()):
                pass
            elif is_token or any(
                SECRET_PATH.match(p) or _ONLY_IN_ITS_JOB.match(p) for p in expressions.references(inner)
            ):
                name = self._name(inner, key if is_simple and context == "secrets" else "")
                self.named[name] = f"${{{{ {inner} }}}}"
            else:
                continue
            text = f"{text[:start]}${{{name}}}{text[end:]}"
        return text

    def _name(self, expression: str, own: str) -> str:
        """Never one that a jail would inherit."""
        if names_a_credential(own) and not (own in self._taken or own.startswith(_OURS) or is_harmless(own)):
            return own
        kind = "VALUE" if _ONLY_IN_ITS_JOB.match(expression) and not names_a_credential(expression) else "SECRET"
        return f"SANDBOXD_{kind}_{own or hashlib.sha256(expression.encode()).hexdigest()[:8].upper()}"


def for_the_agent(env: Json, excluded: list[str], taken: Iterable[str], is_strict: bool, warn: Warn) -> list[str]:
    """The names in the top-level `env` that the jail gets. It takes their values from its step, which sets `taken`."""
    names, kept_back = [], {*excluded, *taken}
    for name, value in env.items():
        at = ("env", name)
        if not re.fullmatch(r"[A-Za-z_][\w.-]{0,199}", name, re.ASCII) or isinstance(value, dict | list):
            raise Invalid(at, "expected a name of letters, digits and underscores, with a single value")
        if holds_a_credential(re.sub(r"\$\{\{.*?\}\}", "$", str(value))):
            raise Invalid(
                at, "the agent can read this file; keep the credential in a secret, for the tool that needs it"
            )
        if is_harmless(name) and (name in excluded or has_secret(str(value), at)):
            raise Invalid(
                at, "every jail gets the variable of this name; set it in the `env` of the step that needs it"
            )
        if has_secret(str(value), at):
            if is_strict and name not in excluded:
                raise Invalid(
                    at, "the agent would see this secret; put it in the `env` of the step or tool that needs it"
                )
            warn(at, "every job's steps get this secret, and the agent does not")
        elif name not in kept_back and not name.startswith(_OURS):
            names.append(name)
    return names
