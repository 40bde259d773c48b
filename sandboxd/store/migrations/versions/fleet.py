"""Leases, each budget's limit, and a name for each payment of bits."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Float, String

from sandboxd.store.schema import Key

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("bits", Column("payment", String))
    op.create_table(
        "budgets",
        Column("owner", BigInteger, primary_key=True),
        Column("budget_key", String, primary_key=True),
        Column("daily_limit", BigInteger),
        Column("used", Float, nullable=False),
    )
    op.create_table(
        "leases",
        Column("owner", BigInteger, primary_key=True),
        Column("name", Key, primary_key=True),
        Column("run", Key, primary_key=True),
        Column("machine", String, nullable=False),
        Column("is_held", Boolean, nullable=False),
        Column("since", Float, nullable=False),
        Column("expires", Float, nullable=False),
    )
