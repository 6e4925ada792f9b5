from pyengine.native.pace import LONGEST_INTERVAL, PrefetchPace


def run(pace, steps, *, slow_seconds, full_seconds):
    """Whether each step prefetched slowly."""
    chosen = []
    for _ in range(steps):
        chosen.append(pace.slow)
        pace.record(slow_seconds if pace.slow else full_seconds)
    return chosen


def test_the_quicker_pace_is_followed_as_it_changes():
    pace = PrefetchPace()
    for slow_seconds in 1, 3, 1:
        run(pace, 2 * LONGEST_INTERVAL, slow_seconds=slow_seconds, full_seconds=2)
        chosen = run(pace, 100, slow_seconds=slow_seconds, full_seconds=2)
        assert chosen.count(slow_seconds < 2) >= 95
