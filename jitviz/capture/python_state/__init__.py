"""Which Python state a traced call read and changed, and so what a replay must check."""
