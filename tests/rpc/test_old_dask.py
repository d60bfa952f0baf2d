"""A Dask that cannot list every worker would be shown as having none."""

import distributed
import pytest

import jitviz as jv


def test_it_is_refused_with_the_release_that_is_needed(monkeypatch):
    monkeypatch.setattr(distributed.Client, "scheduler_info", lambda self, **kwargs: {})
    with pytest.raises(jv.JitvizError, match=r"needs distributed 2025\.4 or later"):
        jv.rpc.connect(workers=1)
