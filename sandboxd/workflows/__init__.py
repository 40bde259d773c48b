"""Markdown workflows: read, compiled to Actions, and run in stages."""
