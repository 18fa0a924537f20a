"""Small buggy programs, each beside its fixed twin, for `drygpu demo`."""
