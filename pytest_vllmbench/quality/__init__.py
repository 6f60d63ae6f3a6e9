"""Checks on what the model wrote."""
