"""A/B, sweep, bisect and their log."""
