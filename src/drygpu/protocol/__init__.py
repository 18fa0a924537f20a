"""All that crosses a process boundary. Standard library only."""
