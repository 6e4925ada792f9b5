"""A model's vision half in another type, and as the contents of llama.cpp's mmproj file."""

from contextlib import closing
from dataclasses import replace

from pyengine.checkpoints import DTYPES, Tensor
from pyengine.checkpoints.gguf_writer import ALIGNMENT, gguf_header
from pyengine.conversion.encoding import Recoding, collected, encoded_slabs
from pyengine.conversion.output import Layout
from pyengine.conversion.recipes import Recipe
from pyengine.conversion.to_gguf import kept_type
from pyengine.vision.projector import PREFIX, Projector

# llama.cpp transposes Gemma 3's projection, which it can do only to floats.
TRANSPOSED = "mm.input_projection.weight"
FLOAT_KEYS = ("image_mean", "image_std")


def mmproj_layout(projector: Projector, name: str, recipe: Recipe | None) -> Layout:
    recodings = [Recoding(each, _type_of(each, recipe)) for each in projector.tensors.values()]
    keys = {key: projector.settings.get(key) for key in projector.keys}
    for key in FLOAT_KEYS:
        keys[key] = list(map(float, projector.settings.get(key)))
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": name,
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector.family.projector_type,
        "clip.use_gelu": True,
        **{PREFIX + key: value for key, value in keys.items()},
    }
    tensors = [recoding.result for recoding in recodings]
    return Layout(gguf_header(metadata, tensors), recodings, ALIGNMENT, {})


def quantized_projector(projector: Projector, recipe: Recipe, threads: int | None) -> Projector:
    """With its matrices as `convert` would store them. Without `threads`, none is computed yet."""
    wanted = (Recoding(each, _type_of(each, recipe)) for each in projector.tensors.values())
    recodings = [each for each in wanted if each.dtype not in ("F32", each.source.dtype)]
    tensors = [recoding.result for recoding in recodings]
    if threads:
        with closing(encoded_slabs(recodings, threads)) as slabs:
            tensors = [collected(tensor, slabs) for tensor in tensors]
    return replace(projector, tensors={**projector.tensors, **{t.name: t for t in tensors}})


def _type_of(tensor: Tensor, recipe: Recipe | None) -> str:
    """A tower is small and delicate, so it gets no fewer than 8 bits."""
    if len(tensor.shape) != 2 or "position_embd" in tensor.name:
        return "F32"
    if tensor.name == TRANSPOSED:
        return "F32" if tensor.dtype == "F32" and not recipe else "F16"
    if recipe is None:
        return kept_type(tensor)
    if DTYPES[recipe.base].block_values == 1:
        return recipe.base
    return "F16" if tensor.shape[1] % DTYPES["Q8_0"].block_values else "Q8_0"
