# ruff: noqa: F401, F811 (fixtures are imported to be found by name)
import pytest
from support.hub import empty_hub
from support.models import tiny_model


@pytest.fixture
def original(tmp_path):
    """Its weights are many times the size of its headers and companions."""
    return tiny_model("llama", tmp_path / "original", intermediate_size=4096)


@pytest.fixture
def hub(empty_hub, original):
    empty_hub.publish(original)
    return empty_hub
