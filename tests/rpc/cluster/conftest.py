import pytest

import jitviz as jv


@pytest.fixture(scope="package")
def cluster():
    with jv.rpc.connect(workers=2, threads=1, timeout=120) as cluster:
        yield cluster
