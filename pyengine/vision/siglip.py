"""How the hub spells SigLIP, the tower of SmolVLM and Gemma 3."""

from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys

TANH_GELU = {"hidden_act": ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"]}
DEFAULTS = {"num_hidden_layers": 12, "intermediate_size": 3072, "image_size": 224}
NAMES = {
    r"^(vision_(tower|model)\.)+(embeddings\.)?": "v.",
    r"^v\.head\..*": "",  # pools for contrastive training
    r"encoder\.layers": "blk",
    "_embedding": "_embd",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    "attn_output": "attn_out",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
}


def hub_keys(config: Settings, defaults: Keys) -> Keys:
    tower = Settings(config.section("vision_config"), defaults=DEFAULTS | defaults)
    tower.refuse(TANH_GELU)
    return {
        "block_count": tower.count("num_hidden_layers"),
        "embedding_length": tower.count("hidden_size"),
        "feed_forward_length": tower.count("intermediate_size"),
        "attention.head_count": tower.count("num_attention_heads"),
        "attention.layer_norm_epsilon": tower.number("layer_norm_eps", 1e-6),
        "image_size": tower.count("image_size"),
        "patch_size": tower.count("patch_size"),
    }
