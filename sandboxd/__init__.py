"""Run AI coding agents on CI runners with all of the tools and none of the secrets."""

__version__ = "0.1.0"
