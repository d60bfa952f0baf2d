"""Saying why `torch.compile` failed, with the user's line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jitviz.dialects.torch.compiled import Build, Failure, Place
from jitviz.dialects.torch.private import dynamo, inductor
from jitviz.errors import LoweringError
from jitviz.ir import Origin
from jitviz.ir.files import source_file

_MOST_LINES = 12
_NO_COMPILER = (
    "torch.compile needs a C++ compiler to build kernels for the CPU, and found none that works. "
    "Install one, such as g++, or name it in the environment variable CXX. "
    'With backend="aot_eager" you can see the graphs and their breaks without one.'
)


@contextmanager
def explaining_failures(build: Build) -> Iterator[None]:
    known = len(build.failures)
    try:
        yield
    except Exception as error:
        if not dynamo.is_compile_error(error):
            raise
        failure = dynamo.failure_of(error)
        noted = [other for other in build.failures[known:] if other.error is failure.error]
        raise LoweringError(message_of(noted[-1] if noted else failure)) from error


def message_of(failure: Failure) -> str:
    error = failure.error
    if inductor.lacks_compiler(error):
        head = f"{_NO_COMPILER}\n{error}"
    else:
        # Inductor goes on with its own nodes, and Dynamo with hints and the stack.
        text = str(error).strip().split("\n  target:")[0].split("\n\nWhile executing")[0]
        lines = text.split("\n\nfrom user code:")[0].splitlines()
        cause = "\n".join(lines[:_MOST_LINES] + ["…"] * (len(lines) > _MOST_LINES))
        where = "" if dynamo.is_compile_error(error) else " in its back end"
        where = " inside Inductor" if inductor.raised(error) else where
        head = f"torch.compile failed{where}: {type(error).__name__}: {cause}"
    if not (quoted := _quoted(failure.places)):
        return head
    lead = "It was compiling:" if failure.is_of_op else "It was compiling the graph that starts at:"
    return "\n".join([head, lead, *quoted])


def _quoted(places: Sequence[Place]) -> list[str]:
    """The user's innermost line, then the library's if that lies deeper."""
    frames = [(source_file(file), line) for file, line in places]
    own = [at for at in frames if at[0].origin is Origin.USER][:1]
    inner = [at for at in frames if at[0].origin is not Origin.FRAMEWORK][:1] or frames[:1]
    return [
        f"  {source.title}, line {line}\n    {''.join(source.lines[line - 1 : line]).strip()}"
        for source, line in (own if own == inner else own + inner)
    ]
