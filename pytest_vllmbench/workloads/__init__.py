"""Prompts, schedules and the formulas of timed runs."""
