from functools import cache

import pytest
from support.pictures import tiny_seeing_model

from pyengine.vision.encoder import Encoder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the hub folder of a tiny model, by its name."""
    return cache(lambda name: tiny_seeing_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def encoded_tiles(monkeypatch):
    """The shape of each tile that goes through a tower."""
    shapes = []
    encode = Encoder.encode

    def recording(self, tile):
        shapes.append(tile.shape)
        return encode(self, tile)

    monkeypatch.setattr(Encoder, "encode", recording)
    return shapes
