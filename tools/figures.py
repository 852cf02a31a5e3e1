"""Draw curves and scores over seeds."""

import math
import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tools.estimates import TRIM_FRACTIONS, estimate_interval
from tools.results import Groups
from tools.summary import align_curves, get_final_scores
from tools.table import PAPER, Result, group_by

matplotlib.rcParams["text.parse_math"] = False  # a label may contain $


def draw_group(panel: Axes, runs: list[Result], trim_fraction: float, colour: str, label: str = "") -> None:
    """Training returns as a line with a band, and evaluations as dots with bars. Both are 95% intervals."""
    for key in ("training", "evaluations"):
        if curve := align_curves(runs, key):
            steps = np.array(list(curve)) / 1000
            values, low, high = estimate_interval(np.array(list(curve.values())), trim_fraction)
            if key == "training":
                panel.plot(steps, values, color=colour, label=label, marker="_" if len(steps) == 1 else "")
                panel.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            else:
                panel.plot(steps, values, "o", color=colour, markersize=3)
                panel.vlines(steps, low, high, color=colour, linewidth=1)


def draw_final_scores(panel: Axes, groups: Groups, colours: dict[str, str]) -> None:
    """A row for each group. The rows' labels have the groups' colours, and are the legend of the task's curves."""
    final_scores = get_final_scores(groups)
    for marker, offset, fraction in zip("oD", (-0.15, 0.15), TRIM_FRACTIONS.values(), strict=True):
        if final_scores:
            rows = [row + offset for row, label in enumerate(groups) if label in final_scores]
            values, low, high = np.array([estimate_interval(scores, fraction) for scores in final_scores.values()]).T
            panel.scatter(values, rows, 16, [colours[label] for label in final_scores], marker=marker)
            panel.hlines(rows, low, high, colors=[colours[label] for label in final_scores])
    panel.yaxis.tick_right()
    panel.set_yticks(range(len(groups)), [wrap_label(label, runs) for label, runs in groups.items()], fontsize="small")
    for text, label in zip(panel.get_yticklabels(), groups, strict=True):
        text.set_color(colours[label])
    panel.set(ylim=(len(groups) - 0.5, -0.5), xlabel="return: ● mean, ◆ interquartile mean")


def wrap_label(label: str, runs: list[Result]) -> str:
    return textwrap.fill(f"{label} (n = {len(runs)})", 48)


def draw_comparison(tasks: dict[str, Groups]) -> Figure:
    """A row for each task: the curves under each statistic, and the last evaluation.

    Positions are in inches, since a layout engine would take most of the command's time.
    """
    width, gap = 15.5, 0.9
    line_counts = (max(wrap_label(*group).count("\n") + 1 for group in groups.items()) for groups in tasks.values())
    heights = [max(2.4, len(groups) * (0.1 + 0.15 * n)) for groups, n in zip(tasks.values(), line_counts, strict=True)]
    height = sum(heights) + gap * len(tasks)
    figure, bottom = Figure(figsize=(width, height)), height + 0.55
    for (task, groups), panel_height in zip(tasks.items(), heights, strict=True):
        bottom -= panel_height + gap
        *curve_panels, score_panel = (
            figure.add_axes((left / width, bottom / height, 3.3 / width, panel_height / height))
            for left in (0.9, 4.9, 8.5)
        )
        colours = {label: f"C{index}" for index, label in enumerate(groups)}
        for panel, (name, fraction) in zip(curve_panels, TRIM_FRACTIONS.items(), strict=True):
            panel.set(xlabel="thousands of steps", ylabel=f"{name} return")
            for label, runs in groups.items():
                draw_group(panel, runs, fraction, colours[label])
        draw_final_scores(score_panel, groups, colours)
        titles = task, "lines: training, dots: evaluation", "last evaluation"
        for panel, title in zip((*curve_panels, score_panel), titles, strict=True):
            panel.set_title(title, y=1)  # an automatic position measures every tick
    return figure


def draw_curves(runs: list[Result]) -> Figure:
    """Reported runs beside the paper's scores: a panel for each task, and the mean over seeds of each script."""
    tasks = {env_id: group_by(group, "exp_name") for env_id, group in group_by(runs, "env_id").items()}
    colours = {name: f"C{index}" for index, name in enumerate(group_by(runs, "exp_name"))}
    columns = min(4, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    crowded = any(len(scripts) > 1 for scripts in tasks.values())  # then a legend would hide curves
    figure = Figure(figsize=((6 if crowded else 3.6) * columns, 2.9 * rows), layout="constrained")
    for index, (env_id, scripts) in enumerate(tasks.items(), 1):
        panel = figure.add_subplot(rows, columns, index, title=env_id, xlabel="thousands of steps")
        panel.set_ylabel("return" if env_id.startswith("Safety") else "success")
        for name, seeds in scripts.items():
            label = name if crowded else "ours"
            draw_group(panel, seeds, TRIM_FRACTIONS["mean"], colours[name], f"{label}, n = {len(seeds)}")
        if env_id in PAPER:
            panel.axhline(PAPER[env_id], color="grey", linestyle="--", label="paper, at 100,000")
        panel.legend(fontsize="x-small", loc="lower left" if crowded else "lower right", bbox_to_anchor=(1, 0))
    return figure


def draw_races(pairs: list[tuple[Result, Result]]) -> Figure:
    """A row for each race: the training episodes' return against time, and against steps."""
    figure = Figure(figsize=(7.2, 2.9 * len(pairs)), layout="constrained")
    for panels, runs in zip(figure.subplots(len(pairs), 2, squeeze=False), pairs, strict=True):
        units = [("minutes", "seconds", 60), ("thousands of steps", "step", 1000)]
        for panel, (unit, key, size) in zip(panels, units, strict=True):
            for name, run in zip(("ours", "DreamerV3"), runs, strict=True):
                # The time limit cuts DreamerV3's last entry short, perhaps to one episode.
                whole = [entry for entry in run["training"] if entry["step"] <= run["args"]["total_timesteps"]]
                panel.plot(*np.array([(entry[key] / size, entry["return"]) for entry in whole]).T, label=name)
            panel.set(title=runs[0]["args"]["env_id"], xlabel=unit, ylabel="return")
            panel.legend(fontsize="x-small")
    return figure
