import numpy as np
import pytest

from pyengine.native.kernels import TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)
