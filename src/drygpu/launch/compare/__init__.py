"""`drygpu compare`: runs a program and its baseline, one after the other."""
