"""An interrupt at each line of our code in turn."""

import sys
from itertools import count

import numpy as np
import pytest

import jitviz as jv
from jitviz.dialects.torch import private
from jitviz.ir.files import OWN_FOLDER
from jitviz.trie.cache import THREAD
from jitviz.trie.lazy.queue import LOCK


def interrupted(run, at):
    """Whether `run` reached its `at`th line in the trie's code, and was interrupted there."""
    lines = count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(OWN_FOLDER + "trie"):
            return None
        # Python handles no signal between the end of a `with` block and its exit, or at a `try`.
        text = SOURCES[frame.f_code.co_filename][frame.f_lineno - 1].strip()
        if event == "line" and not text.startswith(("with ", "try:")) and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


class Sources(dict):
    def __missing__(self, path):
        with open(path, encoding="utf-8") as file:
            return self.setdefault(path, file.readlines())


SOURCES = Sources()


@pytest.mark.slow
@pytest.mark.parametrize("known", [False, True], ids=["miss", "hit"])
def test_lazy_arrays_stay_right(cache, known):
    for at in count():
        if not known:
            cache.clear()
        x, done = jv.lazy.array(np.ones(4096)), []

        def step(x=x, done=done):
            done.append(np.sqrt(x * 4.0) + x)
            x += 1
            done.append(x[1:] * 2)
            jv.mark_step()

        was_interrupted = interrupted(step, at)
        assert not LOCK._is_owned()
        assert set((x + 0).tolist()) in ([{1}], [{1}, {2}], [{2}])[len(done)]
        assert [set(item.tolist()) for item in done] == [{3}, {4}][: len(done)]
        jv.mark_step()
        if not was_interrupted:
            break
    assert at > 100


@pytest.mark.slow
def test_a_watch_leaves_nothing_behind():
    import torch._dynamo

    net, x = torch.nn.Tanh(), torch.ones(2)
    reporter = getattr(*private.recompile_reporter())
    hooks = sys.meta_path[:]
    for at in count():
        w = jv.watch(step=net)

        def loop(w=w):
            with w:
                for size in (1, 2):
                    net(x[:size])

        was_interrupted = interrupted(loop, at)
        assert private.active_modes() == THREAD.steppers == []
        assert THREAD.cache is jv.TrieCache.get()
        assert not net._forward_pre_hooks
        assert getattr(*private.recompile_reporter()) is reporter
        assert sys.meta_path == hooks
        assert repr(w).startswith("Watch")
        if not was_interrupted:
            break
    assert at > 100 and len(w.steps()) == 2
