"""Why ranks wait for each other forever."""
