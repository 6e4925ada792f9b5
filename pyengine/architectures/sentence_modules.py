"""What sentence-transformers saves beside a model, as GGUF's keys and tensors."""

import json
from pathlib import Path
from typing import Any

from pyengine.architectures import usage
from pyengine.architectures.layers.pooled import DENSE_ACTIVATIONS, DENSE_LAYERS
from pyengine.architectures.settings import MAX_POSITIONS, Settings, unsupported
from pyengine.architectures.translation import Keys
from pyengine.checkpoints import Checkpoint, Tensor, open_checkpoint
from pyengine.checkpoints.files import parsing
from pyengine.errors import ModelFileError

# Its old flags and its new names.
POOLINGS = {
    **dict.fromkeys(["mean", "mean_tokens"], usage.MEAN),
    **dict.fromkeys(["cls", "cls_token"], usage.FIRST),
    "lasttoken": usage.LAST,
}
# Every vector is normalized in the end, and a judge's score is read from its logits.
IMPLIED_MODULES = ("Transformer", "Dropout", "LogitScore")
SUPPORTED_MODULES = ["Pooling, up to two Dense and Normalize, in that order"]
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def read_modules(checkpoint: Checkpoint) -> tuple[Keys, dict[str, Tensor]]:
    """The keys have no prefix. A folder without these files gives nothing."""
    modules = [each for each in _listed(checkpoint) if each[0] not in IMPLIED_MODULES]
    kinds = [kind for kind, _ in modules]
    if not modules:
        return {}, {}
    stages = kinds[:-1] if kinds[-1] == "Normalize" else kinds
    if not stages or stages != ["Pooling", *["Dense"] * len(DENSE_LAYERS)][: len(stages)]:
        raise unsupported("list of modules", ", ".join(kinds), SUPPORTED_MODULES)
    pooling, *dense_layers = (folder for _, folder in modules[: len(stages)])
    keys = _pooling(checkpoint, pooling) | _prompts(checkpoint)
    tensors: dict[str, Tensor] = {}
    for name, folder in zip(DENSE_LAYERS, dense_layers, strict=False):
        keys |= _dense_keys(_config(checkpoint, folder), name)
        tensors |= _dense_tensors(checkpoint, folder, name)
    return keys, tensors


def usual_length(checkpoint: Checkpoint) -> int | None:
    """The tokens that an encoder was tuned for, which may be fewer than it has positions."""
    stated = Settings(checkpoint.read_json("sentence_bert_config.json"))
    length = stated.count("max_seq_length", 0, most=MAX_POSITIONS)
    fallback = length or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    return fallback if type(fallback) is int and 0 < fallback <= MAX_POSITIONS else None


def _listed(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    if (listing := checkpoint.read_file("modules.json")) is None:
        usual = [("Pooling", "1_Pooling"), ("Dense", "2_Dense"), ("Dense", "3_Dense")]
        return [each for each in usual if checkpoint.read_json(f"{each[1]}/config.json")]
    with parsing(f"modules.json of {checkpoint.name}"):
        return [
            (each["type"].rpartition(".")[2], str(each["path"])) for each in json.loads(listing)
        ]


def _config(checkpoint: Checkpoint, folder: str) -> Settings:
    if not (config := checkpoint.read_json(f"{folder}/config.json")):
        raise ModelFileError(f"{checkpoint.name} is incomplete: it lacks {folder}/config.json.")
    return Settings(config)


def _pooling(checkpoint: Checkpoint, folder: str) -> Keys:
    config = _config(checkpoint, folder)
    modes = [
        value if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in config.values.items()
        if key.startswith("pooling_mode") and value
    ]
    pooling = Settings({"pooling": " and ".join(map(str, modes))})
    keys: Keys = {usage.POOLING: pooling.choice("pooling", POOLINGS)}
    if not config.flag("include_prompt", True):
        keys[usage.POOLS_PROMPT] = False
    if checkpoint.read_json("sentence_bert_config.json").get("do_lower_case"):
        keys[usage.LOWERCASE] = True
    return keys


def _prompts(checkpoint: Checkpoint) -> Keys:
    config = Settings(checkpoint.read_json("config_sentence_transformers.json"))
    prompts = config.section("prompts")
    return {
        usage.PROMPT_NAMES: list(prompts) or None,
        usage.PROMPTS: [text or "" for text in prompts.values()] or None,
        usage.DEFAULT_PROMPT: config.get("default_prompt_name"),
    }


def _dense_keys(config: Settings, name: str) -> dict[str, Any]:
    config.refuse({"use_residual": [False], "module_input_name": ["sentence_embedding"]})
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2].lower()
    if activation not in DENSE_ACTIVATIONS:
        raise unsupported("dense layer's activation", activation, DENSE_ACTIVATIONS)
    return {
        f"{name}_feat_in": config.count("in_features"),
        f"{name}_feat_out": config.count("out_features"),
        f"{name}_activation": activation,
    }


def _dense_tensors(checkpoint: Checkpoint, folder: str, name: str) -> dict[str, Tensor]:
    """Copied into memory, since a companion comes as bytes."""
    from tempfile import TemporaryDirectory

    files = (checkpoint.read_file(f"{folder}/{file}") for file in DENSE_WEIGHTS)
    if not (content := next(filter(None, files), None)):
        raise ModelFileError(f"{checkpoint.name} is incomplete: it lacks the weights of {folder}.")
    with TemporaryDirectory() as directory:
        path = Path(directory, Path(folder).name)
        path.write_bytes(content)
        with open_checkpoint(path) as dense:
            arrays = {key: tensor.floats().copy() for key, tensor in dense.tensors.items()}
    if "linear.weight" not in arrays:
        raise ModelFileError(f"{folder} of {checkpoint.name} has no tensor linear.weight.")
    tensors = (Tensor.from_array(key.replace("linear", name), each) for key, each in arrays.items())
    return {tensor.name: tensor for tensor in tensors}
