"""What a gate's rejection teaches. Its reason can quote the agent or a stranger, so it only picks a fixed sentence."""

import re

from sandboxd.outputs.proposals import Outcome

_ADVICE = {
    r"is malware|has a \w+ vulnerability": "it added a dependency with a known advisory. Check a version first",
    r"(semgrep|codeql) reports ": "a scanner found a flaw in the code that it added",
    r"it holds .*; leave that out": "it held what looks like a secret",
    r"allowed-files|protected.files": "it changed files that this workflow may not change",
    r"max-patch-(size|files)": "its change was too large. Propose less at a time",
    r"the policy's max is": "there were more of its type than the policy allows",
    r"duplicate": "an open one said the same already. Search before proposing",
}


def taught_by(outcome: Outcome, is_blocked: bool) -> list[str]:
    """Nothing for a reason that is not listed, such as a scanner that broke: the agent can do nothing about that."""
    if not outcome.type:
        return []
    if outcome.item and outcome.item.failures:
        # A check's name is the author's, and its summary is ours.
        return [f"On an earlier {outcome.type}, {each.headline}." for each in outcome.item.failures]
    found = (advice for sign, advice in _ADVICE.items() if is_blocked and re.search(sign, outcome.reason[:2000]))
    return [f"An earlier {outcome.type} was rejected, since {advice}." for advice in found][:1]
