import pytest

from jitviz.dialects import LIBRARIES, register
from tests.dialects import toy


@pytest.fixture(scope="module")
def grids_registered():
    register(toy.LIBRARY)
    yield
    del LIBRARIES["grids"]
