"""The closing summary: what a run's caller would not otherwise learn. A run with nothing to tell has none."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_PATHS = 10
MAX_TROUBLES = 50
# git writes these in passing, and nothing is lost with them. The record lists them.
_GIT_SCRAPS = ("/COMMIT_EDITMSG", "/ORIG_HEAD", "/FETCH_HEAD", "/AUTO_MERGE", ".sample", "/info/refs")


def summarise(run: dict[str, Any], passes_all_variables: bool, audit_dir: object = None) -> list[str]:
    lines = [run["message"]] if run["message"] else []
    lines += [
        f"a process met the run's {limit} limit; raise it with --{limit}"
        for limit in run["limits_hit"]
        if limit != run["reason"]
    ]
    lines += [f"ALERT: {alert['message']}" for alert in run["alerts"][:MAX_PATHS]]
    lines += run["notes"]
    network = run["network"]
    lines += _troubles("refused", network["refusals"])
    lines += _troubles("could not reach", network["failures"])
    lines += _describe_models(run["llm"])
    lines += _describe_tools(run["tools"], run["message"] or "") if "tools" in run else []  # the daemon may be older
    if proposed := run.get("outputs"):
        where = f"{audit_dir}/proposals.jsonl" if audit_dir else f"`sandboxd logs --proposals {run['id']}`"
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in proposed.items())
        lines.append(f"proposed {kinds}: in {where}, and not written until `sandboxd outputs apply`")
    lines += [f"paid {bits:,} bits for answers about {name}" for name, bits in run.get("enclaves", {}).items()]
    if run["withheld_variables"] and passes_all_variables:
        lines.append(f"withheld as credentials: {_some(run['withheld_variables'])} (--env NAME passes one)")
    lines += describe_changes(run, only_if_notable=not lines)
    if lines and run["reason"] != "failed" and run["exit_status"] not in (126, 127):
        is_fixable = any(refusal["fix"] for refusal in network["refusals"])
        lines += [f"a policy for all that it tried: sandboxd suggest {run['id']}"] * is_fixable
        lines.append(f"the record: sandboxd logs {run['id']}")
    return lines


def _describe_models(llm: dict[str, Any]) -> list[str]:
    lines = _troubles("the LLM proxy refused", llm["refusals"])
    lines += _troubles("the LLM proxy removed", llm["removed_tools"])
    lines += _troubles("a call failed at", llm["failures"])
    if llm["calls"]:
        usage = llm["usage"]
        cached = usage["cache_read"] + usage["cache_write"]
        lines.append(
            f"{_count(llm['calls'], 'model call')}: {usage['input'] + cached:,} tokens in ({cached:,} cached), "
            f"{usage['output']:,} out, {_credits(llm['credits'])} credits (${llm['credits'] / 100:,.2f})"
        )
    if llm["unpriced_models"]:
        models = _some([model or "an unnamed model" for model in llm["unpriced_models"]])
        lines.append(
            f"no price is known for {models}: charged at the high default; the operator's `prices` can set one"
        )
    if llm["estimated_calls"]:
        lines.append(f"{_count(llm['estimated_calls'], 'call')} gave no final usage: charged what was reserved")
    if llm["shortened_calls"]:
        lines.append(f"the output limit of {_count(llm['shortened_calls'], 'call')} was lowered to fit the budget")
    if daily := llm["daily"]:
        limit = "" if daily["limit"] is None else f" of {_credits(daily['limit'])}"
        is_shared = daily.get("scope") == "fleet"
        scope = "across the fleet" if is_shared else "counted per machine, since there is no shared store"
        lines.append(f"daily budget {daily['key']}: {_credits(daily['credits'])}{limit} credits in 24 hours, {scope}")
    return lines


def _describe_tools(tools: dict[str, Any], told: str) -> list[str]:
    lines = _troubles("refused", tools["refusals"])
    failures = [each for each in tools["failures"] if each["reason"] not in told]
    lines += _troubles("no answer from", failures)
    if tools["withheld"]:
        lines.append(f"{_count(tools['withheld'], 'item')} withheld from GitHub's answers, as tools.github asks")
    return lines


def _credits(amount: float) -> str:
    return f"{amount:,.{2 if amount >= 1 else 4}f}".rstrip("0").rstrip(".")


def describe_changes(run: dict[str, Any], only_if_notable: bool = False) -> list[str]:
    lines = []
    for tree in run["changes"]:
        path, report = tree["path"], tree["report"]
        choices = f"`sandboxd apply {run['id']}` or `sandboxd discard {run['id']}`"
        if tree["state"] == "staged":
            lines.append(f"the changes to {path} are waiting for {choices}; `sandboxd diff {run['id']}` shows them")
        elif tree["state"] == "failed":
            lines.append(f"the changes to {path} were not all applied: {tree['error']}; they are kept for {choices}")
        elif tree["state"] == "conflict":
            lines.append(
                f"nothing was applied to {path}, where the host changed {_some(report['conflicts'])} meanwhile"
            )
            lines.append(f"both versions are kept, for {choices.replace('apply', 'apply --force')}")
        elif tree["state"] == "discarded":
            lines.append(f"discarded the changes to {path}")
        else:
            withheld = _withheld(report)
            if (withheld or not only_if_notable) and (report["written"] or report["deleted"]):
                lines.append(
                    f"applied to {path}: {_count(report['written'], 'file')} written, {report['deleted']} deleted"
                )
            lines += withheld
    return lines


def _withheld(report: dict[str, Any]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for item in report["withheld"]:
        if not (item["reason"].endswith("git directory") and f"/{item['path']}".endswith(_GIT_SCRAPS)):
            by_reason.setdefault(item["reason"], []).append(item["path"])
    lines = [f"withheld {_some(paths)}: {reason}" for reason, paths in by_reason.items()]
    if unlisted := report["withheld_count"] - len(report["withheld"]):
        lines.append(f"withheld {unlisted:,} more")
    return lines


def _troubles(verb: str, troubles: list[dict[str, Any]]) -> list[str]:
    lines = []
    for trouble in troubles[:MAX_TROUBLES]:
        fix = f" (to allow it: {trouble['fix']})" if trouble["fix"] else ""
        lines.append(f"{verb} {trouble['what']}: {trouble['reason']}{fix}")
    return lines + [f"{verb} more, which the record lists"] * (len(troubles) > MAX_TROUBLES)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_PATHS:,} more" if len(names) > MAX_PATHS else ""
    return ", ".join(names[:MAX_PATHS]) + more


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
