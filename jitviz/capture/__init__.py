"""Recording what a program runs."""
