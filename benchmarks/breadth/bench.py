"""The model in each engine and each container, made when a case first asks for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import pyengine
from benchmarks.engines import in_new_process, open_peer

CONTEXT = 1024
LORA_RANK = 16


def _repickle(source: Path, out: Path) -> None:
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(source), out)


@dataclass
class Bench:
    """Each engine's process has its own. They share the files in `folder`."""

    path: Path
    folder: Path
    threads: int

    def load(self, path: Path | None = None, **settings: Any) -> pyengine.Model:
        settings |= {"threads": self.threads, "context_length": CONTEXT}
        return pyengine.load(path or self.path, **settings)

    def load_llama(self, path: Path | None = None, **settings: Any) -> Any:
        return open_peer(path or self.path, self.threads, n_ctx=CONTEXT, **settings)

    def load_torch(self, dtype: str) -> Any:
        import transformers

        self.torch.set_grad_enabled(False)
        return transformers.AutoModelForCausalLM.from_pretrained(self.hub, dtype=dtype)

    def load_hub_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self.hub, model_max_length=10**9)

    @cached_property
    def torch(self) -> Any:
        import torch

        torch.set_num_threads(self.threads)
        return torch

    @cached_property
    def model(self) -> pyengine.Model:
        return self.load()

    @cached_property
    def llama(self) -> Any:
        return self.load_llama()

    @cached_property
    def llama_with_logits(self) -> Any:
        return self.load_llama(logits_all=True)

    @cached_property
    def llama_for_embeddings(self) -> Any:
        return self.load_llama(embedding=True, pooling_type=1)  # the mean

    @cached_property
    def torch_model(self) -> Any:
        return self.load_torch("float32")

    @cached_property
    def hub_model(self) -> pyengine.Model:
        return self.load(self.hub)

    @cached_property
    def torch_model_as_stored(self) -> Any:
        return self.load_torch("auto")

    @cached_property
    def hub_tokenizer(self) -> Any:
        return self.load_hub_tokenizer()

    @property
    def hub(self) -> Path:
        return self.safetensors.parent

    @property
    def safetensors(self) -> Path:
        return self.converted("BF16", "hub/model.safetensors")

    @property
    def pickled(self) -> Path:
        """Written in a process of its own, which keeps torch out of pyengine's."""
        return self._file("model.pt", partial(in_new_process, _repickle, self.safetensors))

    def converted(self, kind: str, name: str = "") -> Path:
        def write(out: Path) -> None:
            pyengine.convert(self.path, out, quantize=kind, threads=self.threads)

        return self._file(name or f"{kind}.gguf", write)

    @property
    def adapter(self) -> Path:
        """A random LoRA for every matrix of the layers."""
        return self._file("adapter.gguf", self._write_adapter)

    def _write_adapter(self, out: Path) -> None:
        import gguf

        random = np.random.default_rng(0)
        with pyengine.open_checkpoint(self.path) as base:
            writer = gguf.GGUFWriter(out, base.metadata["general.architecture"])
            shapes = {name: tensor.shape for name, tensor in base.tensors.items()}
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", LORA_RANK)
        for name, shape in shapes.items():
            if name.startswith("blk.") and len(shape) == 2:
                for part, size in ("a", (LORA_RANK, shape[1])), ("b", (shape[0], LORA_RANK)):
                    values = random.normal(0, 0.01, size).astype(np.float32)
                    writer.add_tensor(f"{name}.lora_{part}", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _file(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write(path)
        return path
