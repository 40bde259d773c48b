"""The SQL store, for what spans runs. SQLAlchemy is slow to import, so this loads on first use."""
