"""Reading the program's source: its syntax, its names, and where a value came from."""
