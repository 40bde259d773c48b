"""Metrics, health and traces: all folds over runs' events."""
