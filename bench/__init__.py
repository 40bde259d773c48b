"""Each figure beside its peer's, measured in turns in one run."""
