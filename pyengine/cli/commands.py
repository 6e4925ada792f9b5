"""The subcommands, and what each one's --help shows first."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    examples: tuple[str, ...]
    common_flags: str  # the others are left to --help-all


COMMANDS = {
    "run": Command(
        "answer one prompt",
        ('run "Why is the sky blue?"', 'run -m model.gguf "Sum this up." < notes.txt'),
        "--model --system --raw --quiet --max-tokens --temperature --schema --memory-limit",
    ),
    "chat": Command(
        "talk with a model in the terminal",
        ('chat -m HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M --system "Be brief."',),
        "--model --system --max-tokens --temperature --context-length --memory-limit --threads",
    ),
    "serve": Command(
        "serve models through OpenAI's and Ollama's APIs, with a chat page",
        ("serve -m model.gguf --port 8000", "serve -m talk=chat.gguf -m find=embedder.gguf"),
        "--model --host --port --api-key --name --context-length --memory-limit --threads",
    ),
    "embed": Command(
        "turn lines of text into vectors, for search",
        ("embed passages.txt --out vectors.npy",),
        "--model --out --prompt-name --dimensions --truncate --threads",
    ),
    "pull": Command(
        "fetch a model from the hub, or bring it up to date",
        ("pull HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",),
        "--file --revision --memory-limit",
    ),
    "list": Command("list the models that have been fetched or converted", ("list",), "--json"),
    "rm": Command(
        "delete a model that has been fetched or converted",
        ("rm HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",),
        "--yes --dry-run --keep-copies",
    ),
    "info": Command(
        "describe a model, and say whether it fits, without fetching or loading it",
        ("info HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M --memory-limit 2GB",),
        "--json --file --memory-limit --context-length --kv-type --quantize",
    ),
    "bench": Command(
        "measure prefill and decode speed",
        ("bench -m model.gguf",),
        "--model --prompt-tokens --reply-tokens --repeats --profile --threads",
    ),
    "convert": Command(
        "write any model as GGUF, quantized if you like",
        ("convert my-model/ small.gguf --quantize Q4_K_M",),
        "--quantize --lora --force --threads",
    ),
    "perplexity": Command(
        "score a text, or compare two models on it",
        ("perplexity -m small.gguf text.txt --against original.gguf",),
        "--model --against --window --threads",
    ),
}
