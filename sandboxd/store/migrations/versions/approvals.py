"""Proposals that wait for a person."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, String

from sandboxd.store.schema import Key

revision = "0005"
down_revision = "0004"

_TEXTS = "batch", "state", "digest", "type", "title", "repository", "workflow", "reason"


def upgrade() -> None:
    op.create_table(
        "approvals",
        Column("owner", BigInteger, primary_key=True),
        Column("id", Key, primary_key=True),
        *(Column(name, String, nullable=False) for name in _TEXTS),
        *(Column(name, BigInteger, nullable=False) for name in ("item", "size")),
        *(Column(name, Double, nullable=False) for name in ("filed", "expires", "lapses")),
        Column("decided", Double),
    )
    op.create_index("approvals_by_batch", "approvals", ["owner", "batch", "item"], unique=True)
    op.create_index("approvals_by_state", "approvals", ["owner", "state", "id"])
    op.create_table(
        "approval_texts",
        Column("owner", BigInteger, primary_key=True),
        Column("id", Key, primary_key=True),
        Column("preview", String, nullable=False),
        Column("diff", String, nullable=False),
    )
