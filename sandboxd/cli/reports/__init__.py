"""`sandboxd report`: a record, read once and folded to a size that a person can read."""
