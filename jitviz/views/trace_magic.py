"""The `%%trace` magic."""

from typing import Any

from IPython.core.magic import output_can_be_silenced

from jitviz.views.cell import Cell, MagicParser


@output_can_be_silenced
def trace(line: str, body: str) -> Any:
    """Record what the cell computes, and show its graph as it grows.

    %%trace [name] [--stats] [--keep GLOB]

    name         the variable that gets the trace; `jv.last_trace()` has it too
    --stats      record each node's range, and its counts of NaN and infinity
    --keep GLOB  keep the values of the scopes that match; may be given several times
    """
    from jitviz.capture.cell import CellTracing
    from jitviz.views.trace_feed import TraceFeed
    from jitviz.views.widget import LiveView, displayed

    parser = MagicParser("trace")
    parser.add_argument("--stats", action="store_true")
    parser.add_argument("--keep", action="append", default=[], metavar="GLOB")
    options = parser.parse_line(line)
    cell = Cell("trace", line, body)
    namespace = cell.shell.user_ns
    tracing = CellTracing(cell.source, namespace, stats=options.stats, keep=tuple(options.keep))
    feed = TraceFeed(tracing.trace)
    feed.held = True
    with displayed(LiveView(feed, subject=tracing.trace)):
        try:
            with tracing:
                result = cell.run()
        finally:
            feed.held = False
            if options.name:
                namespace[options.name] = tracing.trace
    return tracing.plain(result)
