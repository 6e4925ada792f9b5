# ruff: noqa: F401, F811 (fixtures are imported to be found by name)
import pytest
from support.frontends import folder, model, serving


@pytest.fixture(scope="module")
def url(model):
    with serving(model, name="tiny") as url:
        yield url
