"""Fuzzers for the parsers and the API. docs/fuzzing.md has the method."""
