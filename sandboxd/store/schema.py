"""The tables. Amounts of money are billionths of a credit. A change here needs a migration."""

from sqlalchemy import BigInteger, Boolean, Column, Float, Index, MetaData, String, Table

REVISION = "0006"
metadata = MetaData()

Key = String().with_variant(String(collation="C"), "postgresql")  # text that sorts by its bytes on either engine

# Summed by the minute, so that a day is never more than 1,441 rows.
spend = Table(
    "spend",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("budget_key", String, primary_key=True),
    Column("minute", BigInteger, primary_key=True),
    Column("amount", BigInteger, nullable=False),
)

# The limit that each key's latest run gave, if it gave one.
budgets = Table(
    "budgets",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("budget_key", String, primary_key=True),
    Column("daily_limit", BigInteger),
    Column("used", Float, nullable=False),
)

# A call is "waiting" in line, has its amount "held", or has "lapsed" and been charged `if_lost`.
# A run's last "settled" call stays, so that a settlement can be repeated when its fate is unknown.
# A charge that is made ahead stays likewise, under its own name.
holds = Table(
    "holds",
    metadata,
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

# One row for each question that an enclave was paid for.
bits = Table(
    "bits",
    metadata,
    Column("owner", BigInteger, nullable=False),
    Column("repository", String, nullable=False),
    Column("time", Float, nullable=False),
    Column("amount", BigInteger, nullable=False),
    Column("daily_limit", BigInteger, nullable=False),
    Column("payment", String),  # its name, so that it can be repeated
    Index("bits_by_account", "owner", "repository", "time"),
)

# One row for each run that holds a lease, or waits in line for it.
leases = Table(
    "leases",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("name", Key, primary_key=True),
    Column("run", Key, primary_key=True),
    Column("machine", String, nullable=False),
    Column("is_held", Boolean, nullable=False),
    Column("since", Float, nullable=False),
    Column("expires", Float, nullable=False),
)
