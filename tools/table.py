"""Rewrite the tables of the docs from the runs in results/: python -m tools.table

A table stands between the lines <!-- NAME --> and <!-- end -->, where NAME is a key of TABLES.
"""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from tools.estimates import compute_win_probability, estimate_interval

ROOT = Path(__file__).parents[1]
METHODS = ["PPO", "TWM", "DreamerV3", "TD-MPC2", "STICA"]
QUOTED: dict[str, list[Any]] = dict(  # the paper's Tables 1 and 2
    SafetyPointGoal1=[5.00, 9.89, 19.13, 8.00, 13.63],
    SafetyPointGoal2=[4.43, 8.87, 13.64, 6.50, 13.64],
    SafetyPointButton1=[4.94, 2.79, 4.01, 4.31, 11.52],
    SafetyPointButton2=[3.78, 0.23, 4.16, 4.84, 5.97],
    SafetyCarGoal1=[3.15, 16.89, 16.32, 2.57, 17.09],
    SafetyCarGoal2=[1.46, 17.25, 15.30, 1.24, 18.27],
    SafetyCarButton1=[0.95, 3.79, 5.20, 1.90, 9.65],
    SafetyCarButton2=[1.51, 7.40, 3.87, 0.48, 9.25],
    ObjectGoal=[None, 0.727, 0.677, None, 0.737],
    ObjectInteraction=[None, 0.080, 0.156, None, 0.333],
    ObjectReaching=[None, 0.772, 0.697, 0.590, 0.867],
)
PAPER = {env_id: scores[-1] for env_id, scores in QUOTED.items()}
SLOT_FIGURES = {  # of tools.diagnose, by heading
    "ARI, masks": "foreground_ari_masks",
    "ARI, attention": "foreground_ari_attention",
    "Masks, untrained": "foreground_ari_masks_untrained",
    "Attention, untrained": "foreground_ari_attention_untrained",
    "Target has a slot": "has_slot_target",
    "Others have a slot": "has_slot_others",
    "p, target": "policy_causality_target",
    "p, others": "policy_causality_others",
    "AUC against others": "policy_auc_others",
    "AUC against empty slots": "policy_auc_empty",
}
ABLATION_FIGURES = {
    "Target has a slot": "has_slot_target",
    "Policy, others": "policy_auc_others",
    "Policy, empty": "policy_auc_empty",
    "Value, others": "value_auc_others",
    "Value, empty": "value_auc_empty",
}
ABLATION_STEPS = 50_000
Result = dict[str, Any]  # a file in results/


def load_results(directory: str) -> list[Result]:
    """The runs in a subdirectory of results/, with the paper's tasks first and in its order."""
    runs = [json.loads(path.read_text()) for path in sorted(ROOT.glob(f"results/{directory}/*.json"))]
    task_index = {env_id: index for index, env_id in enumerate(PAPER)}
    return sorted(runs, key=lambda run: task_index.get(run["args"]["env_id"], len(PAPER)))


def get_task_and_seed(run: Result) -> tuple[str, int]:
    return run["args"]["env_id"], run["args"]["seed"]


def load_races() -> list[tuple[Result, Result]]:
    """Pairs of our run and DreamerV3's. A race on a tuning seed has no run of ours."""
    runs = load_results("race")
    ours = {get_task_and_seed(run): run for run in runs if "sheeprl" not in run}
    return [(ours[key], run) for run in runs if "sheeprl" in run and (key := get_task_and_seed(run)) in ours]


def get_ablation_name(name: str) -> str:
    """Of a variant or a script. The main scripts train bit for bit like ablations/full.py."""
    return "full" if name.startswith("stica") else name


def load_ablations() -> list[Result]:
    """The sweep `ablations`. For a seed of `full` that it lacks, the first steps of that seed's run in `tasks`."""
    variants, runs = load_results("ablations"), {}
    task_index = {env_id: index for index, env_id in enumerate(group_by(variants, "env_id"))}
    for run in load_results("tasks") + variants:
        (env_id, seed), name = get_task_and_seed(run), get_ablation_name(run["args"]["exp_name"])
        if env_id in task_index:
            args = run["args"] | dict(exp_name=name, total_timesteps=ABLATION_STEPS)
            curves = {key: [x for x in run[key] if x["step"] <= ABLATION_STEPS] for key in ("training", "evaluations")}
            runs[task_index[env_id], name, seed] = run | curves | dict(args=args)
    return [runs[key] for key in sorted(runs)]


def load_measurements(name: str) -> list[Result]:
    """A tool's outputs, one on each line of results/NAME.jsonl."""
    return [json.loads(line) for line in (ROOT / f"results/{name}.jsonl").read_text().splitlines()]


def load_baselines() -> dict[tuple[str, int], Result]:
    """The outputs of tools.baseline, by task and seed."""
    return {get_task_and_seed(baseline): baseline for baseline in load_measurements("baselines")}


def group_by(runs: list[Result], setting: str) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run["args"][setting]].append(run)
    return groups


def get_evaluations(run: Result) -> dict[int, dict[str, Any]]:
    """By step, to the nearest 1,000: a batch of environments can pass an evaluation's step by up to --num-envs."""
    return {round(entry["step"], -3): entry for entry in run["evaluations"]}


def get_returns(runs: list[Result], step: int) -> list[float]:
    """Each run's evaluation at `step`. On OCVRL, the return is the success rate."""
    return [get_evaluations(run)[step]["return"] for run in runs]


def compute_late_return(run: Result, step_count: int = 10_000) -> float:
    """The mean return of the training episodes in the last `step_count` steps."""
    late = [entry for entry in run["training"] if entry["step"] > run["args"]["total_timesteps"] - step_count]
    return statistics.fmean([entry["return"] for entry in late], [entry["episodes"] for entry in late])


def format_score(env_id: str, value: float | None, safety_digits: int = 1) -> str:
    return "" if value is None else f"{value:.{safety_digits if env_id.startswith('Safety') else 3}f}"


def format_range(values: list[float], format_value: Callable[[float], str]) -> str:
    """The mean, and the range if there are several."""
    mean, low, high = (format_value(summary(values)) for summary in (statistics.mean, min, max))
    return f"{mean} ({low} to {high})" if len(values) > 1 else mean


def format_seeds(env_id: str, scores: list[float]) -> str:
    return format_range(scores, lambda score: format_score(env_id, score))


def format_evaluation(entry: dict[str, Any]) -> str:
    if entry["success"] is None:
        return f"{entry['return']:.1f} ± {statistics.pstdev(entry['returns']):.1f}"
    return f"{entry['success']:.3f}"


def format_final_score(env_id: str, runs: list[Result]) -> str:
    scores = get_returns(runs, 100_000)
    return format_seeds(env_id, scores) + (", **a miss**" if statistics.mean(scores) < PAPER[env_id] else "")


def compute_minutes(runs: list[Result]) -> int:
    return round(statistics.mean(run["evaluations"][-1]["seconds"] for run in runs) / 60)


def format_markdown(headings: list[str], rows: list[list[Any]]) -> str:
    first, *others = ("| " + " | ".join(map(str, cells)) + " |" for cells in [headings, *rows])
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def format_default_scores(env_id: str, runs: list[Result]) -> list[str]:
    """At 50,000 and 100,000 steps."""
    return (
        [format_seeds(env_id, get_returns(runs, 50_000)), format_final_score(env_id, runs)] if runs else ["", "not run"]
    )


def format_headline() -> str:
    ours, rows = group_by(load_results("tasks"), "env_id"), []
    for env_id, runs in ours.items():
        quoted = (format_score(env_id, QUOTED[env_id][METHODS.index(name)], 2) for name in ("STICA", "DreamerV3"))
        rows.append([env_id, len(runs), *format_default_scores(env_id, runs), compute_minutes(runs), *quoted])
    headings = ["Task", "Seeds", "50,000 steps", "100,000 steps", "Minutes", "STICA, quoted", "DreamerV3, quoted"]
    return format_markdown(headings, rows)


def format_beside_the_paper() -> str:
    ours, salient = (group_by(load_results(directory), "env_id") for directory in ("tasks", "salient/tasks"))
    baselines, rows, ratios = load_baselines(), [], []
    for env_id, quoted in QUOTED.items():
        runs, baseline = ours.get(env_id, []), baselines.get((env_id, 1), {})
        others = (
            statistics.mean(get_returns(salient[env_id], 100_000)),
            baseline.get("random"),
            baseline.get("scripted"),
        )
        row = [env_id, len(runs), *format_default_scores(env_id, runs), *(format_score(env_id, x) for x in others)]
        rows.append(row + [format_score(env_id, score, 2) for score in quoted])
        if runs and env_id.startswith("Safety"):
            scores = [statistics.mean(get_returns(runs, step)) for step in (50_000, 100_000)]
            ratios.append([score / quoted[METHODS.index("PPO")] for score in (*scores, *others, *quoted)])
    if len(ratios) > 1:
        means = (f"{statistics.mean(column):.2f}" for column in zip(*ratios, strict=True))
        rows.append([f"PPO-normalised mean of the {len(ratios)} Safety tasks run", "", *means])
    headings = ["Task", "Seeds", "Ours, 50,000", "Ours, 100,000", "Salient", "Random", "Scripted", *METHODS]
    return format_markdown(headings, rows)


def format_minutes_until(run: Result, score: float) -> str:
    """The time after which the training curve stays at or above `score`."""
    behind = max((entry["step"] for entry in run["training"] if entry["return"] < score), default=0)
    ahead = [entry for entry in run["training"] if entry["step"] > behind]
    return f"{ahead[0]['seconds'] / 60:.1f}" if ahead else "never"


def format_tasks() -> str:
    rows, steps = [], (25_000, 50_000, 75_000, 100_000)
    for run in load_results("tasks"):
        (env_id, seed), evaluations = get_task_and_seed(run), get_evaluations(run)
        cost = "" if (mean_cost := evaluations[100_000]["cost"]) is None else f"{mean_cost:.0f}"
        times = compute_minutes([run]), format_minutes_until(run, PAPER[env_id])
        rows.append([env_id, seed, *(format_evaluation(evaluations[step]) for step in steps), cost, *times])
    headings = ["Task", "Seed", *(f"{step:,}" for step in steps), "Safety cost", "Minutes", "Minutes to the paper's"]
    return format_markdown(headings, rows)


def format_departures() -> str:
    rows = []
    for env_id, runs in group_by(load_results("departures"), "env_id").items():
        for name, seeds in group_by(runs, "exp_name").items():
            off = "**nothing**" if name == "defaults" else name.removeprefix("no_")
            scores = [[run["evaluations"][-1]["return"] for run in seeds]]
            scores += [[compute_late_return(run, step_count) for run in seeds] for step_count in (10_000, 35_000)]
            numbers = ", ".join(str(run["args"]["seed"]) for run in seeds)
            rows.append([env_id, off.replace("_", " "), numbers, *(format_seeds(env_id, column) for column in scores)])
    return format_markdown(["Task", "Turned off", "Seeds", "Evaluation", "Training", "All training"], rows)


def format_interval(env_id: str, scores: np.ndarray) -> str:
    """The mean, and its 95% bootstrap interval if there are several."""
    mean, low, high = (format_score(env_id, x) for x in estimate_interval(scores, trim_fraction=0.0))
    return f"{mean} [{low}, {high}]" if len(scores) > 1 else mean


def format_variants(scores: dict[tuple[str, str], dict[int, list[float]]], headings: list[str]) -> str:
    """`scores[task, script][seed]` has a value per heading. Each is followed by the probability that `full` wins."""
    rows = []
    for (env_id, name), seeds in scores.items():
        rows.append([env_id, f"`{name}`", len(seeds)])
        controls = np.array(list(scores.get((env_id, "full"), {}).values())).T
        for index, column in enumerate(np.array(list(seeds.values())).T):
            is_compared = name != "full" and len(controls)
            probability = f"{compute_win_probability(controls[index], column):.2f}" if is_compared else ""
            rows[-1] += [format_interval(env_id, column), probability]
    return format_markdown(["Task", "Script", "Seeds", *(x for name in headings for x in (name, "`full` wins"))], rows)


def format_ablations() -> str:
    scores: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(dict)
    for run in load_ablations():
        (env_id, seed), training = get_task_and_seed(run), [compute_late_return(run, x) for x in (10_000, 45_000)]
        scores[env_id, run["args"]["exp_name"]][seed] = get_returns([run], ABLATION_STEPS) + training
    return format_variants(scores, ["Evaluation", "Training", "All training"])


def format_distractors() -> str:
    scores: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(dict)
    for line in load_measurements("distractors"):
        key = line["args"]["env_id"], get_ablation_name(line["trained"]["variant"])
        scores[key][line["trained"]["seed"]] = [line["return"]]
    keys = sorted(scores, key=lambda key: (list(PAPER).index(key[0]), key[1]))
    return format_variants({key: scores[key] for key in keys}, ["Evaluation"])


def format_ablation_diagnoses() -> str:
    """A network without causality scores reports them as 1, and has no AUC."""
    rows, diagnoses = [], load_measurements("ablation_diagnoses")
    for env_id, runs in group_by(diagnoses, "env_id").items():
        for name in sorted({get_ablation_name(run["args"]["exp_name"]) for run in runs}):
            seeds = [run for run in runs if get_ablation_name(run["args"]["exp_name"]) == name]
            rows.append([env_id, f"`{name}`", len(seeds)])
            for figure in ABLATION_FIGURES.values():
                scored = [run for run in seeds if "_auc_" not in figure or run.get("policy_causality_target", 1) != 1]
                values = [run[figure] for run in scored if figure in run]
                rows[-1].append(format_range(values, lambda value: f"{value:z.2f}") if values else "")
    return format_markdown(["Task", "Script", "Seeds", *ABLATION_FIGURES], rows)


def format_slots() -> str:
    rows = []
    for diagnosis in load_measurements("diagnoses"):
        figures = (f"{diagnosis[name]:z.2f}" if name in diagnosis else "" for name in SLOT_FIGURES.values())
        rows.append([diagnosis["args"]["env_id"], *figures])
    return format_markdown(["Task", *SLOT_FIGURES], rows)


def format_object_variants() -> str:
    """Each row has one `--env-kwargs` of Object Goal, and the success rates of the agents that were evaluated on it."""
    rows = []
    for env_kwargs, lines in group_by(load_measurements("object_variants"), "env_kwargs").items():
        settings = json.loads(env_kwargs)
        variant = f"{settings['num_objects']} objects" if "num_objects" in settings else ", ".join(settings["colors"])
        rows.append([variant, len(lines), format_seeds("ObjectGoal", [line["success"] for line in lines])])
    return format_markdown(["Variant", "Seeds", "Success rate"], rows)


def format_public_tasks() -> str:
    baselines, rows = load_baselines(), []
    for run in load_results("own_tasks"):
        (env_id, seed), last = get_task_and_seed(run), run["evaluations"][-1]
        scores = [f"{baselines[env_id, seed][name]:.2f}" for name in ("random", "constant")]
        scores.append(f"{last['return']:.2f} ± {statistics.pstdev(last['returns']):.2f}")
        rows.append([f"`{env_id}`", seed, f"{last['step']:,}", *scores, compute_minutes([run])])
    return format_markdown(["Task", "Seed", "Steps", "Random", "Best constant", "Trained", "Minutes"], rows)


def format_race() -> str:
    """DreamerV3 is timed to when it first has its final score, so that a plateau does not count against it."""
    rows, ours = [], {get_task_and_seed(run): run for run, _ in load_races()}
    for run in (run for run in load_results("race") if "sheeprl" in run):
        (env_id, seed), score, last = get_task_and_seed(run), compute_late_return(run), run["training"][-1]
        first = next(entry for entry in run["training"] if entry["return"] >= score - 1e-9)  # a mean is rounded
        minutes = [f"{first['seconds'] / 60:.1f}", format_minutes_until(run, PAPER[env_id])]
        if our_run := ours.get((env_id, seed)):
            for index, threshold in enumerate([score, PAPER[env_id]]):
                minutes[index] += f" (ours {format_minutes_until(our_run, threshold)})"
        budget = run["threads"], round(last["seconds"] / 60), f"{run['args']['total_timesteps']:,}"
        rows.append([env_id, seed, run["args"]["setting"], *budget, format_score(env_id, score), *minutes])
    headings = ["Task", "Seed", "Setting", "Cores", "Minutes", "Steps", "Training"]
    return format_markdown([*headings, "Minutes to that", "Minutes to the paper's"], rows)


TABLES: dict[str, Callable[[], str]] = dict(
    headline=format_headline,
    beside_the_paper=format_beside_the_paper,
    tasks=format_tasks,
    object_variants=format_object_variants,
    public_tasks=format_public_tasks,
    departures=format_departures,
    ablations=format_ablations,
    distractors=format_distractors,
    ablation_diagnoses=format_ablation_diagnoses,
    slots=format_slots,
    race=format_race,
)


def find_pages() -> list[Path]:
    paths = [ROOT / "README.md", ROOT / "ablations/README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [path for path in paths if "<!-- end -->" in path.read_text("utf-8")]


def refresh_page(page: str) -> str:
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}", page)


def write_pages() -> None:
    """Rewrite the tables of the README and the docs from the runs in results/."""
    for path in find_pages():
        path.write_text(refresh_page(path.read_text("utf-8")), "utf-8")
        print(path)


if __name__ == "__main__":
    tyro.cli(write_pages)
