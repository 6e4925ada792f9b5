"""NVIDIA's NeMo archives, and the Megatron checkpoints inside them."""

NEMO_CONFIGS = ("model_config.yaml", "context/model.yaml")  # NeMo 1 and 2
