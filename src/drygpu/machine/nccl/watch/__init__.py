"""Watchers for runs that pass and are wrong. They only take notes; the launcher compares the ranks' notes."""
