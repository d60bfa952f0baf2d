"""JAX. Importing this package does not import it."""

from jitviz.dialects.jax.facts import JaxOpInfo
from jitviz.dialects.registry import Library

_IMPORTER = f"{__name__}.capture.loading:graph_of"


def _is_array_class(cls: type) -> bool:
    """A tracer is none: it has no data."""
    is_jaxs = str(cls.__module__).startswith(("jax.", "jaxlib."))
    return is_jaxs and cls.__name__ in ("ArrayImpl", "PRNGKeyArray")


LIBRARY = Library(
    "jax",
    __name__,
    ("jax",),
    _is_array_class,
    module="jax",
    requires=("jax", "jax"),
    op_info=JaxOpInfo,
    programs={f"jax._src.core:{name}": _IMPORTER for name in ("ClosedJaxpr", "Jaxpr")},
)
