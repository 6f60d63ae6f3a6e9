"""Baselines, statistics and verdicts."""
