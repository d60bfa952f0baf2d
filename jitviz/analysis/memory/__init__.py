"""What fills memory: the buffers of a run, their peak, and what would lower it."""
