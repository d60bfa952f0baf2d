"""See what a NumPy or PyTorch program really ran, live in the notebook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitviz.display import show as show

__version__ = "0.1.0"

# The public names, and where each lives. They load on first use, to keep `import jitviz` light.
_HOMES = {
    "FormatError": "errors",
    "JitvizError": "errors",
    "ReplayError": "errors",
    "Graph": "ir",
    "Node": "ir",
    "Value": "ir",
    "show": "display",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jitviz' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"jitviz.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jitviz`."""
    import_module("jitviz.views.magics").register(shell)
