"""Counters in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Iterator

import pyengine

_FAMILIES = {
    "requests_total": ("counter", "POST requests; status 499 is a client that left."),
    "queue_size": ("gauge", "Replies and other requests under way or waiting."),
    "model_loads_total": ("counter", "Times that a model was loaded for a request."),
    "prompt_tokens_total": ("counter", "Tokens in the prompts of finished replies."),
    "cached_tokens_total": ("counter", "Prompt tokens that came from the cache."),
    "completion_tokens_total": ("counter", "Tokens in finished replies."),
    "decode_seconds_total": ("counter", "Time that finished replies took after their first token."),
    "first_token_seconds": ("summary", "Time until the first token of a reply."),
}


class Metrics:
    def __init__(self) -> None:
        self._samples = defaultdict[str, float](float)

    def count_request(self, path: str, status: int) -> None:
        self._samples[f'requests_total{{path="{path}",status="{status}"}}'] += 1

    def count_reply(self, reply: pyengine.Reply) -> None:
        self._samples["prompt_tokens_total"] += reply.usage.prompt_tokens
        self._samples["cached_tokens_total"] += reply.usage.cached_tokens
        self._samples["completion_tokens_total"] += reply.usage.completion_tokens
        self._samples["decode_seconds_total"] += reply.timings.decode_seconds
        self._samples["first_token_seconds_sum"] += reply.timings.first_token_seconds
        self._samples["first_token_seconds_count"] += 1

    def lines(self, queue_size: int, loads: int) -> Iterator[str]:
        samples = self._samples | {"queue_size": queue_size, "model_loads_total": loads}
        for family, (kind, summary) in _FAMILIES.items():
            yield f"# HELP pyengine_{family} {summary}\n# TYPE pyengine_{family} {kind}\n"
            for name, value in samples.items():
                if name.startswith(family):
                    yield f"pyengine_{name} {value}\n"
