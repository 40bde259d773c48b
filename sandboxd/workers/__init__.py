"""The warm parents, other than the builder, and what their children do."""
