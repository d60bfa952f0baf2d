"""The `%%trace` magic. `%load_ext` imports all it needs, so the first traced cell is quick."""

from collections.abc import Iterator
from contextlib import contextmanager

from jitviz.capture.cell import CellTracing
from jitviz.capture.cell_rewrite import offering_arrays
from jitviz.views.cell import Cell, MagicParser
from jitviz.views.lab.objects import promised
from jitviz.views.trace.feed import TraceFeed
from jitviz.views.widget import LiveView, displayed


def trace(line: str, body: str) -> object:
    """Record what the cell computes, and show its graph as it grows.

    %%trace [name] [--stats] [--keep GLOB] [--device-time]

    name           the variable that gets the trace; `jv.last_trace()` has it too
    --stats        record each node's range, and its counts of NaN and infinity
    --keep GLOB    keep the values of the scopes that match; may be given several times
    --device-time  time each op on its GPU, and not only its launch
    """
    parser = MagicParser("trace")
    parser.add_argument("--stats", action="store_true")
    parser.add_argument("--keep", action="append", default=[], metavar="GLOB")
    parser.add_argument("--device-time", action="store_true")
    options = parser.parse_line(line)
    cell = Cell("trace", line, body, may_await=True, rewrite=offering_arrays)
    namespace = cell.shell.user_ns
    tracing = CellTracing(
        cell.source,
        namespace,
        stats=options.stats,
        keep=tuple(options.keep),
        device_time=options.device_time,
    )

    @contextmanager
    def shown() -> Iterator[None]:
        feed = TraceFeed(tracing.trace)
        feed.held = True
        view = LiveView(feed, subject=tracing.trace)
        with promised(options.name, tracing.trace), displayed(view):
            try:
                yield
            finally:
                feed.held = False
                if options.name:
                    namespace[options.name] = tracing.trace

    async def run_async() -> object:
        with shown(), tracing:
            result = await cell.run_async()
        return tracing.plain(result)

    if cell.awaits:
        return run_async()
    with shown(), tracing:
        result = cell.run()
    return tracing.plain(result)
