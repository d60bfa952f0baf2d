"""The `%%watch` magic."""

from IPython.core.error import UsageError as MagicError

from jitviz.errors import UsageError
from jitviz.views.cell import Cell, MagicParser


def watch(line: str, body: str) -> object:
    """Put the cell's loop through a trie, and show it while the loop runs.

    %%watch [name] [--scalars {data,constant}] [--step EXPRESSION] [--limit NODES]
            [--nonfinite {ignore,raise}]

    name       the variable that gets the watch, before the cell starts
    --scalars  whether Python floats are inputs (data), or part of an op's key (constant)
    --step     an optimiser, whose step() ends each step, or a module, whose call starts each
    --limit    the most nodes that the trie holds
    --nonfinite raise stops the loop before an optimiser applies NaN or infinity
    """
    from jitviz.trie.cache import DEFAULT_LIMIT
    from jitviz.trie.watch.watch import Watch
    from jitviz.views import view_of
    from jitviz.views.widget import displayed

    parser = MagicParser("watch")
    parser.add_argument("--scalars", choices=("data", "constant"), default="data")
    parser.add_argument("--step", metavar="EXPRESSION")
    parser.add_argument("--limit", type=int, default=DEFAULT_LIMIT, metavar="NODES")
    parser.add_argument("--nonfinite", choices=("ignore", "raise"), default="ignore")
    options = parser.parse_line(line)
    cell = Cell("watch", line, body)
    try:
        step = cell.shell.ev(options.step) if options.step else None
        watched = Watch(options.scalars, step, limit=options.limit, nonfinite=options.nonfinite)
    except (NameError, AttributeError, SyntaxError, UsageError) as error:
        raise MagicError(f"%%watch: {error}") from None
    if options.name:
        cell.shell.user_ns[options.name] = watched
    with displayed(view_of(watched)), watched:
        return cell.run()
