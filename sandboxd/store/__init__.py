"""The SQL store, for what spans runs. SQLAlchemy is slow to import, so this loads on first use."""

from sandboxd.errors import Refusal


class Unreachable(Refusal):
    """It may pass. If it came as a transaction ended, that may have been committed or not."""
