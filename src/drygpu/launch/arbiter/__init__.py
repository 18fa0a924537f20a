"""Every rank tells the arbiter of each call, and only the arbiter ends their waits. So hangs are proved, not timed."""
