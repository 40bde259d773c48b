"""A small internet in namespaces of its own, for the tests, the demo and the benchmarks."""
