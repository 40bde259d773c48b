"""Enclaves: questions about a private repository, answered in a few bits."""
