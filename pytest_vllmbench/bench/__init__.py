"""Carrying out one test's measurements, and judging them."""
