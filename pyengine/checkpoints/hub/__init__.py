"""Models on the Hugging Face hub: the cache first, then headers, then only the files needed."""

from pyengine.checkpoints.hub.models import HubModel, locate

__all__ = ["HubModel", "locate"]
