"""Compare seeds: print and plot the mean and the interquartile mean, with 95% bootstrap intervals.

python -m tools.plot runs results/tasks --out scores.png
python -m tools.plot   # redraw the curves of the docs from results/

Runs are grouped by task, variant, settings and code. A repeated seed counts once, and an unfinished run has no score.
"""

import sys
from pathlib import Path

import tyro

from tools.results import group_runs, load_runs
from tools.summary import format_summary
from tools.table import ROOT, load_ablations, load_races, load_results
lazy from tools import figures


def write_docs_figures() -> None:
    tables = dict(tasks=load_results("tasks"), ablations=load_ablations())
    drawn = {name: figures.draw_curves(runs) for name, runs in tables.items() if runs}
    if pairs := load_races():
        drawn["race"] = figures.draw_races(pairs)
    for name, figure in drawn.items():
        figure.savefig(path := ROOT / "docs" / f"{name}.png", dpi=90)
        print(path)


def compare_seeds(runs: list[Path], /, out: Path = Path("scores.png"), ignore: tuple[str, ...] = ()) -> None:
    """Group runs by task, variant and settings, and print and plot their returns. With no argument, redraw docs/.

    Args:
        runs: run directories, directories that contain them, result files or checkpoints
        out: the picture's file
        ignore: settings or source files, as the labels name them, whose differences do not split a group
    """
    if not runs:
        raise ValueError("give at least one run directory or result file")
    tasks = group_runs(load_runs(runs), [name.replace("-", "_") if "." not in name else name for name in ignore])
    for task, groups in tasks.items():
        print(format_summary(task, groups))
    out = out.expanduser() if out.suffix else out.expanduser().with_suffix(".png")
    figures.draw_comparison(tasks).savefig(out, dpi=90)
    print(out)


if __name__ == "__main__":
    try:
        tyro.cli(compare_seeds) if sys.argv[1:] else write_docs_figures()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
