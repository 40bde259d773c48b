"""Proposed commits: packed in the jail, read back with no trust, and held to the policy."""
