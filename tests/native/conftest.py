from unittest.mock import patch

import numpy as np
import pytest

from pyengine.native.kernels import TARGETS, WEIGHT_TYPES, weight_types


@pytest.fixture(params=TARGETS)
def target(request):
    with patch.dict(WEIGHT_TYPES, weight_types(request.param)):
        yield request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)
