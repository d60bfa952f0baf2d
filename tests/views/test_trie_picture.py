"""What a notebook shows of a watch where it has no widget."""

from xml.etree import ElementTree

import numpy as np

import jitviz as jv
from jitviz.views import feed_of


def texts_of(obj):
    return list(ElementTree.fromstring(feed_of(obj).picture()).itertext())


def test_it_gives_the_verdict_and_tells_alike_branches_apart():
    with jv.watch() as w:
        for size in w.each([3, 3, 5]):
            float(np.tanh(jv.lazy.array(np.ones(size))).sum())
    texts = texts_of(w)
    assert " ".join(texts).split()[: len(repr(w).split())] == repr(w).split()
    assert {"numpy.tanh float64[3]", "numpy.tanh float64[5]", "1 hit"} <= set(texts)


def test_a_watch_with_no_ops_has_words_and_no_box():
    with jv.watch() as w:
        for _ in w.each(range(2)):
            pass
    texts = texts_of(w)
    assert "2 steps" in texts[0] and "start" not in texts
