"""A request may go back in its reply, and what follows is as if it had never gone ahead."""

import numpy as np
import pytest
from support.runtime import layout_of, load, pool_of, random_tokens, record_steps, run, scheduler_of

from pyengine.runtime.request import Request
from pyengine.runtime.speculation import NgramDrafter
from pyengine.runtime.state import state_bytes

PROMPT = random_tokens(100)


class Search(Request):
    """Feeds each tail a token at a time, and goes back to the prompt's end before the next."""

    def __init__(self, tails, *, bookmark):
        super().__init__(PROMPT, len(PROMPT) - 1, cache=True)
        self.tails, self.bookmark, self.last_rows = list(tails), bookmark, []

    def receive(self, state, segment, rows):
        fed = len(self.tokens) - len(PROMPT)
        if fed == 0 and self.bookmark:
            state.bookmark()
        if fed == len(self.tails[0]):
            self.last_rows.append(rows[-1].copy())
            self.tails.pop(0)
            state.truncate(len(PROMPT))
            del self.tokens[len(PROMPT) :]
            fed = 0
        self.complete = not self.tails
        if self.tails:
            self.tokens.append(self.tails[0][fed])
            self.next_wanted = len(self.tokens) - 1


@pytest.mark.parametrize("bookmark", [True, False])
def test_each_tail_gives_the_logits_of_a_fresh_sequence(each_kind, bookmark, monkeypatch):
    tails = [random_tokens(count, count) for count in (3, 140, 30, 5)]
    search = Search(tails, bookmark=bookmark)
    with load(each_kind) as model:
        expected = [model.logits(PROMPT + tail)[-1] for tail in tails]
        steps = record_steps(monkeypatch)
        run(scheduler_of(model), [search])
    assert np.array_equal(search.last_rows, expected)
    if bookmark:
        assert sum(map(sum, steps)) == len(PROMPT) + sum(map(len, tails))


def test_a_bookmark_is_given_up_before_memory_runs_out(folders):
    tails = [random_tokens(500, 1), random_tokens(3, 2)]
    search = Search(tails, bookmark=True)
    with load(folders("gemma3")) as model:
        expected = [model.logits(PROMPT + tail)[-1] for tail in tails]
        pool_of(model).limit = state_bytes(layout_of(model), 600, 128)
        run(scheduler_of(model), [search])
    assert np.array_equal(search.last_rows, expected)


def test_a_drafter_forgets_the_tail_that_was_taken_back():
    drafter = NgramDrafter([1, 2, 3])
    drafter.chances([1, 2, 3, 7, 8, 9, 7])
    drafter.rewind(4)
    tokens = [1, 2, 3, 7, 5, 6, 7]
    assert drafter.chances(tokens)
    assert drafter.draft(tokens, 2) == [5, 6]
