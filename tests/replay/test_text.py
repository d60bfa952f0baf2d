"""Text made from an array is an escape, unless it really goes to `print` or a logger."""

import logging
import os
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import jitviz as jv
from tests.compare import assert_same

logger = logging.getLogger("tests.text")
say = print
shout = partial(print, end="!\n")


def report(message, *rest):
    print("report:", message.upper(), *rest)


def relay(*items, **options):
    print(*items, **options)


def extend(lines, x):
    lines += [f"{x}"]


def describe(x):
    return f"sum {x.sum():.2f}"


def function_of(body, **names):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    namespace = globals() | names
    exec("import io, pprint, re, sys", namespace)
    exec("from contextlib import redirect_stdout\nfrom tempfile import TemporaryFile", namespace)
    exec(compile(f"def f(x):\n    k = 1\n{lines}    return x * k", "text.py", "exec"), namespace)
    return namespace["f"]


SHOWN = [
    "print(x)",
    "print('x is', x, x.sum())",
    "print(f'{x.sum():.2f} and {x!r}')",
    "print('%s' % x)",
    "print('{:.1f}'.format(x.sum()))",
    "print('x: ' + str(x).strip())",
    "print(x, file=sys.stderr)",
    "print(', '.join(str(item) for item in [x, x]))",
    "print([f'{item}' for item in (x, x)])",
    "print({'x': x})",
    "message = f'{x}'; print(message)",
    "print(str(x) if k else 'nothing')",
    "sys.stdout.write(f'{x}')",
    "say(f'{x}')",
    "shout(f'{x}')",
    "report(f'{x}')",
    "report('x', x)",
    "print(describe(x))",
    "print(*[x, x], sep='-')",
    "relay(x, file=sys.stderr)",
    "print(x, file=null)",
    "print(x, file=io.StringIO())",
    "file = io.StringIO(); print(x, file=file); print(x.sum(), file=file)",
    "with redirect_stdout(io.StringIO()): print(x)",
    "pprint.pprint(x)",
    "line = 'x:'; line += f'{x}'; print(line)",
    "logging.LoggerAdapter(logger).info(f'{x}')",
    "logger.warning('x is %s', x)",
    "logger.debug(f'{x}')",
    "logging.getLogger('other').info(repr(x))",
    "warnings.warn(f'{x}', DeprecationWarning)",
]

READ_BACK = [
    "k = len(str(x * 100))",
    "k = info(f'{x.sum():.2f}')",
    "k = log.info(f'{x.sum():.2f}')",
    "print = info; k = print(f'{x.sum():.2f}')",
    "text = f'{x.sum():.2f}'; print(text); k = float(text)",
    "print(text := f'{x.sum():.2f}'); k = float(text)",
    "print(k := float(f'{x.sum():.2f}'))",
    "k = float(describe(x).split()[1])",
    "file = io.StringIO(); print(f'{x.sum():.2f}', file=file); k = float(file.getvalue())",
    "file = io.StringIO(); print(*[x.sum()], file=file); k = len(file.getvalue())",
    "file = io.StringIO(); relay(x.sum(), file=file); k = len(file.getvalue())",
    "file = io.StringIO(); pprint.pprint(x.sum(), file); k = len(file.getvalue())",
    "file = io.StringIO(); with redirect_stdout(file): print(x); k = len(file.getvalue())",
    "print(x, file=(file := io.StringIO())); file.seek(0); k = len(next(file))",
    "file = TemporaryFile('w+'); print(x, file=file); k = file.tell(); file.close()",
    "k = len(re.compile('0').sub('', str(x)))",
    "pattern = re.compile('0'); k = len(pattern.sub('', str(x)))",
    "lines = []; extend(lines, x); k = len(lines[0])",
    "return {'text': f'{x.sum()}'}",
    "seen = []; seen.append(f'{x.sum():.2f}'); k = float(seen[0])",
    "k = 2 if '4' in f'{x.sum():.2f}' else 3",
    "k = sum(map(float, [f'{x.sum():.2f}']))",
]


@pytest.fixture(params=[np.array, torch.tensor])
def samples(request):
    return request.param([1.0, 2, 1]), request.param([50.0, 6, 7])


@pytest.mark.parametrize("body", SHOWN)
def test_text_that_is_only_shown_replays(body, samples):
    with warnings.catch_warnings(), open(os.devnull, "w") as null:
        function = function_of(body, null=null)
        warnings.simplefilter("ignore", DeprecationWarning)
        assert_same(jv.trace(function, samples[0])(samples[1]), function(samples[1]))


@pytest.mark.parametrize("body", READ_BACK)
def test_text_that_is_read_back_is_refused_whatever_its_reader_is_called(body, samples):
    def info(text):
        return float(text)

    function = function_of(body, info=info, log=SimpleNamespace(info=info))
    trace = jv.trace(function, samples[0])
    assert_same(trace.result, function(samples[0]))
    with pytest.raises(jv.ReplayError, match=r"text\.py"):
        trace(samples[1])
