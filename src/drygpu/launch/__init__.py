"""Starts the program, carries the settings to its children and gathers their records. Never imports torch."""
