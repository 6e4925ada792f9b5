"""What is known of a model before it runs."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of memory for one sequence that fills the context."""

    weights: int  # those that get read; mapped from the file where possible, and then shared
    state: int  # keys, values and recurrent state; committed as the sequence grows
    scratch: int  # the activations and logits of a step
    overhead: int  # Python, its libraries and the tokenizer
    total: int


@dataclass(frozen=True)
class StageInfo:
    """One rank's part of a model that is split over several."""

    host: str
    layers: list[int]
    memory: MemoryEstimate


@dataclass(frozen=True)
class ModelInfo:
    """Plain data: `dataclasses.asdict` makes it ready for JSON."""

    name: str
    architecture: str
    container: str
    parameters: int
    layers: int
    width: int
    vocabulary_size: int
    context_length: int
    max_context_length: int
    tensor_types: dict[str, int]  # how many tensors have each type
    kv_type: str
    memory: MemoryEstimate
    target: str  # the instruction set in use
    threads: int
    assumed: list[str]  # hyperparameters that the file lacks, for which defaults stand in
    notes: list[str]  # what the user should know, such as a build without OpenMP
    kind: str = "chat"  # what it is for: "chat", "embedder" or "reranker"
    memory_budget: int = 0  # bytes: memory_limit, or else what the device can spare
    fitting_context: int = 0  # the tokens that fit the budget beside the weights
    fits: bool = True  # whether those are the chosen context, or else at least 256
    vision: bool = False  # whether chats may hold pictures
    stages: list[StageInfo] = field(default_factory=list)  # by rank, if the model is split


@dataclass(frozen=True)
class PhaseProfile:
    """One phase of the forward pass, over all the steps since the last profile."""

    name: str
    seconds: float
    weight_bytes: int  # what one token reads
    multiplies: int  # multiply-adds with weights, for one token
    prompt_multiplies: int  # the same for a token that needs no logits
