"""Timed streams, control calls and /metrics."""
