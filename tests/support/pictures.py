"""Tiny models that see, as the hub lays them out, and pictures to show them."""

import io
import json

import numpy as np
from PIL import Image, ImageDraw

from support.models import random_weights, tiny_config, write_safetensors, write_tokenizer

WIDTH = 64
INNER = 96
BLOCKS = 3
PATCH = 4
FIRST_MARKER = 288
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIGLIP = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 2,
    "patch_size": PATCH,
}
QWEN = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "depth": BLOCKS,
    "num_heads": 2,
    "patch_size": PATCH,
    "out_hidden_size": WIDTH,
    "num_position_embeddings": 36,
}
SEEING = ("smolvlm", "gemma3", "qwen3vl", "qwen35", "qwen35moe")


def tiny_seeing_model(name, folder, *, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    family = "llama" if name == "smolvlm" else name
    describe = {"smolvlm": _smolvlm, "gemma3": _gemma3}.get(name, _qwen)
    config, processor, markers, marker, text_root, shapes = describe(name)
    text = tiny_config(family, vocab_size=320, rope_scaling=None) | config.pop("text_config", {})
    weights = {
        tensor.replace("model.", text_root, 1): values
        for tensor, values in random_weights(family, text, seed).items()
    }
    random = np.random.default_rng(seed)
    for tensor, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        if len(shape) > 1:
            weights[tensor] = noise / np.float32(np.sqrt(noise[0].size))
        else:
            weights[tensor] = 0.25 * noise + (not tensor.endswith("bias"))
    write_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    (folder / "preprocessor_config.json").write_text(json.dumps(HALVES | processor))
    _write_tokenizer(folder, markers, marker)
    return folder


def _write_tokenizer(folder, markers, marker):
    write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = tokenizer["added_tokens"][0]
    for number, spelling in enumerate(markers, FIRST_MARKER):
        tokenizer["added_tokens"].append(special | {"id": number, "content": spelling})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = TEMPLATE.replace("MARKER", marker)
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _layers(root, **shapes):
    """A weight and a bias for each. Two underscores in a name stand for a dot."""
    return {
        f"{root}.{name.replace('__', '.')}.{kind}": size
        for name, shape in shapes.items()
        for kind, size in (("weight", shape), ("bias", shape[:1]))
    }


def _siglip(root, side):
    kernel = (WIDTH, 3, PATCH, PATCH)
    shapes = _layers(root, embeddings__patch_embedding=kernel, post_layernorm=(WIDTH,))
    shapes[f"{root}.embeddings.position_embedding.weight"] = ((side // PATCH) ** 2, WIDTH)
    for index in range(BLOCKS):
        shapes |= _layers(
            f"{root}.encoder.layers.{index}",
            layer_norm1=(WIDTH,),
            layer_norm2=(WIDTH,),
            mlp__fc1=(INNER, WIDTH),
            mlp__fc2=(WIDTH, INNER),
            **{f"self_attn__{role}_proj": (WIDTH, WIDTH) for role in ("q", "k", "v", "out")},
        )
    return shapes


def _smolvlm(name):
    config = {
        "model_type": "idefics3",
        "image_token_id": FIRST_MARKER,
        "scale_factor": 2,
        "vision_config": SIGLIP | {"image_size": 32},
    }
    processor = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    markers = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    markers += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    shapes = _siglip("model.vision_model", 32)
    shapes["model.connector.modality_projection.proj.weight"] = (WIDTH, 4 * WIDTH)
    return config, processor, markers, "<image>", "model.text_model.", shapes


def _gemma3(name):
    """A picture has 144 tokens, which is more than a step of text takes."""
    config = {
        "model_type": "gemma3",
        "image_token_index": FIRST_MARKER,
        "mm_tokens_per_image": 144,
        "text_config": {"sliding_window": 160},
        "vision_config": SIGLIP | {"image_size": 96, "vision_use_head": False},
    }
    markers = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
    shapes = _siglip("vision_tower.vision_model", 96)
    shapes["multi_modal_projector.mm_input_projection_weight"] = (WIDTH, WIDTH)
    shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (WIDTH,)
    processor = {"size": {"height": 96, "width": 96}}
    return config, processor, markers, "<start_of_image>", "language_model.model.", shapes


def _qwen(name):
    taps = [0, 2] if name == "qwen3vl" else []
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    rope["mrope_section"] = [8, 4, 4] if taps else [2, 1, 1]
    markers = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    ids = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
    config = {
        "model_type": {"qwen3vl": "qwen3_vl", "qwen35": "qwen3_5"}.get(name, "qwen3_5_moe"),
        **{key: number for number, key in enumerate(ids, FIRST_MARKER)},
        "text_config": {"rope_parameters": rope} | ({"num_hidden_layers": 3} if taps else {}),
        "vision_config": QWEN | {"deepstack_visual_indexes": taps},
    }
    processor = {"size": {"shortest_edge": 32**2, "longest_edge": 112**2}, "patch_size": PATCH}
    root = "model.visual"
    shapes = _layers(root, patch_embed__proj=(WIDTH, 3, 2, PATCH, PATCH))
    shapes[f"{root}.pos_embed.weight"] = (36, WIDTH)
    for index in range(BLOCKS):
        shapes |= _layers(
            f"{root}.blocks.{index}",
            norm1=(WIDTH,),
            norm2=(WIDTH,),
            attn__qkv=(3 * WIDTH, WIDTH),
            attn__proj=(WIDTH, WIDTH),
            mlp__linear_fc1=(INNER, WIDTH),
            mlp__linear_fc2=(WIDTH, INNER),
        )
    merger = {"linear_fc1": (4 * WIDTH, 4 * WIDTH), "linear_fc2": (WIDTH, 4 * WIDTH)}
    shapes |= _layers(f"{root}.merger", norm=(WIDTH,), **merger)
    for index in range(len(taps)):
        shapes |= _layers(f"{root}.deepstack_merger_list.{index}", norm=(4 * WIDTH,), **merger)
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return config, processor, markers, marker, "model.language_model.", shapes


def drawing(width=90, height=50, seed=0):
    """Smooth colours with some sharp shapes and letters on them."""
    random = np.random.default_rng(seed)
    colours = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
    image = colours.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    pen.ellipse((width // 8, height // 8, width // 2, height // 2), fill="red", outline="black")
    pen.text((width // 3, height // 2), f"STOP {seed}", "black", font_size=max(8, height // 6))
    return image


def encoded(image, file_format="PNG", **options):
    image.save(stream := io.BytesIO(), file_format, **options)
    return stream.getvalue()


def asking(*content, detail=None):
    """One message of the user's. Each item is text if it is a str, and else a picture."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each, "detail": detail}
        for each in content
    ]
    return [{"role": "user", "content": parts}]
