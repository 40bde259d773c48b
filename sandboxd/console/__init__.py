"""The console: a caller's runs, spend, outcomes and approvals as web pages."""
