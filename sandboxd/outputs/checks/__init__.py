"""`safe-outputs.checks`: whether a proposal is any good, judged before a person looks."""
