"""Carrying what a jail changed in its copy-on-write view back to the host."""
