"""What runs inside the user's process. It may import only the standard library and torch."""
