"""`drygpu check`: find placement bugs in source, without importing torch or running any of the user's code."""
