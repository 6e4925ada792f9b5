"""Which tokens of which requests make up a step."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from pyengine.native import Segment
from pyengine.native.plan import MOST_PACKED, PACKED_ROWS
from pyengine.runtime.insets import inset_around, with_insets
from pyengine.runtime.request import Request
from pyengine.runtime.runner import MOST_LOGIT_ROWS, Outputs
from pyengine.runtime.turns import Call, Entry

ROWS_BESIDE_STREAMS = 32  # of prefill, in a step that streams are waiting for
_SHORT_TEXT = 8  # tokens
_MOST_RESERVED_ROWS = MOST_LOGIT_ROWS // 2  # of logits, for prompts that end in the step


class StepContents(NamedTuple):
    segments: dict[Entry, Segment]
    outputs: Outputs
    decoding: bool  # none of the segments is a prompt's


class Batcher:
    """A stream is a request that has one token left to compute; any other has a prompt."""

    def __init__(self, rows: int, *, stateless: bool = False) -> None:
        """A `stateless` model is an encoder, which takes each text in one piece."""
        self.steps = 0
        self._stateless = stateless
        self._rows = rows
        self._last_steps: dict[Outputs, int] = {}
        self._prefill_steps: Counter[Outputs] = Counter()

    def next_batch(self, ready: list[Entry], *, streaming: bool) -> StepContents:
        """`streaming`: a reply waits for this step. OSError means a lack of memory."""
        self.steps += 1
        # A step gives one set of outputs, so the sets take turns.
        outputs = min((e.outputs for e in ready), key=lambda each: self._last_steps.get(each, 0))
        self._last_steps[outputs] = self.steps
        peers = [each for each in ready if each.outputs == outputs]
        if self._stateless:
            return StepContents(_packed(self._ordered(peers, outputs)), outputs, decoding=False)
        prompts = [each for each in peers if each.backlog > 1]
        most_decoding = min(MOST_LOGIT_ROWS, self._rows) - min(len(prompts), _MOST_RESERVED_ROWS)
        decoding = _in_turn([each for each in peers if each.backlog == 1], max(1, most_decoding))
        if prompts:
            counts = self._share_rows(decoding, self._ordered(prompts, outputs), streaming)
            segments = {entry: _prompt_segment(entry, count) for entry, count in counts.items()}
        else:
            segments = _decode_segments(decoding)
        for entry, segment in segments.items():
            entry.stepped_at = self.steps
            if entry.request.insets:
                segments[entry] = with_insets(segment, entry.request.insets)
        return StepContents(segments, outputs, not prompts)

    def _ordered(self, prompts: list[Entry], outputs: Outputs) -> list[Entry]:
        """The oldest go first in every other step, and in the rest the call with least to do."""
        self._prefill_steps[outputs] += 1
        if self._prefill_steps[outputs] % 2:
            return prompts
        backlogs: Counter[Call] = Counter()
        for entry in prompts:
            backlogs[entry.call] += entry.backlog
        return sorted(prompts, key=lambda each: (backlogs[each.call], each.backlog))

    def _share_rows(
        self, decoding: list[Entry], prompts: list[Entry], streaming: bool
    ) -> dict[Entry, int]:
        """How many tokens each request gets."""
        counts = dict.fromkeys(decoding, 1)
        room = self._rows - len(decoding)
        if streaming:
            room = min(room, ROWS_BESIDE_STREAMS)
        logits = prompts[0].request.output == "logits"
        output_room = MOST_LOGIT_ROWS - len(decoding) if logits else room
        for entry in prompts:
            request = entry.request
            start = entry.state.length
            end = min(len(request.tokens), start + room, request.next_wanted + output_room)
            if entry.state.layout.recurrent_bytes:  # it can be kept only between steps
                end = min([end, *(mark for mark in entry.marks if mark > start)])
            if block := inset_around(request.insets, end):
                if block.start <= start and entry is prompts[0]:  # it cannot wait for more room
                    count = block.end - start
                    return (counts if len(decoding) + count <= self._rows else {}) | {entry: count}
                end = block.start
            if end > start:
                counts[entry] = end - start
                room -= end - start
                output_room -= max(0, end - request.next_wanted)
        return counts


def _packed(entries: list[Entry]) -> dict[Entry, Segment]:
    """The first text, however long, and those that fit beside it."""
    segments: dict[Entry, Segment] = {}
    room = PACKED_ROWS
    for entry in entries:
        request = entry.request
        length = len(request.tokens)
        if not segments or (length <= room and len(segments) < MOST_PACKED):
            segments[entry] = _whole_segment(request)
            room -= length
    return segments


def _whole_segment(request: Request) -> Segment:
    """In int8, the first token's outliers drown its other values, and every token attends to it.

    So it is multiplied precisely, as is all of a text that is too short for errors to average out.
    """
    length = len(request.tokens)
    return Segment(
        request.tokens,
        position=0,
        wanted=length - request.next_wanted,
        token_types=request.token_types,
        precise=length if length <= _SHORT_TEXT else 1,
    )


def _in_turn(decoding: list[Entry], most: int) -> list[Entry]:
    """If not all fit: one of each call, then a second of each, always the longest waiting."""
    if len(decoding) <= most:
        return decoding
    places = {}
    taken: Counter[Call] = Counter()
    for entry in sorted(decoding, key=lambda each: each.stepped_at):
        places[entry] = taken[entry.call]
        taken[entry.call] += 1
    return sorted(places, key=places.__getitem__)[:most]


def _prompt_segment(entry: Entry, count: int) -> Segment:
    request = entry.request
    start = entry.state.length
    wanted = max(0, start + count - request.next_wanted)
    return entry.state.segment(request.tokens[start : start + count], wanted)


def _decode_segments(decoding: list[Entry]) -> dict[Entry, Segment]:
    segments = {}
    rows = len(decoding)
    for entry in decoding:
        draft = entry.request.draft(rows)
        rows += len(draft)
        tokens = [entry.request.tokens[-1], *draft]
        segments[entry] = entry.state.segment(tokens, len(tokens), tentative=bool(draft))
    return segments
