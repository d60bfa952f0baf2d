"""Speed and memory, as ratios to a baseline or peer in the same run."""
