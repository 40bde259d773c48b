"""What the steps of a lock file call. Each stage takes a Job, and returns its exit status."""
