"""Whether a model has a vision half, and where. Text alone neither opens nor imports it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from pyengine.architectures import LoraSource, Network
from pyengine.checkpoints import Checkpoint, Source, open_adapter, open_checkpoint
from pyengine.errors import UnsupportedModelError
from pyengine.vision.names import MODEL_TYPES, PROJECTOR_TYPES, is_tower_tensor

if TYPE_CHECKING:
    from pyengine.vision.projector import Projector

_GEMMA3_TOKENS = 256  # of a picture


class Tower(ExitStack):
    """The vision half of `source`, if it has one. Closing this closes the files that it opened."""

    def __init__(
        self, source: Checkpoint, network: Network, given: Source | None, lora: LoraSource | None
    ) -> None:
        """A projector that is `given` is checked at once."""
        super().__init__()
        self._source = source
        self._network = network
        self._given = given
        self._lora = lora
        self._found: tuple[Checkpoint, Projector] | None = None
        architecture = network.architecture
        self._kind = source.metadata.get("model_type", architecture)
        if source.dialect == "hub":
            is_stated = self._kind in MODEL_TYPES
        else:  # as in Ollama's files
            is_stated = architecture != "llama" and "v.blk.0.attn_q.weight" in source.tensors
        self._is_inside = is_stated and any(map(is_tower_tensor, source.tensors))
        has_file = self._is_inside or given is not None or source.projector is not None
        self.exists = has_file and architecture in PROJECTOR_TYPES
        # The fewest rows of a step: all the tokens that must see each other.
        self.step_rows = _GEMMA3_TOKENS if self.exists and architecture == "gemma3" else 0
        if given is not None:
            self.require()

    def require(self) -> tuple[Checkpoint, Projector]:
        """The checkpoint that holds the tower, and the tower with its tensors checked."""
        if not self.exists:
            raise UnsupportedModelError(
                f"{self._source.name} (a {self._kind!s:.40}) takes no pictures. pyengine runs the "
                "vision half of SmolVLM, Gemma 3, Qwen3-VL and Qwen3.5. A GGUF of those needs its "
                "mmproj file, beside it or as projector= (--projector)."
            )
        if self._found is None:
            from pyengine.vision.projector import describe_projector

            self._refuse_adapted_tower()
            with ExitStack() as opened:
                holder = self._open(opened)
                self._found = holder, describe_projector(holder, self._network)
                self.push(opened.pop_all())
        return self._found

    def _open(self, opened: ExitStack) -> Checkpoint:
        if self._given is not None:
            return opened.enter_context(open_checkpoint(self._given))
        if self._is_inside or self._source.projector is None:
            return self._source
        return opened.enter_context(open_checkpoint(self._source.projector()))

    def _refuse_adapted_tower(self) -> None:
        if (lora := self._lora) is not None:
            with open_adapter(lora[0] if isinstance(lora, tuple) else lora) as adapter:
                if any(map(is_tower_tensor, adapter.tensors)):
                    raise UnsupportedModelError(
                        "The adapter also changes the vision half, to which pyengine applies none. "
                        "For pictures, merge it with PEFT first."
                    )
