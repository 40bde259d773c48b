"""Threat detection: a second agent reads what the first one did, and gives a verdict."""
