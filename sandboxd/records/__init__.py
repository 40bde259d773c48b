"""What is kept of each run: events.jsonl and result.json."""
