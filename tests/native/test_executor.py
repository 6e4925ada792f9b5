import os
import subprocess
import sys
import threading
from collections import defaultdict

import numpy as np
import pytest
from support.native import State, evaluate, float_matrix

from pyengine.native import Executor, Plan, Segment, contention, ops
from pyengine.native.contention import WINDOW, TeamSize


@pytest.fixture
def logits(random):
    """A full, a windowed and a recurrent layer."""

    def matrix(rows):
        return float_matrix(random.standard_normal((rows, 32)) / 6)

    x = ops.substitute(ops.embed(matrix(50))) + ops.embed(matrix(600), by="position")
    x = x + ops.convolve(x, random.standard_normal((32, 3)))
    for window in (None, 70):
        q, k, v = (ops.linear(x, matrix(rows)) for rows in (32, 16, 16))
        x = x + ops.attend(q, ops.write_kv(k, v, 8, window=window), 0.4)
    return ops.linear(ops.activate(x, "silu"), matrix(50))


def test_sequences_that_share_steps_get_what_they_get_alone(logits, random):
    texts = [random.integers(0, 50, length).tolist() for length in (590, 37, 300)]
    alone = [evaluate(logits, {}, tokens=text) for text in texts]
    plan = Plan([logits])
    executor, states = Executor(plan, 2), [State(plan.layout) for _ in texts]
    while unfinished := [i for i, text in enumerate(texts) if states[i].position < len(text)]:
        segments, expected = [], []
        for i in unfinished:
            tokens = texts[i][states[i].position :][: random.choice([1, 2, 40])]
            wanted = random.integers(0, len(tokens) + 1)
            segments.append(states[i].advance(tokens, wanted))
            expected.append(alone[i][states[i].position - wanted : states[i].position])
        np.testing.assert_array_equal(executor.step(segments)[0], np.concatenate(expected))


def test_only_what_state_needs_runs_for_unwanted_tokens(logits):
    plan = Plan([logits])
    spared = [
        op.kernel for phase in plan.phases for op in phase.operations if op not in plan.every_row
    ]
    assert spared == ["matmul", "attend", "add", "silu", "matmul"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [50]}, "Token id 50"),
        ({"tokens": [-1]}, "Token id -1"),
        ({"tokens": [2**40]}, "Token id"),
        ({"tokens": [0] * 129}, "at most 128"),
        ({"position": 600}, "out of range"),
        ({"position": -1}, "out of range"),
        ({"key_ranges": [[0, 2]]}, "cannot attend"),
        ({"key_ranges": [[-1, 1]]}, "cannot attend"),
        ({"key_ranges": [[0, 0]]}, "cannot attend"),
        ({"key_ranges": [[0, 1], [0, 1]]}, "a row for each"),
        ({"rope_positions": [[600]]}, "out of range"),
        ({"rope_positions": [[-1]]}, "out of range"),
        ({"rope_positions": [[0] * 5]}, "axes"),
        ({"given_rows": [(0, np.zeros((1, 31)))]}, "32 wide"),
        ({"given_rows": [(1, np.zeros((1, 32)))]}, "outside"),
        ({"wanted": 2}, "2 of 1"),
        ({"blocks": defaultdict(lambda: [np.zeros(5, np.uint8)])}, "5 bytes"),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(logits, change, message):
    plan = Plan([logits])
    with pytest.raises(ValueError, match=message):
        Executor(plan, 1).step([State(plan.layout).advance([1])._replace(**change)])


def test_given_rows_and_rope_positions_stand_in_for_tokens_and_positions(random):
    table, places = random.standard_normal((2, 50, 16), np.float32)
    frequencies = np.float32([1, 0.5, 0.2, 0.1])
    axes = [0, 1, 2, 1]
    outputs = [
        ops.substitute(ops.embed(float_matrix(table))),
        ops.embed(float_matrix(places), by="position"),
        ops.rotation(frequencies, axes=axes),
    ]
    tokens = random.integers(0, 50, 9).tolist()
    rows = random.standard_normal((4, 16), np.float32)
    positions = random.integers(0, 50, (9, 3))
    segments = [
        Segment(tokens, 70, 7, rope_positions=positions, given_rows=[(1, rows)]),
        Segment(tokens, 20, 9),
    ]
    embedded, placed, angles = Executor(Plan(outputs), 2).step(segments)

    expected = table[tokens + tokens]
    expected[1:5] = rows
    np.testing.assert_array_equal(embedded, expected[2:])
    positions = np.concatenate([positions[2:], np.arange(20, 29)[:, None].repeat(3, axis=1)])
    np.testing.assert_array_equal(placed, places[positions[:, 0]])
    turns = positions[:, axes] * frequencies
    np.testing.assert_allclose(angles, np.hstack([np.cos(turns), np.sin(turns)]), atol=1e-5)


def test_each_window_is_a_kind_of_state(random):
    x = ops.embed(float_matrix(random.standard_normal((50, 32))))
    layers = [ops.attend(x, ops.write_kv(x, x, 32, window=each), 0.2) for each in (5, 130, None, 5)]
    total = layers[0] + layers[1] + layers[2] + layers[3]
    sizes = {kind.window: size for kind, size in Plan([total]).layout.block_bytes.items()}
    assert sizes == {5: 2 * sizes[0], 130: sizes[0], 0: sizes[0]}
    tokens = random.integers(0, 50, 300).tolist()
    expected = sum(evaluate(layer, {}, tokens=tokens) for layer in layers)
    np.testing.assert_array_equal(evaluate(total, {}, tokens=tokens, chunk=7), expected)


def test_a_step_can_be_interrupted_and_the_next_is_right():
    x = ops.embed(float_matrix(np.ones((1, 256))))
    identity = float_matrix(np.eye(256))
    for _ in range(200):
        x = ops.linear(x, identity)
    executor, done = Executor(Plan([x]), 2), threading.Event()

    def keep_interrupting():
        while not done.wait(0.001):
            executor.interrupt()

    interrupter = threading.Thread(target=keep_interrupting)
    interrupter.start()
    try:
        with pytest.raises(InterruptedError):
            for _ in range(100):
                executor.step([Segment([0] * 128, 0, 128)])
    finally:
        done.set()
        interrupter.join()
    assert (executor.step([Segment([0], 0, 1)])[0] == 1).all()


def test_the_team_shrinks_when_starved_and_grows_back(monkeypatch):
    monkeypatch.setattr(contention, "monotonic", lambda: 0)
    team = TeamSize(8)
    for starved in (0.1, 6, 0.1, 6):
        team.record(WINDOW, starved * WINDOW)
        assert team.current == 8
    team.record(WINDOW, 6 * WINDOW)
    assert team.current == 2
    monkeypatch.setattr(contention, "monotonic", lambda: contention.FIRST_RETRY)
    assert team.current == 8


@pytest.mark.parametrize(("name", "said"), [("portable", "portable"), ("z80", "cannot run")])
def test_the_environment_can_force_a_target(name, said):
    command = [sys.executable, "-c", "import pyengine.native as n; print(n.TARGET)"]
    environment = os.environ | {"PYENGINE_ISA": name}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert said in done.stdout + done.stderr
