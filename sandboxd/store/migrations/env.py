"""Alembic runs this, inside the transaction that database.py holds."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
