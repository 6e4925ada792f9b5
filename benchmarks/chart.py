"""Tokens per second as bars: one panel for each kind of work, one group for each file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.engines import OURS, Work

COLOURS = ("#1f6fb2", "#a7adb4", "#d9b26a")


def _label(speeds: Mapping[str, float], engine: str) -> str:
    """Beside a peer's speed, how many times as fast pyengine is."""
    ratio = "" if engine == OURS else f"  (pyengine is {speeds[OURS] / speeds[engine]:.1f}x)"
    return f"{speeds[engine]:.0f}{ratio}"


def draw(
    speeds: Mapping[str, Mapping[Work, Mapping[str, float]]], works: Sequence[Work], out: Path
) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.6 * len(speeds)), layout="constrained")
    panels = figure.subplots(1, len(works), sharey=True, squeeze=False)[0]
    for panel, work in zip(panels, works, strict=True):
        rows = [by_work[work] for by_work in speeds.values()]
        height = 0.8 / len(rows[0])
        for index, engine in enumerate(rows[0]):
            places = [row + index * height for row in range(len(rows))]
            lengths = [row[engine] for row in rows]
            bars = panel.barh(places, lengths, height, label=engine, color=COLOURS[index])
            labels = [_label(row, engine) for row in rows]
            panel.bar_label(bars, labels, padding=3, fontsize=8)
        title = "Decode" if work.reply else f"Prefill of {work.prompt} tokens"
        panel.set_title(f"{title}, tokens per second", fontsize=11)
        panel.set_yticks([row + 0.4 - height / 2 for row in range(len(rows))], list(speeds))
        panel.margins(x=0.2, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pyengine"}):
        figure.savefig(out, metadata={"Date": None})
