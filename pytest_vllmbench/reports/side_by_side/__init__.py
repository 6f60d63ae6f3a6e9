"""Presets and runs side by side, for `vllmbench table`."""
