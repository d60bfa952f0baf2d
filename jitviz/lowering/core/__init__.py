"""What every back end shares: a frozen method, its program, and the interface to implement."""
