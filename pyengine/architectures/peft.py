"""What a PEFT folder does to a model: LoRA with its variants, and modules saved whole."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pyengine.architectures.layers.embeddings import HEAD, TOKEN_TABLE
from pyengine.architectures.layers.experts import COUNT, with_experts_apart
from pyengine.architectures.network import Network
from pyengine.architectures.scope import LowRank
from pyengine.architectures.settings import Settings, unsupported
from pyengine.architectures.tensors import reordered
from pyengine.architectures.translation import is_irrelevant
from pyengine.checkpoints import Checkpoint, Tensor
from pyengine.errors import ModelFileError
from pyengine.native.graph import Floats

# A tensor's module, and which part of that module's adapter it is.
PART = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\."
    r"(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
# PEFT's wrappers, which show in the names of what they hold.
WRAPPERS = re.compile(
    r"\.(base_layer|token_adapter|(modules_to_save|ln_tuning_layers)(\.default)?)(?=\.|$)"
)
REFUSED: Mapping[str, list[object]] = {
    "peft_type": ["LORA", "TRAINABLE_TOKENS", "LN_TUNING"],
    # The others, such as LoftQ, changed the base weights in a way that cannot be repeated.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "mica", "pissa", "olora"],
    "alora_invocation_tokens": [],
    "layer_replication": [],
}
# PEFT's variants of LoRA are switched on by keys of this form.
VARIANT = re.compile(r"use_\w+|\w+_config")
KNOWN_VARIANTS = ("use_dora", "use_rslora", "eva_config", "megatron_config")
# A pattern comes from an untrusted file, and these could take for ever to match.
SLOW_PATTERN = re.compile(r"\)[*+{]|([*+?{|].*){9}")


class Changes(NamedTuple):
    """An adapter at full strength, under GGUF's names."""

    low_rank: dict[str, LowRank]
    whole: dict[str, Tensor]  # these replace the model's, or add a bias that it lacks
    faults: list[str]  # what does not fit the model


def read_peft(adapter: Checkpoint, network: Network) -> Changes:
    """The changes have the hub's order of rows."""
    config = Settings(adapter.read_json("adapter_config.json"))
    if not config.values:
        raise ModelFileError(f"{adapter.name} is no LoRA adapter: it has no adapter_config.json.")
    config.refuse(REFUSED)
    variants = {key for key in config.values if VARIANT.fullmatch(key)}.difference(KNOWN_VARIANTS)
    config.refuse(dict.fromkeys(sorted(variants), (False, {})))

    reader = _Reader(config, network)
    modules: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, tensor in adapter.tensors.items():
        if is_irrelevant(name) or ".original_module." in name:
            continue
        if found := PART.fullmatch(name):
            modules[found["module"]][found["part"] + (found["bias"] or "")] = tensor.floats()
        else:
            reader.replace_tensor(name, tensor)
    reader.tie_saved_table()
    for module, parts in modules.items():
        reader.adapt(module, parts)
    return reader.changes


class _Reader:
    def __init__(self, config: Settings, network: Network) -> None:
        self.config = config
        self.network = network
        self.changes = Changes({}, {}, [])
        self.is_tied = network.has_head and HEAD not in network.tensors
        self.tensors = with_experts_apart(network.tensors)
        if self.is_tied:
            self.tensors[HEAD] = self.tensors[TOKEN_TABLE]

    def replace_tensor(self, hub_name: str, tensor: Tensor) -> None:
        name = self._gguf_name(hub_name)
        if name is None or not tensor.shape:
            self.changes.faults.append(f"{hub_name} is none of the model's tensors")
            return
        tensor = self.network.family.model_types[0].imported(tensor.renamed(name))
        for own_name, own in with_experts_apart({name: tensor}).items():
            # Added tokens give the tables more rows.
            axes = slice(1, None) if own_name in (TOKEN_TABLE, HEAD) else slice(None)
            if own_name in self.tensors and self.tensors[own_name].shape[axes] == own.shape[axes]:
                self.changes.whole[own_name] = own
            else:
                self.changes.faults.append(f"{hub_name} of shape {tensor.shape} fits no tensor")

    def tie_saved_table(self) -> None:
        """A tied head follows saved embeddings, unless they were trained as a separate copy."""
        whole = self.changes.whole
        if not self.is_tied or TOKEN_TABLE not in whole:
            return
        copied = re.search("embed_tokens|wte", str(self.config.get("modules_to_save")))
        if not copied or self.config.flag("ensure_weight_tying", False):
            whole.setdefault(HEAD, whole[TOKEN_TABLE].renamed(HEAD))

    def adapt(self, module: str, parts: Mapping[str, Floats]) -> None:
        module = WRAPPERS.sub("", module)
        name = self._gguf_name(f"{module}.weight")
        try:
            if module.endswith(".experts"):
                self._adapt_fused_experts(module, parts["lora_A"], parts["lora_B"])
            elif name not in self.tensors:
                self.changes.faults.append(f"{module} is none of the model's projections")
            elif "trainable_tokens_delta" in parts:
                self._replace_rows(module, name, parts["trainable_tokens_delta"])
            elif "lora_embedding_A" in parts:
                factors = parts["lora_embedding_B"].T, parts["lora_embedding_A"].T
                self._adapt_matrix(module, name, *factors, parts, output_axis=1)
            else:
                self._adapt_matrix(module, name, parts["lora_A"], parts["lora_B"], parts)
        except KeyError as missing:
            self.changes.faults.append(f"{module} has no {missing}")
        except ValueError:  # NumPy's, or ours
            shapes = {part: values.shape for part, values in parts.items()}
            own = f" is {self.tensors[name].shape}," if name in self.tensors else ""
            self.changes.faults.append(f"{module}.weight{own} has the factors {shapes}")

    def _adapt_matrix(
        self,
        module: str,
        name: str,
        down: Floats,
        up: Floats,
        parts: Mapping[str, Floats],
        output_axis: int = 0,
    ) -> None:
        require_factors(self._current(name), down, up)
        scaling = self._scaling(module, rank=len(down))
        up = up * scaling
        if output_axis == 0 and (start := self._removed_start(name, len(down), scaling)):
            down = np.vstack([down, start[0]])
            up = np.hstack([up, -start[1]])
        gain = None
        if "lora_magnitude_vector" in parts:  # DoRA: each output's weights get a learned length
            adapted = self._current(name).floats() + up @ down
            lengths = np.linalg.norm(adapted, axis=1 - output_axis, keepdims=True)
            gain = parts["lora_magnitude_vector"].reshape(lengths.shape) / lengths
        self.changes.low_rank[name] = LowRank(down, up, gain)
        if "lora_B.bias" in parts:
            bias_name = name.removesuffix("weight") + "bias"
            bias = parts["lora_B.bias"].reshape(len(up)) * scaling
            if bias_name in self.tensors:
                bias += self._current(bias_name).floats()
            self.changes.whole[bias_name] = Tensor.from_array(bias_name, bias)

    def _removed_start(
        self, name: str, rank: int, scaling: np.float32
    ) -> tuple[Floats, Floats] | None:
        """PiSSA and OLoRA start as a part of the base weights, which they take out of them."""
        start = self.config.get("init_lora_weights")
        if start == "pissa":
            left, values, right = np.linalg.svd(self._current(name).floats(), full_matrices=False)
            return right[:rank], left[:, :rank] * values[:rank]
        if start == "olora":
            weights = self._current(name).floats()
            basis, _ = np.linalg.qr(weights[:, :rank])
            return basis.T @ weights, basis * scaling
        return None

    def _adapt_fused_experts(self, module: str, down: Floats, up: Floats) -> None:
        """The names of the factors do not say which of the two stacks they adapt; shapes do."""
        version = re.findall(r"\d{1,9}", str(self.config.get("peft_version")))
        if [*map(int, version)] < [0, 19]:  # these held a stack's axes the other way round
            raise unsupported(
                "adapter's peft_version",
                self.config.get("peft_version"),
                ["0.19 and later, for experts"],
            )
        if down.ndim != 2 or up.ndim != 2:
            raise ValueError
        count = self.network.model.settings.count(COUNT, 1)
        downs = down.reshape(count, -1, down.shape[-1])
        ups = up.reshape(len(up), -1, count).transpose(2, 0, 1)
        block = (self._gguf_name(f"{module}.down_proj") or "").removesuffix("down_exps.weight")
        is_down = self.tensors[f"{block}down.0.weight"].shape == (len(up), down.shape[-1])
        roles = ["down"] if is_down else ["gate", "up"]
        scaling = self._scaling(f"{module}.{'_'.join(roles)}_proj", rank=downs.shape[1])
        for expert in range(count):
            for role, rows in zip(roles, np.split(ups[expert], len(roles)), strict=True):
                name = f"{block}{role}.{expert}.weight"
                require_factors(self.tensors[name], downs[expert], rows)
                self.changes.low_rank[name] = LowRank(downs[expert], rows * scaling)

    def _replace_rows(self, module: str, name: str, rows: Floats) -> None:
        """Trained tokens, as a low-rank change, so that their table can stay in its file."""
        table = self._current(name)
        known = range(table.shape[0])
        tokens = self._trained_tokens(module)
        in_table = all(type(token) is int and token in known for token in tokens)
        if not in_table or rows.shape[:-1] != (len(tokens),):
            raise ValueError
        difference = rows - np.stack([table[token].floats() for token in tokens])
        one_hot = np.zeros((len(known), len(tokens)), np.float32)
        one_hot[tokens, range(len(tokens))] = 1
        require_factors(table, difference, one_hot)
        self.changes.low_rank[name] = LowRank(difference, one_hot)
        if name == TOKEN_TABLE and self.is_tied:
            self.changes.low_rank.setdefault(HEAD, self.changes.low_rank[name])

    def _trained_tokens(self, module: str) -> list[int]:
        stated = self.config.get("trainable_token_indices", self.config.get("token_indices"))
        if isinstance(stated, dict) and stated:  # by the ends of the modules' names
            own = [tokens for ending, tokens in stated.items() if module.endswith(ending)]
            stated = (own or [*stated.values()])[0]  # a tied head has the embeddings' tokens
        return stated if isinstance(stated, list) else []

    def _scaling(self, module: str, rank: int) -> np.float32:
        alpha = self.config.number("lora_alpha", 8)
        patterns = Settings(self.config.section("alpha_pattern"))
        for pattern in patterns.values:
            if _names_module(pattern, module):
                alpha = patterns.number(pattern)
                break
        return np.float32(alpha / (rank**0.5 if self.config.flag("use_rslora", False) else rank))

    def _current(self, name: str) -> Tensor:
        """What the adapter saved whole, or else the model's tensor in the hub's order."""
        if name in self.changes.whole:
            return self.changes.whole[name]
        order = None if self.network.hub_order else self.network.gguf_order(name)
        return reordered(self.tensors[name], order and order.inverse())

    def _gguf_name(self, hub_name: str) -> str | None:
        bare = WRAPPERS.sub("", hub_name)
        names = (each.gguf_name(bare) for each in self.network.family.model_types)
        return next(filter(None, names), None)


def require_factors(matrix: Tensor, down: Floats, up: Floats) -> None:
    """Raises ValueError unless up @ down has the shape of `matrix`."""
    rank = len(down) if down.ndim == 2 and len(matrix.shape) == 2 else 0
    if not rank or (up.shape, down.shape) != ((matrix.shape[0], rank), (rank, matrix.shape[1])):
        raise ValueError


def _names_module(pattern: str, module: str) -> bool:
    """Whether a regular expression matches the last parts of a module's name."""
    try:
        if not SLOW_PATTERN.search(pattern):
            return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module) is not None
    except re.error:
        pass
    raise unsupported("alpha_pattern", pattern, ["names of modules", "simple regular expressions"])
