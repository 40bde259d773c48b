"""`sandboxd workflow new`."""

import os
import re
from pathlib import Path

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.workflows.reading import root_of

# The first engine whose key the author holds can be tried at once.
_ENGINES = {
    "COPILOT_GITHUB_TOKEN": "copilot",
    "ANTHROPIC_API_KEY": "claude",
    "CODEX_API_KEY": "codex",
    "OPENAI_API_KEY": "codex",
    "GEMINI_API_KEY": "gemini",
}
_TEXT = """\
---
description: Suggests one improvement to the documentation.
on:
  workflow_dispatch:
  # schedule: weekly on monday
  # issues: {{types: [opened]}}
engine: {engine}  # or {others}
permissions:  # the agent's, which only read
  contents: read
  issues: read
network:
  allowed: [defaults]
safe-outputs:  # all that it may write
  create-issue:
    title-prefix: "[{name}] "
timeout-minutes: 10
---

# {name}

Compare the README of ${{{{ github.repository }}}} with the code in the workspace.

If something in it is wrong or missing, open one issue that says what, where, and how to fix it.
"""


def write_starter(given: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,63}", name := given.removesuffix(".md"), re.ASCII):
        raise Refusal(f"{given[:80]} cannot be a workflow's name; use up to 64 letters, digits, - and _")
    path = os.path.relpath(root_of(Path.cwd() / name) / ".github/workflows" / f"{name}.md")
    key = next((each for each in _ENGINES if os.environ.get(each)), next(iter(_ENGINES)))
    others = ", ".join(sorted(set(_ENGINES.values()) - {_ENGINES[key]}))
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(_TEXT.format(name=name, engine=_ENGINES[key], others=others))
    except FileExistsError:
        raise Refusal(f"{path} exists; choose another name") from None
    say(
        f"wrote {path}",
        f"to try it here, with {key} set: sandboxd workflow run {path}",
        f"to run it on GitHub: sandboxd compile, commit both files, and add the secret {key}",
    )
