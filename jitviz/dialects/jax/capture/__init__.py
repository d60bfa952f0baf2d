"""Recording what JAX runs, and turning jaxprs into nodes."""
