"""What became of applied outputs, and what a workflow learns from that."""
