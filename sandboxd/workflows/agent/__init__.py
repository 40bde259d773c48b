"""The engine, and all that it is given."""
