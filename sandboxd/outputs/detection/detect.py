"""`sandboxd outputs detect`."""

from collections.abc import Mapping

from sandboxd.outputs.detection.verdict import Verdict, save, verdict_on
from sandboxd.outputs.proposals import Vetted


def detect(
    vetted: Vetted, evidence_directory: str, task_file: str | None, output: str, environment: Mapping[str, str]
) -> Verdict:
    save(verdict := verdict_on(vetted, "failed", ["it did not finish"]), output)
    return verdict
