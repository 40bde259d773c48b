"""The detector's own run: its policy, and the call of `sandboxd run`."""

import json
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.errors import Refusal
from sandboxd.outputs.detection import reader
from sandboxd.outputs.detection.settings import ENGINES, Detection
from sandboxd.outputs.inner_runs import GRACE_SECONDS, own_command, result_in, visible_python, way_out
from sandboxd.outputs.proposals import Vetted
from sandboxd.policy.model import Policy, plain
from sandboxd.policy.values import ModelProvider

# The variable that names a provider's model, and the model if none does. The rest take Copilot CLI's.
_MODELS = {
    "anthropic": ("ANTHROPIC_MODEL", ""),
    "bedrock": ("ANTHROPIC_MODEL", "global.anthropic.claude-sonnet-4-6"),
    **dict.fromkeys(("gemini", "vertex"), ("GEMINI_MODEL", "gemini-3.5-flash")),
}


@dataclass(frozen=True)
class Ending:
    answers: list[str]  # to the first questions, or to all
    reason: str  # as in result.json
    complaint: str | None  # unless it ended well
    credits: float = 0


def run_detector(
    workspace: Path,
    vetted: Vetted,
    settings: Detection,
    environment: Mapping[str, str],
    purpose: str = "threat-detection",
) -> Ending:
    """Its other files go beside `workspace`, where the jail cannot change them. Raises Refusal."""
    provider = _provider(vetted.policy.run, settings, purpose)
    variable, usual = _MODELS.get(provider.name, ("COPILOT_MODEL", ""))
    model = str(settings.chosen.model or environment.get(variable) or usual)
    python, mounts = visible_python()
    top = workspace.parent
    policy = _policy(vetted, settings, purpose) | {"llm": [provider], "mount": mounts, "audit-dir": str(top / "record")}
    (top / "policy.json").write_text(json.dumps(plain(policy), ensure_ascii=False), "utf-8")
    shutil.copyfile(reader.__file__, workspace / "reader.py")
    command = [
        *own_command("run", "--policy", str(top / "policy.json")),
        *("--workspace", str(workspace), "--", python, "-ISB", "reader.py", provider.name, model),
    ]
    # Into files, since what goes down a pipe on Actions is changed.
    with open(top / "answers", "wb") as answers, open(top / "errors", "wb") as errors:
        try:
            status = subprocess.call(
                command,
                env={**environment, **({"COPILOT_MODEL": model} if model else {})},
                stdin=subprocess.DEVNULL,
                stdout=answers,
                stderr=errors,
                timeout=settings.timeout.seconds + GRACE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Refusal("the daemon did not answer; see `sandboxd doctor`") from None
    return _ending(top, status)


def _provider(run: Policy, settings: Detection, purpose: str) -> ModelProvider:
    if settings.llm:
        return settings.llm
    if engine := settings.chosen.id:
        return next((each for each in run.llm if each.name in ENGINES[engine]), ModelProvider(ENGINES[engine][0]))
    if not run.llm:
        raise Refusal(f"the policy names no model provider; set `llm`, at the top or under `{purpose}`")
    return run.llm[0]


def _policy(vetted: Vetted, settings: Detection, purpose: str) -> dict[str, Any]:
    """Built from nothing, so that no key of the run's is inherited unless it is named here."""
    run, context = vetted.policy.run, vetted.context
    has_own_model = settings.llm or settings.chosen.id or settings.chosen.model
    models = {"aliases": run.models.aliases} if has_own_model else plain(run.models)
    daily = run.max_daily_ai_credits if settings.max_daily_ai_credits is None else settings.max_daily_ai_credits
    key = run.budget_key or "/".join(filter(None, (context.repository, context.workflow_id)))
    return {
        "network": way_out(run),
        "models": {key: value for key, value in models.items() if value is not None},
        "max-ai-credits": settings.max_ai_credits,
        "max-turns": settings.max_turns,
        "timeout": settings.timeout,
        "budget-key": f"{purpose}:{key}"[:300],
        **({} if daily is None else {"max-daily-ai-credits": daily}),
    }


def _ending(top: Path, status: int) -> Ending:
    answers = [json.loads(line) for line in (top / "answers").read_text().split("\n")[:-1]]
    result = result_in(top / "record")
    # The reader's last words, or the client's, come before the closing summary.
    said = (top / "errors").read_text(errors="replace").partition("\n")[0].removeprefix("sandboxd: ")
    complaint = (said or f"it ended with status {status}") if status else None
    return Ending(answers, result.get("reason") or "failed", complaint, result.get("llm", {}).get("credits", 0))
