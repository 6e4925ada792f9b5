import pytest

from pyengine.native.pace import FIRST_TRIAL, LAST_TRIAL, Pace


def run(pace, steps, *, patient, eager):
    """Whether each step was patient, where the two paces take these times."""
    chosen = []
    for _ in range(steps):
        chosen.append(pace.patient)
        pace.record(patient if pace.patient else eager)
    return chosen


@pytest.mark.parametrize("patient", [1, 2])
def test_a_pace_that_is_no_quicker_is_tried_ever_more_rarely(patient):
    chosen = run(Pace(), 100, patient=patient, eager=1)
    assert [step for step, tried in enumerate(chosen) if tried] == [4, 13, 30, 63, 96]


def test_the_quicker_pace_is_followed_as_it_changes():
    pace = Pace()
    for patient, eager in [(1, 2), (3, 2), (1, 2)]:
        run(pace, LAST_TRIAL + FIRST_TRIAL, patient=patient, eager=eager)
        assert run(pace, 100, patient=patient, eager=eager).count(patient < eager) >= 95


def test_one_delayed_step_does_not_change_the_pace():
    pace = Pace()
    for seconds in [1] * (FIRST_TRIAL - 1) + [50, 2]:
        pace.record(seconds)
    assert not pace.patient
