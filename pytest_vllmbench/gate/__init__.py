"""What a run must show, and the one decision on whether it did. Only `baseline` and `recording` touch files."""
