from functools import cache

import pytest
from support.models import tiny_model
from support.runtime import KINDS, load


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    @cache
    def folder(family="llama", **changes):
        return tiny_model(family, tmp_path_factory.mktemp(family), **changes)

    return folder


@pytest.fixture(params=KINDS)
def each_kind(request, folders):
    return folders(request.param)


@pytest.fixture
def model(folders):
    with load(folders()) as model:
        yield model


@pytest.fixture
def endless(folders):
    """With ignore_eos, its replies go on for longer than any test waits."""
    with load(folders(max_position_embeddings=2**18)) as model:
        yield model
