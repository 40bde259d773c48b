"""What an agent keeps between runs, in the Actions cache or on a branch."""
