"""Judges the trace of one run against a baseline's: `judge.py` finds the first difference, and the rest explain it."""
