"""Daily budgets."""

from alembic import op
from sqlalchemy import BigInteger, Column, Float, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "spend",
        Column("owner", BigInteger, primary_key=True),
        Column("budget_key", String, primary_key=True),
        Column("minute", BigInteger, primary_key=True),
        Column("amount", BigInteger, nullable=False),
    )
    op.create_table(
        "holds",
        Column("run", String, primary_key=True),
        Column("call", BigInteger, primary_key=True),
        Column("owner", BigInteger, nullable=False),
        Column("budget_key", String, nullable=False),
        Column("amount", BigInteger, nullable=False),
        Column("if_lost", BigInteger, nullable=False),
        Column("state", String, nullable=False),
        Column("since", Float, nullable=False),
        Column("expires", Float, nullable=False),
    )
