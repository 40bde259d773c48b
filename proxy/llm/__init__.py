"""The LLM proxy: the agent sends a placeholder, the provider receives the key."""
