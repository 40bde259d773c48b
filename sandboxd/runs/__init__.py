"""The life of a run, from a request to a result."""
