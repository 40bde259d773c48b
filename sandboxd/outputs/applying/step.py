"""Takes each approved item to `applied` or `rejected`. One that fails stops only those that need it."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from sandboxd.errors import Refusal, explain
from sandboxd.outputs import marks
from sandboxd.outputs.applying import text
from sandboxd.outputs.applying.journal import Journal
from sandboxd.outputs.applying.order import in_order, is_named
from sandboxd.outputs.applying.task import Run, Task, Written
from sandboxd.outputs.applying.trail import Declined, Post, Trail
from sandboxd.outputs.applying.writers import WRITERS
from sandboxd.outputs.item import Item, Json, Rejected, State
from sandboxd.outputs.proposals import Outcome, Vetted
from sandboxd.outputs.types import SYSTEM

Approver = Callable[[list[Item]], Mapping[int, str]]  # gives the reason for each that is not approved


class Step:
    def __init__(self, vetted: Vetted, run: Run, journal: Journal, report: Callable[[Outcome], None]) -> None:
        self._vetted, self._run, self._journal, self._report = vetted, run, journal, report
        self._unreported, self._unsettled = deque(vetted.outcomes), {item.number for item in vetted.approved}
        self._later: deque[tuple[Item, Callable[[], Written]]] = deque()
        self.trail = Trail(run.key, {each.number for each in vetted.outcomes if each.state == "rejected"})

    def take(self, staged: bool, approve: Approver | None) -> None:
        self._journal.record(*self._vetted.outcomes)
        # Every question comes before the first write, so that a person can still walk away.
        for item in self._chosen(staged, approve):
            self._attempt(item, partial(self._write, item))
        while self._later:
            self._attempt(*self._later.popleft())
        self._flush()

    def _chosen(self, staged: bool, approve: Approver | None) -> list[Item]:
        asked, staged_ids = [], set[str | None]()
        for item in in_order(self._vetted.approved):
            if staged or self._vetted.policy.settings.is_staged(item.options) or item.needs & staged_ids:
                staged_ids.add(item.fields.get("temporary_id"))
                self._settle(item, "approved", "staged, so nothing was written")
            elif item.type.name in SYSTEM and not _is_reported_in_an_issue(item):
                self._settle(item, "applied", "noted in the job's summary")
            elif item.changes and not item.changes.commits:
                self._settle(item, "applied", "there is no change, so nothing was written")
            elif item.number in self._journal.applied and not _is_needed_by_others(item):
                item.notes.clear()
                if post := self._journal.posts.get(item.number):
                    self.trail.posts[item.number] = post
                self._settle(item, "applied", self._journal.applied[item.number])
            else:
                asked.append(item)
        chosen, refused = [], approve(asked) if approve and asked else {}
        for item in asked:
            if (reason := refused.get(item.number)) is not None:
                if isinstance(reason, Declined):
                    self.trail.declined[item.number] = reason
                self._settle(item, "rejected", str(reason))
            elif item.type.name not in WRITERS:
                self._settle(item, "applied", "handed on to the workflow's job")
            else:
                chosen.append(item)
        return chosen

    def _write(self, item: Item) -> Written:
        if lacking := item.needs - self._run.named.keys():
            raise Rejected(f"it needs {min(lacking)}, which was not written")
        task, unresolved = Task(self._run, item), text.ids_in(item) - self._run.named.keys()
        written = WRITERS[item.type.name](task)
        if is_named(item) and unresolved & self._vetted.vetter.temporary_ids and not callable(written):
            return partial(text.mend, task, written)
        return written

    def _attempt(self, item: Item, write: Callable[[], Written]) -> None:
        try:
            if callable(written := write()):
                self._later.append((item, written))
                return
            post = self._post(item, written)
        except (Rejected, Refusal) as error:
            self._settle(item, "rejected", str(error))
        except Exception as error:  # an answer of a form that GitHub does not describe
            self._settle(item, "rejected", explain(error))
        else:
            self.trail.posts[item.number] = post
            self._settle(item, "applied", post.url)

    def _post(self, item: Item, written: Json) -> Post:
        is_own = "body" in written and marks.has(written, marks.KEY, f"{self._run.key}-{item.number}")
        return Post(written["html_url"], written.get("node_id") or "", is_own)

    def _settle(self, item: Item, state: State, reason: str) -> None:
        outcome = self._vetted.outcomes[item.number - 1]
        outcome.state, outcome.reason = state, reason if state == "rejected" else "; ".join([reason, *item.notes])
        self._journal.record(outcome, post=self.trail.posts.get(item.number))
        self._unsettled.remove(item.number)
        self._flush()

    def _flush(self) -> None:
        while self._unreported and self._unreported[0].number not in self._unsettled:
            self._report(self._unreported.popleft())


def _is_needed_by_others(item: Item) -> bool:
    """What is named must be found again, and an upload of alerts closes those that it leaves out."""
    return is_named(item) or item.type.name == "create_code_scanning_alert"


def _is_reported_in_an_issue(item: Item) -> bool:
    return bool(item.options.report_as_issue if item.type.name == "noop" else item.options.create_issue)
