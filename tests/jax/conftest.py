import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def compile_quickly():
    """Nearly all the time here goes into compiling tiny ops."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
