"""What findings do to the items: each is rejected, or flagged, or left alone."""

from typing import TYPE_CHECKING

from sandboxd.outputs.checks.finding import Finding

if TYPE_CHECKING:
    from sandboxd.outputs.proposals import Vetted

# Each of these publishes a new text, which a finding can head.
_HEADED = """
    create_pull_request push_to_pull_request_branch create_issue create_discussion add_comment
    create_pull_request_review_comment reply_to_pull_request_review_comment
""".split()


def act_on(findings: list[Finding], vetted: "Vetted") -> None:
    """An item needs a finding from each check that applies to it, so none can be skipped."""
    checks, found = vetted.policy.settings.general.checks, {(each.item, each.check): each for each in findings}
    for item in vetted.approved:
        outcome, names = vetted.outcomes[item.number - 1], [name for name in checks if checks[name].applies_to(item)]
        item.findings = [found[item.number, name] for name in names if (item.number, name) in found]
        can_be_flagged = item.type.name in _HEADED
        for each in item.failures:
            if checks[each.check].on_failure == "reject" or not can_be_flagged:
                outcome.reject(each.headline)
                break
        else:
            if skipped := [name for name in names if (item.number, name) not in found]:
                outcome.reject(f"the check {skipped[0]} was not run on it")
            elif item.failures:
                item.notes += [each.headline for each in item.failures]
                outcome.reason = "; ".join(item.notes)
