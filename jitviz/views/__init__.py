"""Live views, static pictures and offline pages. Widget code loads with the first widget."""

from jitviz.views.registry import feed_of, view_of

__all__ = ["feed_of", "view_of"]
