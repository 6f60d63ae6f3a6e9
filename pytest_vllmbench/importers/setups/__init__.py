"""Presets from the files that users already have. Nothing here runs anything."""
