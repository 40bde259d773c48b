"""The `awf` command: AWF's options as a policy, and a run's record as AWF's logs."""
