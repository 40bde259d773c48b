"""The checks that need nothing but a record and the policy. The agent's server, `vet` and `apply` all make them."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol
from urllib.parse import urlsplit

from sandboxd.outputs import fields, sanitise
from sandboxd.outputs.changes import Changes
from sandboxd.outputs.code.rules import check_changes
from sandboxd.outputs.context import Context
from sandboxd.outputs.gates.secrets import SecretGate
from sandboxd.outputs.item import Item, Json, Rejected
from sandboxd.outputs.settings import Mentions, Settings
from sandboxd.outputs.types import TYPES
from sandboxd.outputs.types.parts import matches


class Attachments(Protocol):
    """Both raise Rejected."""

    def changes(self, record: Json) -> Changes: ...

    def content(self, record: Json) -> bytes: ...


class Vetter:
    """It remembers what it has admitted, for `max` and for temporary ids."""

    def __init__(
        self, settings: Settings, context: Context, hosts: Sequence[str], secrets: SecretGate, attachments: Attachments
    ) -> None:
        """`hosts` are the firewall's rules, which links may lead to as well."""
        self._settings, self._context, self._secrets, self._attachments = settings, context, secrets, attachments
        self.rules = _rules(settings, context, hosts)
        self.temporary_ids: set[str] = set()
        self._counts: Counter[str] = Counter()

    def type_of(self, record: Json) -> str | None:
        """If sandboxd or the policy knows it."""
        name = given.replace("-", "_") if isinstance(given := record.get("type"), str) else None
        return name if name in TYPES or name in self._settings.types else None

    def read(self, number: int, record: Json) -> Item:
        """Raises Rejected. What it returns is clean and holds no secret, so it may be shown."""
        self._secrets.check_record({key: value for key, value in record.items() if key not in ("bundle", "content")})
        if not isinstance(given := record.get("type"), str):
            raise Rejected('the record has no "type"; give each item a line of its own, with its type as text')
        if (name := self.type_of(record)) is None or name not in self._settings.types:
            raise Rejected(
                f"the policy does not enable {name or repr(given[:80])}; it has {', '.join(self._settings.types)}"
            )
        kind, options = self._settings.types[name]
        item = Item(number, kind, options, fields.clean(kind, record, self.rules))
        if kind.carries == "commits":
            try:
                item.changes = self._attachments.changes(record)
                check_changes(item, self._settings.general, self.rules)
            except Rejected as rejection:
                self._secrets.check_record({"a file's name": str(rejection)})  # which it may quote
                raise
        elif kind.carries == "file":
            item.content = self._attachments.content(record)
        self._secrets.check(item)  # cleaning can join what hidden characters had parted
        return item

    def check(self, item: Item) -> None:
        """Raises Rejected."""
        for check in item.type.checks:
            check(item)
        if item.type.permissions:
            self._choose_repository(item)
        if item.type.target:
            self._choose_target(item, item.type.target)

    def admit(self, item: Item) -> None:
        """Last, since only what passes every other check counts. Raises Rejected."""
        kind, most = item.type, item.options.max
        size = sum(len(item.fields.get(name, ())) for name in kind.counted) if kind.counted else 1
        if self._counts[kind.name] + size > most:
            what = " and ".join(kind.counted) or f"{kind.name} items"
            raise Rejected(f"the policy's max is {most} {what} a run, and {self._counts[kind.name]} came before")
        if (name := item.fields.get("temporary_id")) in self.temporary_ids:
            raise Rejected(f"temporary_id: an earlier item is called {name}")
        self._counts[kind.name] += size
        self.temporary_ids.update([name] if name else [])

    def _choose_repository(self, item: Item) -> None:
        usual = item.options.target_repo or self._context.repository
        chosen = item.fields.get("repo", usual)
        if chosen and chosen.lower() != (usual or "").lower() and not matches(chosen, item.options.allowed_repos):
            others = ", ".join(filter(None, [usual, *item.options.allowed_repos])) or "the job's own"
            raise Rejected(f"repo: {chosen} is not allowed; choose from {others}")
        if chosen:
            item.fields["repo"] = chosen

    def _choose_target(self, item: Item, argument: str) -> None:
        """With no event, `triggering` cannot be judged: it stays open, and `apply` refuses it."""
        target, given, trigger = str(item.options.target), item.fields.get(argument), self._context.trigger
        if isinstance(given, str):  # this run makes it
            return
        if target == "triggering" and trigger is None:
            item.notes += [f"with no event, whether #{given} started the run is not checked"] * bool(given)
            return
        is_home = item.fields.get("repo", "").lower() == (self._context.repository or "").lower()
        own = trigger.number if trigger and is_home and trigger.subject in item.type.subjects else None
        wanted = {"triggering": own, "*": given or own}.get(target) if not target.isdigit() else int(target)
        what = " or ".join(subject.replace("_", " ") for subject in item.type.subjects)
        if not wanted:
            fix = f"give {argument}" if target == "*" else 'the policy would need `target: "*"`'
            raise Rejected(f"this run is not about any {what} there; {fix}")
        if given and given != wanted:
            raise Rejected(f"{argument}: the policy's target is #{wanted}, not #{given}")
        is_discussion = trigger and trigger.subject == "discussion" and wanted == own
        if is_discussion and getattr(item.options, "discussions", None) is False:
            raise Rejected(f"#{wanted} is a discussion, and the policy has `discussions: false`")
        item.fields[argument] = wanted


def _rules(settings: Settings, context: Context, hosts: Sequence[str]) -> sanitise.Rules:
    general = settings.general
    mentions = general.mentions
    if not isinstance(mentions, Mentions):
        mentions = Mentions(allow_context=mentions)
    about = [context.actor, context.trigger and context.trigger.author] * mentions.allow_context
    people = [*mentions.allowed, *mentions.allowed_teams, *filter(None, about)]
    return sanitise.Rules(
        hosts=(*hosts, *(urlsplit(url).hostname or "" for url in (context.server_url, context.api_url))),
        mentions=frozenset(str(name).lower().removeprefix("@") for name in people),
        max_mentions=mentions.max,
        repository=context.repository,
        references=None if general.allowed_github_references is None else tuple(general.allowed_github_references),
        closing_keywords=general.max_bot_mentions,
    )
