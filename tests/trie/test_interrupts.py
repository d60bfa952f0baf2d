"""An interrupt at each line of our code in turn."""

import sys
from itertools import count

import numpy as np
import pytest

import jitviz as jv
from jitviz.dialects.torch import private
from jitviz.trie.cache import THREAD
from jitviz.trie.lazy.queue import LOCK
from tests.interrupts import interrupted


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

        was_interrupted = interrupted(step, at, "trie")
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

        was_interrupted = interrupted(loop, at, "trie")
        assert private.active_modes() == THREAD.steppers == []
        assert THREAD.cache is jv.TrieCache.get()
        assert not net._forward_pre_hooks
        assert getattr(*private.recompile_reporter()) is reporter
        assert sys.meta_path == hooks
        assert repr(w).startswith("Watch")
        if not was_interrupted:
            break
    assert at > 100 and len(w.steps()) == 2
