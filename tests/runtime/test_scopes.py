"""What a client can learn of another's prompt from how much of its own was cached."""

import pytest
from support.runtime import EXACT, afresh, engine_held, load, outcome, random_tokens, record_steps

from pyengine.runtime import prefixes

DIGITS = range(30, 40)
SECRET = [37, 33, 38, 32, 39, 31]
AFTERWARDS = random_tokens(90, 1)


def cached(model, prompt, scope="shared"):
    call = model.chat if isinstance(prompt[0], dict) else model.generate
    return call(prompt, max_tokens=1, cache_scope=scope).usage.cached_tokens


def gains(ask, opening):
    """For each guess at the next token, how much more is cached than the opening's whole pages."""
    return [ask([*opening, digit, 5]) - len(opening) // 64 * 64 for digit in DIGITS]


def say(role, text):
    return {"role": role, "content": text}


def test_without_a_scope_a_right_guess_shows(model):
    cached(model, random_tokens(127) + SECRET, None)
    found = gains(lambda prompt: cached(model, prompt, None), random_tokens(127))
    assert DIGITS[found.index(max(found))] == SECRET[0]


@pytest.mark.parametrize("known", [100, 126, 127, 128])
def test_a_right_guess_looks_like_a_wrong_one_wherever_the_page_ends(each_kind, known):
    opening = random_tokens(known)
    with load(each_kind) as model:
        cached(model, opening + SECRET + AFTERWARDS)
        for length in range(3):
            found = gains(lambda prompt: cached(model, prompt), opening + SECRET[:length])
            assert found[SECRET[length] - DIGITS[0]] == found[-1]


def test_a_guess_that_is_asked_twice_shows_nothing_either(model):
    opening = random_tokens(100)
    cached(model, opening + SECRET)
    twice = [[cached(model, [*opening, digit]) for _ in range(2)] for digit in DIGITS]
    assert twice == [[64, 100]] * len(DIGITS)


@pytest.mark.parametrize("others", range(5))
def test_a_guess_left_in_the_cache_is_not_kept_longer_for_being_right(folders, monkeypatch, others):
    monkeypatch.setattr(prefixes, "MOST_PREFIXES", 3)

    def left_of(digit):
        guess = [*random_tokens(100), digit]
        with load(folders()) as model:
            cached(model, guess)
            cached(model, random_tokens(9, 9))
            cached(model, random_tokens(100) + SECRET)
            for seed in range(others):
                cached(model, random_tokens(9, 1 + seed))
            return cached(model, [*guess, 5])

    assert left_of(SECRET[0]) == left_of(SECRET[1])


def test_calls_that_arrive_together_show_nothing_by_their_work(model, monkeypatch):
    steps = record_steps(monkeypatch)

    def work(digit):
        steps.clear()
        prompts = [random_tokens(100) + ending for ending in (SECRET, [digit, 5])]
        with engine_held():
            streams = [
                model.generate_stream(each, max_tokens=1, cache_scope=str(digit))
                for each in prompts
            ]
        assert streams[1].reply.usage.cached_tokens == 64
        streams[0].reply  # noqa: B018
        return list(steps)

    assert work(SECRET[0]) == work(SECRET[1])


def test_files_show_nothing(folders, tmp_path):
    def ask(prompt):
        with load(folders(), cache_dir=tmp_path) as model:
            return cached(model, prompt)

    secret = random_tokens(191) + SECRET + AFTERWARDS
    ask(secret)
    assert len(set(gains(ask, secret[:191]))) == 1
    assert ask(secret) == 256


@pytest.mark.parametrize("stored", [False, True])
def test_scopes_share_nothing(each_kind, tmp_path, stored):
    with load(each_kind, cache_dir=tmp_path if stored else None) as model:
        scopes = ["a", "b", "", None]
        assert [cached(model, random_tokens(300), scope) for scope in scopes] == [0] * 4
        assert all(cached(model, random_tokens(300), scope) >= 256 for scope in scopes)


def test_a_chat_resumes_and_another_shares_its_system_message(each_kind, tmp_path):
    system = say("system", "Be brief. " * 30)
    chat = [system]
    with load(each_kind, cache_dir=tmp_path) as model:
        for turn in range(3):
            before = len(model.render(chat[:-1], add_generation_prompt=False)) if turn else 0
            chat.append(say("user", f"Question {turn}?"))
            reply = model.chat(chat, **EXACT, cache_scope="shared")
            assert outcome(reply) == afresh(model, chat, **EXACT)
            assert reply.usage.cached_tokens >= before - 1
            chat.append(say("assistant", "An answer."))
        length = len(model.render([system], add_generation_prompt=False)) - 1
        assert cached(model, [system, say("user", "Quite another")]) == length
    with load(each_kind, cache_dir=tmp_path) as model:
        assert cached(model, [system, say("user", "A third")]) == length // 64 * 64


def test_a_reply_and_the_pages_of_a_document_are_reused(model):
    document = random_tokens(300)
    reply = model.generate(document, **EXACT, cache_scope="shared")
    assert cached(model, [*document, *reply.tokens, 5]) == 300 + len(reply.tokens) - 1
    assert [cached(model, document[:280] + random_tokens(9, n)) for n in (1, 2)] == [256, 256]
