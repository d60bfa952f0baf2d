"""The one seam through which the core reaches the views, which load on first display."""

from importlib import import_module
from typing import Any


def show(obj: object, **options: Any) -> Any:
    """Return the live view of `obj`, as an ipywidgets widget."""
    return import_module("jitviz.views").view_of(obj, **options)


class Displayable:
    """Shows its view when it is a cell's result."""

    __slots__ = ()

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return show(self)._repr_mimebundle_(**kwargs)
