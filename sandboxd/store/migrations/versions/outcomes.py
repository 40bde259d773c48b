"""Outcomes and lessons."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, String

revision = "0006"
down_revision = "0005"


def _table(name: str, key: str, columns: list[tuple[Any, str]], *more: Column[Any]) -> None:
    keys = Column("owner", BigInteger, primary_key=True), Column(key, String, primary_key=True)
    required = (Column(each, kind, nullable=False) for kind, names in columns for each in names.split())
    op.create_table(name, *keys, *required, *more)


def upgrade() -> None:
    variant = "repository workflow engine model prompt"
    _table(
        "outputs",
        "key",
        [
            (String, f"{variant} tally type verdict url node"),
            (Float, "time credits seen"),
            (JSON, "names signals"),
            (Boolean, "is_followed"),
        ],
        Column("decided", Float),
    )
    op.create_index("outputs_by_tally", "outputs", ["owner", "tally"])
    op.create_index("outputs_by_time", "outputs", ["owner", "time"])
    op.create_index("outputs_followed", "outputs", ["owner", "is_followed", "seen"])
    counts = "day runs accepted rejected pending ignored blocked"
    _table("tallies", "tally", [(String, variant), (BigInteger, counts), (Float, "first credits seconds")])
    op.create_index("tallies_by_day", "tallies", ["day"])
    texts = "repository workflow text source about author url output"
    _table("lessons", "id", [(String, texts), (Float, "time expires"), (Boolean, "is_edited")])
    op.create_index("lessons_by_workflow", "lessons", ["owner", "repository", "workflow"])
    op.create_index("lessons_by_output", "lessons", ["owner", "output"])
    op.create_index("lessons_by_expiry", "lessons", ["expires"])
