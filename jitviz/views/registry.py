"""Which feed shows which object."""

from __future__ import annotations

from inspect import signature
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from jitviz.errors import UsageError
from jitviz.views.feed import Feed

if TYPE_CHECKING:
    from jitviz.views.widget import LiveView

# A class's name, and the callable that makes its feed from an instance and `show`'s options.
# Both are names, so that showing one kind of object imports no other.
FEEDS = {
    "TrieCache": "jitviz.views.trie_feed:TrieFeed",
    "Watch": "jitviz.views.trie_feed:WatchFeed",
    "Cluster": "jitviz.views.cluster_feed:ClusterFeed",
    "BackendDebugInfo": "jitviz.views.lowered.info_feed:InfoFeed",
    "Debugger": "jitviz.views.lowered.feed:LoweredFeed",
    "LoweredModule": "jitviz.views.lowered.feed:LoweredFeed",
    "Graph": "jitviz.views.trace_feed:GraphFeed",
    "Method": "jitviz.views.module_feed:method_feed",
    "Module": "jitviz.views.module_feed:ModuleFeed",
    "Trace": "jitviz.views.trace_feed:trace_feed",
}


def feed_of(obj: object, **options: Any) -> Feed:
    for cls in type(obj).__mro__:
        if cls.__module__.startswith("jitviz.") and cls.__name__ in FEEDS:
            make_feed = resolve_name(FEEDS[cls.__name__])
            try:
                signature(make_feed).bind(obj, **options)
            except TypeError as error:
                raise UsageError(f"cannot show a {cls.__name__} that way: {error}") from None
            return make_feed(obj, **options)
    raise UsageError(
        f"jitviz has no view of a {type(obj).__name__}; it shows {', '.join(FEEDS)}. "
        "To see a model or function, trace it first: jv.trace(model, args)"
    )


def view_of(obj: object, **options: Any) -> LiveView:
    """The live view of `obj`. Without options it is one widget, so it has one selection."""
    from jitviz.views.widget import LiveView, open_view_of

    if options:
        return LiveView(feed_of(obj, **options))
    return open_view_of(obj) or LiveView(feed_of(obj), subject=obj)
