"""The `jitviz` command. It exits with 0, with 1 after an error, and with 2 after wrong usage."""

import argparse
import os
import sys
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import NoReturn

import jitviz
from jitviz.errors import JitvizError, UsageError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if words[:1] == ["trace"] and "--" in words else len(words)
    options = _parser().parse_args(words[:split], argparse.Namespace(arguments=words[split + 1 :]))
    try:
        return options.run(options)
    except JitvizError as error:
        message = " ".join(str(error).split()).replace("pass trust=True", "pass --trust")
        message = message.replace("jv.load(path, weights=False)", "--no-weights")
        print(f"jitviz: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jitviz", description=jitviz.__doc__)
    parser.add_argument("--version", action="version", version=f"jitviz {jitviz.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{view,trace,symbolicate}")

    about = "show a trace, model, debug file or trie dump as a page that works offline"
    view = commands.add_parser("view", help=about, description=about)
    view.add_argument("file", metavar="FILE")
    view.add_argument("-o", "--output", metavar="PAGE", help="write it here, and open no browser")
    view.add_argument("--trust", action="store_true", help="allow pickles, which can run any code")
    view.add_argument("--etdump", metavar="FILE", help="the timings to show with an ETRecord")
    view.add_argument("--no-weights", action="store_true", help="read an ONNX model's graph alone")
    view.set_defaults(run=_view)

    about = "run a Python script, and save its trace"
    epilog = "What follows -- is passed to the script."
    trace = commands.add_parser("trace", help=about, description=about, epilog=epilog)
    trace.add_argument("script", metavar="SCRIPT")
    trace.add_argument("-o", "--output", metavar="TRACE", help="default: SCRIPT's name with .jvt")
    trace.add_argument("--stats", action="store_true", help="record ranges, NaNs and infinities")
    trace.add_argument("--no-weights", action="store_true", help="save a small file, for viewing")
    trace.set_defaults(run=_trace)

    about = "turn the debug handles in a log into source lines"
    symbolicate = commands.add_parser("symbolicate", help=about, description=about)
    symbolicate.add_argument("debug_file", metavar="DEBUG_FILE", help="the module's .jvdebug file")
    symbolicate.add_argument("log", metavar="LOG", nargs="?", default="-", help="default: stdin")
    symbolicate.set_defaults(run=_symbolicate)
    return parser


def _check_output(output: Path, source: str) -> None:
    """Before the work, which may take long."""
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir():
        raise UsageError(f"cannot write {output}: it is a folder")
    if output.exists() and os.path.exists(source) and output.samefile(source):
        raise UsageError(f"{output} is the input, which would be lost: give -o another name")


def _view(options: argparse.Namespace) -> int:
    from jitviz.container import write_atomically
    from jitviz.importers.detect import FileKind, kind_of_file
    from jitviz.views import registry, stored

    if options.output:
        _check_output(Path(options.output), options.file)
    kind = kind_of_file(options.file)
    if kind is FileKind.MODULE:
        raise UsageError(f"{options.file} holds no source: view the .jvdebug file saved with it")
    given = {"etdump": options.etdump} if options.etdump else {}
    if options.no_weights and kind is FileKind.ONNX:
        given["weights"] = False
    loaded = jitviz.load(options.file, trust=options.trust, **given)
    name = Path(options.file).name
    page = stored.page(registry.feed_of(loaded), name)
    output = Path(options.output or Path(mkdtemp(prefix="jitviz-"), f"{name}.html"))
    write_atomically(output, page)
    print(output)
    if not options.output:
        webbrowser.open(output.as_uri())
    return 0


def _trace(options: argparse.Namespace) -> int:
    from jitviz.capture.script import trace_script

    script = Path(options.script)
    if not script.is_file():
        raise UsageError(f"cannot run {script}: there is no such file")
    # The script may change the working folder.
    output = Path(options.output or f"{script.stem}.jvt").absolute()
    _check_output(output, options.script)
    trace, status = trace_script(script, options.arguments, stats=options.stats)
    trace.save(output, weights=not options.no_weights)
    for notice in trace.notices:
        print(f"jitviz: {notice}", file=sys.stderr)
    print(f"jitviz: saved {len(trace.graph):,} nodes to {output}", file=sys.stderr)
    return status


def _symbolicate(options: argparse.Namespace) -> int:
    from jitviz.container import reading

    if options.log == "-":
        log = sys.stdin.buffer.read()
    else:
        with reading(options.log) as file:
            log = file.read()
    print(jitviz.symbolicate(log.decode(errors="replace"), options.debug_file))
    return 0
