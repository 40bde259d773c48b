"""Gates on content: secrets, new dependencies, and scanners."""
