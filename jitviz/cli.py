"""The `jitviz` command. It exits with 0, with 1 after an error, and with 2 after wrong usage.

`compare` exits as `cmp` does: with 1 if the files differ, and so with 2 after an error.
"""

import argparse
import codecs
import logging
import os
import sys
import traceback
import warnings
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NoReturn

import jitviz
from jitviz.errors import JitvizError, JitvizWarning, UsageError

_DIFFERENT, _NOT_COMPARED, _INTERRUPTED = 1, 2, 130
_OPTIONS = {
    "trust=True": "--trust",
    "jv.load(path, weights=False)": "--no-weights",
    "jv.load(etrecord, etdump=path)": "jitviz view ETRECORD --etdump FILE",
    "etdump=": "--etdump",
}
# An output with such a name would be taken for what it is not.
_SUFFIXES = {".html", ".jvt", ".svg", ".png", ".pdf", ".dot", ".onnx", ".py", ".ipynb"}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    runs_script = words[:1] in (["trace"], ["watch"])
    split = words.index("--") if runs_script and "--" in words else len(words)
    parser, passed = _parser(), argparse.Namespace(arguments=words[split + 1 :])
    options, unknown = parser.parse_known_args(words[:split], passed)
    if unknown:
        mend = "; put the script's own after --" if runs_script else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{mend}")
    try:
        return options.run(options)
    except JitvizError as error:
        message = " ".join(str(error).splitlines())
        for in_python, option in _OPTIONS.items():
            message = message.replace(in_python, option)
        _say(f"error: {message}")
        return _NOT_COMPARED if options.run is _compare else 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _say(text: str) -> None:
    with suppress(ValueError):  # a traced script may have closed the stream
        print(f"jitviz: {text}", file=sys.stderr)


def _print(text: str) -> None:
    """On Windows, output that goes to a file or pipe has a code page, which lacks most letters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # A script's --n must not be taken for --no-weights.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jitviz", description=jitviz.__doc__)
    parser.add_argument("--version", action="version", version=f"jitviz {jitviz.__version__}")
    commands = parser.add_subparsers(
        required=True, metavar="{view,trace,watch,compare,symbolicate}"
    )

    about = "show a trace, model, debug file or trie dump as a page that works offline"
    view = commands.add_parser("view", help=about, description=about)
    view.add_argument(
        "file", metavar="FILE", help=".jvt, .jvdebug, .onnx, .pt2, .pt, .dot and more"
    )
    view.add_argument("-o", "--output", metavar="PAGE", help="write it here, and open no browser")
    view.add_argument("--trust", action="store_true", help="allow pickles, which can run any code")
    view.add_argument("--etdump", metavar="FILE", help="the timings to show with an ETRecord")
    view.add_argument("--no-weights", action="store_true", help="read an ONNX model's graph alone")
    view.set_defaults(run=_view)

    def add_script_command(name: str, about: str) -> argparse.ArgumentParser:
        epilog = "What follows -- is passed to the script."
        command = commands.add_parser(name, help=about, description=about, epilog=epilog)
        command.add_argument("script", metavar="SCRIPT", help="a Python file")
        command.add_argument(
            "-o", "--output", metavar="TRACE", help="default: SCRIPT's name with .jvt"
        )
        command.add_argument(
            "--no-weights", action="store_true", help="save a small file, for viewing"
        )
        return command

    trace = add_script_command("trace", "run a Python script, and save its trace")
    trace.add_argument("--stats", action="store_true", help="record ranges, NaNs and infinities")
    trace.set_defaults(run=_trace)

    about = "run a training script, stop it before it applies a NaN, and save that step"
    add_script_command("watch", about).set_defaults(run=_watch)

    about = "find where the values of two traces or models first differ"
    epilog = "It exits with 0 if they agree, 1 if they differ, and 2 if they cannot be compared."
    compare = commands.add_parser("compare", help=about, description=about, epilog=epilog)
    compare.add_argument("first", metavar="A", help="the reference: .jvt, .onnx or .pt2")
    compare.add_argument("second", metavar="B", help="what is held against it")
    compare.add_argument("--rtol", type=float, default=1e-4, help="relative L2; default: 1e-4")
    compare.add_argument("--sample", metavar="FILE", help="the models' inputs: .npy or .npz")
    compare.add_argument("--trust", action="store_true", help="allow pickles, which can run code")
    compare.set_defaults(run=_compare)

    about = "turn the debug handles in a log into source lines"
    symbolicate = commands.add_parser("symbolicate", help=about, description=about)
    symbolicate.add_argument("debug_file", metavar="DEBUG_FILE", help="the module's .jvdebug file")
    symbolicate.add_argument("log", metavar="LOG", nargs="?", default="-", help="default: stdin")
    symbolicate.set_defaults(run=_symbolicate)
    return parser


def _check_output(output: Path, suffix: str, source: str) -> None:
    """Before the work, which may take long."""
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir():
        raise UsageError(f"cannot write {output}: it is a folder")
    if output.exists() and os.path.exists(source) and output.samefile(source):
        raise UsageError(f"{output} is the input, which would be lost: give -o another name")
    if output.suffix.lower() in _SUFFIXES - {suffix}:
        raise UsageError(f"cannot write {output}: this command writes a {suffix} file")
    if not output.exists() and not os.access(output.parent, os.W_OK):
        raise UsageError(f"cannot write {output}: its folder is read-only")


@contextmanager
def _without_logs() -> Iterator[None]:
    """PyTorch and ExecuTorch log about their own installation while they are imported."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _view(options: argparse.Namespace) -> int:
    from jitviz.container import write_atomically
    from jitviz.importers.detect import FileKind, kind_of_file
    from jitviz.views import registry, stored

    if options.output:
        _check_output(Path(options.output), ".html", options.file)
    kind = kind_of_file(options.file)
    if kind is FileKind.MODULE:
        raise UsageError(f"{options.file} holds no source: view the .jvdebug file saved with it")
    given = {"etdump": options.etdump} if options.etdump else {}
    if options.no_weights and kind is FileKind.ONNX:
        given["weights"] = False
    with _without_logs():
        loaded = jitviz.load(options.file, trust=options.trust, **given)
    name = Path(options.file).name
    page = stored.page(registry.feed_of(loaded), name)
    output = Path(options.output or Path(mkdtemp(prefix="jitviz-"), f"{name}.html"))
    write_atomically(output, page)
    _print(str(output))
    if not options.output:
        webbrowser.open(output.as_uri())
    return 0


def _script_and_output(options: argparse.Namespace, magic: str) -> tuple[Path, Path]:
    script = Path(options.script)
    if not script.is_file():
        raise UsageError(f"cannot run {script}: there is no such file")
    if script.suffix.lower() == ".ipynb":
        raise UsageError(f"{script} is a notebook: put {magic} at the top of a cell in it")
    # The script may change the working folder.
    output = Path(options.output or f"{script.stem}.jvt").absolute()
    _check_output(output, ".jvt", options.script)
    return script, output


def _watch(options: argparse.Namespace) -> int:
    from jitviz.capture.script import Script
    from jitviz.trie.watch.watch import stepper_of

    script, output = _script_and_output(options, "%%watch --nonfinite raise")
    watched = jitviz.watch(nonfinite="raise")
    with warnings.catch_warnings():
        # The last line says both.
        warnings.filterwarnings("ignore", "jitviz: (this watch saw no|Nothing was)", JitvizWarning)
        status = Script(script, options.arguments).run(watched)
    training = stepper_of(watched).training
    assert training is not None
    if training.failure is None:
        for concern in training.concerns.values():
            _say(concern.text)
        _say(training.summary())
        return status
    training.failure.trace.save(output, weights=not options.no_weights)
    _say(f"saved step {training.failure.step} to {output}")
    return status or 1


def _trace(options: argparse.Namespace) -> int:
    from jitviz.capture.cell import trace_script

    script, output = _script_and_output(options, "%%trace")
    trace, status = trace_script(script, options.arguments, stats=options.stats)
    if status and not len(trace.graph) and output.exists():
        _say(f"the script stopped before any array op, so {output} stays as it was")
        return status
    trace.save(output, weights=not options.no_weights)
    for notice in trace.notices:
        _say(notice)
    _say(f"saved {len(trace.graph):,} nodes to {output}")
    return status


def _compare(options: argparse.Namespace) -> int:
    from jitviz.file_comparison import compare_files

    names = options.first, options.second
    try:
        with _without_logs():
            agree, lines = compare_files(names, options.rtol, options.sample, options.trust)
        _print("\n".join(lines))
    except JitvizError:
        raise
    except Exception:  # Python would exit with 1, which says that the files differ
        traceback.print_exc()
        return _NOT_COMPARED
    return 0 if agree else _DIFFERENT


def _symbolicate(options: argparse.Namespace) -> int:
    from jitviz.container import reading

    if options.log == "-":
        log = sys.stdin.buffer.read()
    else:
        with reading(options.log) as file:
            log = file.read()
    encoding = "utf-16" if log.startswith(codecs.BOM_UTF16_LE) else "utf-8"  # PowerShell's `>`
    _print(jitviz.symbolicate(log.decode(encoding, errors="replace"), options.debug_file))
    return 0
