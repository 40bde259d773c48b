"""The index of runs, and its roll-ups."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, String

from sandboxd.store.schema import Key

revision = "0004"
down_revision = "0003"

_COUNTS = "runs", "failed", "alerts", "denied"
_FLAGS = "is_running", "has_failed", "has_alerts", "has_denials", "has_changes_waiting"


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("owner", BigInteger, primary_key=True),
        Column("id", Key, primary_key=True),
        *(Column(name, String, nullable=False) for name in ("machine", "command", "repository", "workflow")),
        *(Column(name, Double, nullable=False) for name in ("started", "seen", "credits")),
        *(Column(name, BigInteger, nullable=False) for name in ("events", "alerts", "denied", "size", "copied")),
        *(Column(name, Boolean, nullable=False) for name in (*_FLAGS, "is_stopping")),
        Column("ended", Double),
        Column("reason", String),
        Column("exit_status", BigInteger),
    )
    for name in (*_FLAGS, "repository", "workflow"):
        op.create_index(f"runs_by_{name}", "runs", ["owner", name, "id"])
    op.create_index("runs_by_started", "runs", ["started"])
    op.create_table(
        "run_results",
        Column("owner", BigInteger, primary_key=True),
        Column("id", Key, primary_key=True),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_table(
        "run_events",
        Column("owner", BigInteger, primary_key=True),
        Column("id", Key, primary_key=True),
        Column("stop", BigInteger, primary_key=True),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_table(
        "backfills",
        Column("token", String, primary_key=True),
        Column("below", String, nullable=False),
        Column("seen", Double, nullable=False),
    )
    op.create_table(
        "run_totals",
        *(Column(name, BigInteger, primary_key=True, autoincrement=False) for name in ("owner", "span", "start")),
        *(Column(name, BigInteger, nullable=False) for name in _COUNTS),
        Column("credits", Double, nullable=False),
    )
    op.create_table(
        "spend_totals",
        *(Column(name, BigInteger, primary_key=True) for name in ("owner", "span", "start")),
        Column("budget_key", String, primary_key=True),
        Column("amount", Double, nullable=False),
    )
    op.create_index("spend_by_minute", "spend", ["owner", "minute"])
    for span in (3600, 86400):
        start = f"minute * 60 / {span} * {span}"
        op.execute(
            f"INSERT INTO spend_totals SELECT owner, {span}, {start}, budget_key, SUM(amount * 1.0) FROM spend "
            f"GROUP BY owner, {start}, budget_key"
        )
    op.create_table(
        "denials",
        Column("owner", BigInteger, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("what", Key, primary_key=True),
        *(Column(name, String, nullable=False) for name in ("reason", "fix", "last_run")),
        *(Column(name, BigInteger, nullable=False) for name in ("times", "runs")),
        Column("last_seen", Double, nullable=False),
    )
