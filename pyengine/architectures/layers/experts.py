"""A mixture of experts: for each token, a router picks a few of many feed-forward networks."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from pyengine.architectures.layers.feed_forward import activate, gated_feed_forward
from pyengine.architectures.scope import LowRank, Scope, factor
from pyengine.architectures.tensors import computed
from pyengine.architectures.translation import Translation
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Floats, Value

MAX_EXPERTS = 1024
COUNT = "expert_count"
CHOSEN = "expert_used_count"
WIDTH = "expert_feed_forward_length"
SHARED_WIDTH = "expert_shared_feed_forward_length"
RENORMALIZE = "expert_weights_norm"
ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_)([a-z]+)\.(\d+)\.weight")
ALL_EXPERTS = re.compile(r"(blk\.\d+\.ffn_)(\w+)_exps\.weight")


def route(x: Value, scope: Scope, scales: Floats | None = None) -> ops.Routing:
    """Choose experts by the softmax of their scores. `scales` holds a factor for each expert."""
    settings = scope.settings
    count = settings.count(COUNT, most=MAX_EXPERTS)
    scores = scope.linear(x, "ffn_gate_inp", count)
    chosen = settings.count(CHOSEN, most=count)
    return ops.route(scores, chosen, renormalize=settings.flag(RENORMALIZE, True), scales=scales)


def mixture(x: Value, scope: Scope, routing: ops.Routing, width_key: str = WIDTH) -> Value:
    """The weighted sum of the chosen experts, each a gated feed-forward network."""
    width = scope.count(width_key)

    def linear(inputs: Value, role: str, rows: int, columns: int) -> Value:
        matrices = _matrices(scope, role, routing.experts, rows, columns)
        y = ops.expert_linear(inputs, matrices, routing)
        if not (changes := _changes(scope, role, routing.experts)):
            return y
        narrow = ops.expert_linear(inputs, [factor(role, each.down) for each in changes], routing)
        return y + ops.expert_linear(narrow, [factor(role, each.up) for each in changes], routing)

    gate = linear(x, "gate", width, x.width)
    up = linear(x, "up", width, x.width)
    return ops.mix(linear(activate(gate, scope) * up, "down", x.width, width), routing)


def shared_expert(x: Value, scope: Scope) -> Value:
    """An expert that is always chosen, with a weight that a gate of its own sets."""
    weight = ops.activate(scope.linear(x, "ffn_gate_inp_shexp", 1), "sigmoid")
    return gated_feed_forward(x, scope, SHARED_WIDTH, "_shexp") * weight


def _matrices(scope: Scope, role: str, count: int, rows: int, columns: int) -> list[Tensor]:
    """Each expert's matrix, whether the file holds them apart, stacked, or fused as well."""
    if scope.has(f"ffn_{role}.0.weight"):
        return [scope.tensor(f"ffn_{role}.{i}.weight", rows, columns) for i in range(count)]
    if role != "down" and scope.has("ffn_gate_up_exps.weight"):
        fused = scope.tensor("ffn_gate_up_exps.weight", count, 2 * rows, columns)
        half = slice(0, rows) if role == "gate" else slice(rows, 2 * rows)
        return [fused[i][half] for i in range(count)]
    stack = scope.tensor(f"ffn_{role}_exps.weight", count, rows, columns)
    return [stack[i] for i in range(count)]


def _changes(scope: Scope, role: str, count: int) -> list[LowRank]:
    """An adapter's changes to all the experts' matrices, padded with zeros to one rank, or none."""
    adapter = scope.ledger.adapter
    names = [f"{scope.prefix}ffn_{role}.{i}.weight" for i in range(count if adapter else 0)]
    # No operation applies DoRA's gain by expert. Left untaken, such a change is refused.
    taken = [name for name in names if name in adapter and adapter[name].gain is None]
    if not taken:
        return []
    rank = max(len(adapter[name].down) for name in taken)
    nothing = LowRank(adapter[taken[0]].down[:0], adapter[taken[0]].up[:, :0])
    changes = []
    for name in names:
        down, up, _ = (name in taken and scope.ledger.change(name)) or nothing
        extra = (0, rank - len(down))
        changes.append(LowRank(np.pad(down, (extra, (0, 0))), np.pad(up, ((0, 0), extra))))
    return changes


def names(module: str) -> Translation:
    """The tensors of the experts in the hub's `module`, one by one or fused."""
    return Translation(
        block_names={
            f"{module}.0.gate_proj": "ffn_gate.0",
            f"{module}.0.up_proj": "ffn_up.0",
            f"{module}.0.down_proj": "ffn_down.0",
            f"{module}.gate_up_proj": "ffn_gate_up_exps.weight",
            f"{module}.down_proj": "ffn_down_exps.weight",
        }
    )


TRANSLATION = Translation(
    counts={"num_experts": COUNT, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": WIDTH},
    block_names={"mlp.gate": "ffn_gate_inp", **names("mlp.experts").block_names},
)
SHARED_EXPERT = Translation(
    counts={"shared_expert_intermediate_size": SHARED_WIDTH},
    block_names={
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
    },
)


def with_experts_apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace each stack of experts by views of its matrices."""
    result = {}
    for name, tensor in tensors.items():
        if not (match := ALL_EXPERTS.fullmatch(name)):
            result[name] = tensor
            continue
        roles = match[2].split("_")  # "gate_up" holds two matrices, one above the other
        rows = tensor.shape[1] // len(roles)
        for expert in range(tensor.shape[0]):
            for i, role in enumerate(roles):
                own = f"{match[1]}{role}.{expert}.weight"
                result[own] = tensor[expert][i * rows : (i + 1) * rows].renamed(own)
    return result


def with_experts_stacked(
    tensors: Mapping[str, Tensor], *, fused: bool = False
) -> dict[str, Tensor]:
    """Stack the experts' matrices. With `fused`, each one's gate and up lie in one stack."""
    result: dict[str, Tensor] = {}
    stacks: dict[str, dict[tuple[int, str], Tensor]] = {}
    for name, tensor in tensors.items():
        if match := ONE_EXPERT.fullmatch(name):
            block, role, expert = match.groups()
            name = f"{block}{'gate_up' if fused and role != 'down' else role}_exps.weight"
            stacks.setdefault(name, {})[int(expert), role] = tensor
        result[name] = tensor  # a stack takes the place of its first expert
    for name, parts in stacks.items():
        count = len({expert for expert, _ in parts})
        result[name] = _stacked(name, count, [parts[place] for place in sorted(parts)])
    return result


def _stacked(name: str, count: int, parts: Sequence[Tensor]) -> Tensor:
    rows, columns = parts[0].shape
    shape = (count, len(parts) // count * rows, columns)
    if len({part.dtype for part in parts}) > 1:
        return computed(name, shape, lambda: np.stack([part.floats() for part in parts]))
    return Tensor(name, parts[0].dtype, shape, lambda: np.stack([part.data for part in parts]))
