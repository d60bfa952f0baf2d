"""Each pass takes a graph and gives a new one, whose nodes lead back to the recorded ones."""
