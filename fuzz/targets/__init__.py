"""Each module has `seeds()`, and `check(data)`, which raises on a finding. It may have `WORDS` and `mutate`."""
