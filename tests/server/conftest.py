import pytest
from support.frontends import endless_model, serving

import pyengine


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return endless_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def model(folder):
    with pyengine.load(folder, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def url(model):
    with serving(model, name="tiny") as url:
        yield url
