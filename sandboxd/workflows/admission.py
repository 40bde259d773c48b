"""Whether an event may start the agent. A check that cannot be made raises Refusal, and so admits nothing."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from urllib.parse import quote

from msgspec import Struct

from sandboxd.errors import Refusal
from sandboxd.outputs.item import Rejected
from sandboxd.workflows import expressions, rate_limit, schedules
from sandboxd.workflows.contexts import field
from sandboxd.workflows.occasion import Occasion
from sandboxd.workflows.trigger_ways import TEXTS, Way
from sandboxd.workflows.triggers import Triggers, account

_JOBS_OWN = "github-actions[bot]"
_UNATTENDED = ("schedule", "merge_group")  # their actor did not ask for this run
_ROLES = ("admin", "maintain", "write", "triage", "read")
# At the start of any line, since people and other bots add to bodies. A quotation of one does not count.
_MARK = re.compile(r"^<!-- (sandboxd-[a-z-]+|gh-aw-workflow-id): ", re.MULTILINE)
_TRAILER = re.compile(r"^Sandboxd-(Key|Run): ", re.MULTILINE)


class Decision(Struct, frozen=True):
    refusal: str | None = None
    command: str = ""
    label: str = ""  # of a label command

    def __bool__(self) -> bool:
        return self.refusal is None

    @property
    def outputs(self) -> dict[str, str]:
        named = {"matched_command": self.command or self.label, "slash_command": self.command}
        return named | {"label_command": self.label, "activated": "true" if self else "false"}


class _Party(Struct, frozen=True):
    login: str
    is_bot: bool
    deed: str


def decide(on: Triggers, occasion: Occasion, condition: str | None = None) -> Decision:
    """`condition` is the workflow's `if`, which Actions enforces."""
    if not occasion.name or not (occasion.github["event"] or occasion.name in ("schedule", "workflow_dispatch")):
        raise Refusal("there is no event to judge; set GITHUB_EVENT_NAME and GITHUB_EVENT_PATH")
    if occasion.name in TEXTS and not isinstance(occasion.get(part := TEXTS[occasion.name][0]), dict):
        raise Refusal(f"this {occasion.name} event has no {part}; give the event as GitHub sends it")
    try:
        return _Admission(on, occasion, condition or "").decide()
    except (Rejected, Refusal, ValueError) as error:
        why = str(error)
    except (LookupError, TypeError, AttributeError):
        why = "the event, or an answer about it, is not as GitHub describes it; check the event and GITHUB_API_URL"
    raise Refusal(f"cannot tell whether this event may start the workflow, so it does not: {why}")


class _Admission:
    def __init__(self, on: Triggers, occasion: Occasion, condition: str) -> None:
        self._on, self._occasion, self._condition = on, occasion, condition
        self._roles: dict[str, str] = {}

    def decide(self) -> Decision:
        if self._on.stop_after:
            end = schedules.deadline(self._on.stop_after, self._occasion.environment.get("SANDBOXD_COMPILED"))
            if datetime.now(UTC) >= end:
                return Decision(f"the workflow stopped at {end:%Y-%m-%d %H:%M %Z}, by stop-after")
        if not (way := self._way()):
            return Decision("the event has no command of this workflow's, or does not meet the conditions under `on`")
        refusal = next(self._objections(way), None)
        label = str(self._occasion.get("label", "name")) if way.kind == "label" else ""
        return Decision(refusal) if refusal else Decision(None, self._command(way) or "", label)

    def _way(self) -> Way | None:
        """A command first, if the event is that too."""
        name = self._occasion.name
        ways = [way for way in self._on.ways if way.event == name]
        is_expected = name in ("schedule", "workflow_dispatch") or "workflow_call" in self._on.events
        if not ways and is_expected:
            return Way(name, [], [])
        contexts = {"github": self._occasion.github}
        for way in reversed(ways):
            has_type = not way.types or self._occasion.action in (None, *way.types)
            holds = has_type and all(expressions.is_true(each, contexts) for each in way.conditions)
            if holds and (way.kind != "slash" or self._command(way)):
                return way
        return None

    def _command(self, way: Way) -> str | None:
        """An expression can only tell that `/review` starts `/Reviewer`."""
        word = re.match(r"/(\S+)", field(self._occasion.post, "body") or "")
        return word[1] if way.kind == "slash" and word and word[1] in way.names else None

    def _objections(self, way: Way) -> Iterator[str]:
        """The cheapest first. Only the first is asked for."""
        if self._occasion.name not in _UNATTENDED and (actor := self._actor()):
            yield from self._objections_to_people(way, actor)
            if limit := self._on.rate_limit:
                role = None if actor.is_bot else self._role(actor.login)
                yield from rate_limit.objections(limit, self._occasion, actor.login, role)
        for search in self._on.searches:
            query = expressions.fill(search.query, {"github": self._occasion.github})
            query += f" repo:{self._occasion.context.repository}" * search.is_scoped
            found = self._occasion.client.get("/search/issues", q=query, per_page=1)
            is_enough = found["total_count"] >= search.count
            if found["incomplete_results"] and not is_enough:
                raise Refusal(f"GitHub gave up on the search {query!r}; run this again, or narrow it")
            if is_enough == search.skips_if_found:
                key = "skip-if-match" if is_enough else "skip-if-no-match"
                yield f"{key} is met: the search {query!r} finds {found['total_count']}"

    def _objections_to_people(self, way: Way, actor: _Party) -> Iterator[str]:
        on = self._on
        if account(actor.login) in on.skip_bots:
            yield f"{actor.login} is in skip-bots"
        is_accepted = self._is_accepted(way, actor)
        if account(actor.login) not in on.bots and (what := self._own_output(actor, is_accepted)):
            yield f"{what}; to let a run set off this one, list {actor.login} under `bots`"
        if on.skip_roles and not actor.is_bot and {"all", self._role(actor.login)} & {*on.skip_roles}:
            yield f"{actor.login}'s role, {self._role(actor.login)}, is in skip-roles"
        if "all" in on.roles:
            return
        if self._occasion.name == "workflow_dispatch" and "write" in on.roles and not actor.is_bot:
            return  # GitHub lets nobody start one without write access
        for party in (actor, *self._others(way, is_accepted)):
            if party.is_bot:
                if account(party.login) not in on.bots:
                    yield f"{party.login} {party.deed}, and is not listed under `bots`"
            elif (role := self._role(party.login)) not in on.roles:
                yield f"{party.login} {party.deed}, and has the role {role}, which is not in `roles`"

    def _actor(self) -> _Party | None:
        """None for an event that names nobody, which an author made up to try the workflow on their own machine."""
        login, sender = self._occasion.context.actor, self._occasion.get("sender")
        if not sender and self._occasion.environment.get("SANDBOXD_LOCAL") == "1":
            author = field(self._occasion.post, "user")
            return _party(author, "wrote the text") if author else None
        return _party(sender if field(sender, "login") == login else {"login": login}, "set off the event")

    def _others(self, way: Way, is_accepted: bool) -> Iterator[_Party]:
        """Whoever reopens, edits or assigns a stranger's text has not asked for an agent to act on it."""
        occasion = self._occasion
        if sender := occasion.get("sender"):
            yield _party(sender, "set off the event")
        if earlier := occasion.get("workflow_run", "actor"):
            yield _party(earlier, "set off the run that this one follows")
        if occasion.post and not is_accepted:
            yield _party(field(occasion.post, "user"), "wrote the text")
        if occasion.remark and occasion.thread and way.kind != "slash":
            starter = _party(field(occasion.thread, "user"), "wrote what the comment is on")
            if starter.login != _JOBS_OWN:  # a person may answer an agent
                yield starter

    def _is_accepted(self, way: Way, actor: _Party) -> bool:
        """Someone other than its author merged it, or gave it a label that the workflow asks for by name."""
        occasion = self._occasion
        if occasion.remark or field(occasion.thread, "user", "login") == actor.login:
            return False
        if occasion.action == "closed":
            return occasion.get("pull_request", "merged") is True
        in_condition = re.findall(r"github\.event\.label\.name\s*==\s*'([^']+)'", self._condition)
        names = {each.lower() for each in (*way.names, *in_condition)}
        return occasion.action == "labeled" and str(occasion.get("label", "name")).lower() in names

    def _own_output(self, actor: _Party, is_accepted: bool) -> str | None:
        """With a person's token, only the marks tell an agent's writes from that person's."""
        occasion = self._occasion
        if actor.login == _JOBS_OWN:
            return "another run set off the event"
        post = occasion.post or (occasion.get("release") if occasion.action == "edited" else None)
        if not is_accepted and _MARK.search(field(post, "body") or ""):
            return "an agent wrote the event's text"
        return "an agent made the event's commit" if _TRAILER.search(self._commit_message() or "") else None

    def _commit_message(self) -> str | None:
        """No agent's commit reaches the default branch unless a person merges it."""
        occasion, default = self._occasion, self._occasion.get("repository", "default_branch")
        message = sha = None
        if occasion.name == "push" and occasion.get("ref") != f"refs/heads/{default}":
            message = (
                None if str(occasion.get("ref")).startswith("refs/tags/") else occasion.get("head_commit", "message")
            )
        elif occasion.name == "workflow_run" and not (
            default and occasion.get("workflow_run", "head_branch") == default
        ):
            message = occasion.get("workflow_run", "head_commit", "message")
        elif occasion.name == "create" and occasion.get("ref_type") == "branch":
            sha = occasion.context.sha
        elif occasion.action == "synchronize" and not (sha := occasion.get("pull_request", "head", "sha")):
            raise Refusal("the event names no head commit")
        return occasion.client.get(f"{occasion.at}/git/commits/{quote(sha, safe='')}")["message"] if sha else message

    def _role(self, login: str) -> str:
        """An organisation's own role counts as the level that it is built on."""
        if login not in self._roles:
            found = self._occasion.client.get(f"{self._occasion.at}/collaborators/{quote(login, safe='')}/permission")
            self._roles[login] = found["role_name"] if found.get("role_name") in _ROLES else found["permission"]
        return self._roles[login]


def _party(user: object, deed: str) -> _Party:
    """A person may register an app's name, but not with its suffix or its type."""
    if not isinstance(login := field(user, "login"), str) or not login:
        raise Refusal(f"the event does not say who {deed}")
    return _Party(login, login.endswith("[bot]") or field(user, "type") == "Bot", deed)
