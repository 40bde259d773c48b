"""The names of the files in a run's record."""

EVENTS, TRANSCRIPTS, PROPOSALS, RESULT = "events.jsonl", "transcripts.jsonl", "proposals.jsonl", "result.json"
RECORD_FILES = (EVENTS, TRANSCRIPTS, PROPOSALS, RESULT)
