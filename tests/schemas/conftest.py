import pytest
from support.grammars import VOCABULARY_SIZE, tool_tokenizer

from pyengine.sampling import Grammars


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="package")
def constrain(tokenizer):
    return Grammars(tokenizer, VOCABULARY_SIZE).constraint
