"""The tables that tools.plot prints: groups of runs, with their statistics over seeds."""

import numpy as np

from tools.estimates import TRIM_FRACTIONS, compute_win_probability, estimate_interval
from tools.results import Groups
from tools.table import Result, format_markdown


def align_curves(runs: list[Result], key: str) -> dict[int, np.ndarray]:
    """By step, the returns of the runs that have the curve `key`, which is "training" or "evaluations".

    The steps are the sparsest curve's, clipped to the range that all cover. Other curves are interpolated linearly.
    """
    curves = [np.array([(entry["step"], entry["return"]) for entry in run[key]]).T for run in runs if run[key]]
    if not curves or (first := max(x[0] for x, _ in curves)) > (last := min(x[-1] for x, _ in curves)):
        return {}
    steps = np.unique(min((x for x, _ in curves), key=len).clip(first, last))
    return dict(zip(map(int, steps), np.array([np.interp(steps, x, y) for x, y in curves]).T, strict=True))


def get_final_scores(groups: Groups) -> dict[str, np.ndarray]:
    """The last evaluation's return of each run. An unfinished group has no score."""
    finished = {label: runs for label, runs in groups.items() if runs[0]["finished"] and runs[0]["evaluations"]}
    return {label: np.array([run["evaluations"][-1]["return"] for run in runs]) for label, runs in finished.items()}


def format_estimates(scores: np.ndarray) -> list[str]:
    estimates = (estimate_interval(scores, fraction) for fraction in TRIM_FRACTIONS.values())
    return [f"{x:.5g}" + ("" if np.isnan(low) else f" [{low:.5g}, {high:.5g}]") for x, low, high in estimates]


def format_final_steps(runs: list[Result]) -> str:
    steps = [run["evaluations"][-1]["step"] for run in runs]
    return " to ".join(f"{step:,}" for step in sorted({min(steps), max(steps)}))


def format_summary(task: str, groups: Groups) -> str:
    """Markdown tables of the evaluation curves, the last evaluations and the win probabilities."""
    final_scores, headings = (
        get_final_scores(groups),
        [f"{name.capitalize()} [95% interval]" for name in TRIM_FRACTIONS],
    )
    names = {label: label.replace("|", r"\|") for label in groups}
    curve_rows = [
        [names[label], len(scores), f"{step:,}", *format_estimates(scores)]
        for label, runs in groups.items()
        for step, scores in align_curves(runs, "evaluations").items()
    ]
    final_rows = [
        [names[label], len(runs), format_final_steps(runs), *format_estimates(final_scores[label])]
        if label in final_scores
        else [names[label], len(runs), "", "no final evaluation", ""]
        for label, runs in groups.items()
    ]
    win_rows = [
        [f"{index}: {names[label]}"]
        + [
            "" if other is scores else f"{compute_win_probability(scores, other):.2f}"
            for other in final_scores.values()
        ]
        for index, (label, scores) in enumerate(final_scores.items(), 1)
    ]
    tables: dict[str, tuple[list[str], list]] = {
        "evaluation return": (["Group", "Seeds", "Step", *headings], curve_rows),
        "last evaluation's return": (["Group", "Seeds", "Step", *headings], final_rows),
        "probability that a run of the row's group beats one of the column's": (
            ["Group", *(str(index + 1) for index in range(len(win_rows)))],
            win_rows if len(win_rows) > 1 else [],
        ),
    }
    return "\n".join(f"{task}: {title}\n\n{format_markdown(*table)}\n" for title, table in tables.items() if table[1])
