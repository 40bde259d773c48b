"""With no terminal, a job files its items with the daemon and waits for a decision from the console."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress

import msgspec

from sandboxd.cli.client import Daemon
from sandboxd.cli.item_text import changes_in, fields_in
from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.feedback.asking import daemon_in_passing
from sandboxd.outputs.applying.trail import Declined
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Vetted
from sandboxd.outputs.spelling import spelled_out
from sandboxd.policy.values import Duration
from sandboxd.records.approvals import MAX_TEXT, MAX_WAIT_SECONDS, Approval, Proposal

WAIT_VARIABLE, USUAL_WAIT = "SANDBOXD_APPROVAL_WAIT", "15m"
FIRST_POLL_SECONDS, POLL_SECONDS = 0.1, 2
_NO_TERMINAL = "a person must approve each item, and there is no terminal; list them with --approve"
_TOO_LONG = f"it has over {MAX_TEXT:,} characters, too many for the console to show; ask for smaller changes"


class Waiter:
    def __init__(self, vetted: Vetted, environment: Mapping[str, str]) -> None:
        """Raises Refusal if nobody could be asked."""
        self._vetted, self._batch = vetted, os.urandom(16).hex()
        self._wait = environment.get(WAIT_VARIABLE, "").strip() or USUAL_WAIT
        if self._wait == "0":
            raise Refusal(_NO_TERMINAL)
        try:
            self._seconds = math.ceil(Duration.parse(self._wait).seconds)
        except ValueError:
            self._seconds = 0
        if not 0 < self._seconds <= MAX_WAIT_SECONDS:
            raise Refusal(f"{WAIT_VARIABLE} is {self._wait[:30]!r}; give a time of up to 24h, such as 30m, or 0")
        try:
            daemon_in_passing().close()
        except Refusal as error:
            raise Refusal(f"{_NO_TERMINAL}. The console cannot ask for you, since {error}") from None

    def objections(self, items: list[Item]) -> dict[int, str]:
        """Nobody is asked about what they could not read in full."""
        proposals = [each for each in map(self._proposal, items) if max(len(each.preview), len(each.diff)) <= MAX_TEXT]
        decided = self._ask(proposals) if proposals else {}
        found: dict[int, str | None] = {item.number: _TOO_LONG for item in items}
        found |= {each.item: self._objection(decided.get(each.item)) for each in proposals}
        return {number: objection for number, objection in found.items() if objection}

    def _ask(self, proposals: list[Proposal]) -> dict[int, Approval]:
        with closing(daemon_in_passing()) as daemon:
            try:
                for proposal in proposals:
                    daemon.call("POST", "/v1/approvals", msgspec.to_builtins(proposal))
                items = f"{len(proposals):,} item{'s' * (len(proposals) != 1)}"
                say(f"waiting up to {self._wait} for a decision on {items}; open Approvals in `sandboxd console`")
                decided = self._await_decisions(daemon)
            finally:
                with suppress(Refusal):  # a decision that came just now still counts
                    decided = self._attend(daemon, leave=True)
        return decided

    def _await_decisions(self, daemon: Daemon) -> dict[int, Approval]:
        deadline, pause = time.monotonic() + self._seconds, FIRST_POLL_SECONDS
        decided: dict[int, Approval] = {}
        while time.monotonic() < deadline:
            with suppress(Refusal):  # the daemon or its store may be restarting
                decided = self._attend(daemon, leave=False)
                if all(each.state != "waiting" for each in decided.values()):
                    break
            time.sleep(pause := min(POLL_SECONDS, pause * 1.1))
        return decided

    def _attend(self, daemon: Daemon, leave: bool) -> dict[int, Approval]:
        reply = daemon.call("POST", f"/v1/approval-batches/{self._batch}", {"leave": leave})
        return {
            each.item: each for each in msgspec.convert(reply, list[Approval]) if each.digest == self._vetted.digest
        }

    def _objection(self, approval: Approval | None) -> str | None:
        if approval and approval.state == "approved":
            return None
        if approval and approval.state == "rejected":
            return Declined("a person rejected it in the console", approval.reason)
        return f"nobody decided on it in {self._wait}; run this again, or wait longer with {WAIT_VARIABLE}"

    def _proposal(self, item: Item) -> Proposal:
        context = self._vetted.context
        gist = next((str(item.fields[name]) for name in ("title", "body", "message") if item.fields.get(name)), "")
        return Proposal(
            batch=self._batch,
            digest=self._vetted.digest,
            item=item.number,
            type=item.type.name,
            title=spelled_out(gist.strip().partition("\n")[0][:200])[:200] or item.type.name,
            repository=(item.fields.get("repo") or context.repository or "")[:300],
            workflow=context.workflow_name[:300],
            preview=fields_in(item),
            diff=changes_in(item),
            seconds=self._seconds,
        )
