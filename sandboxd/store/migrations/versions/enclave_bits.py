"""Enclaves' budgets across runs."""

from alembic import op
from sqlalchemy import BigInteger, Column, Float, String

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "bits",
        Column("owner", BigInteger, nullable=False),
        Column("repository", String, nullable=False),
        Column("time", Float, nullable=False),
        Column("amount", BigInteger, nullable=False),
        Column("daily_limit", BigInteger, nullable=False),
    )
    op.create_index("bits_by_account", "bits", ["owner", "repository", "time"])
