"""Load runs' result files, and group the runs that are seeds of one experiment."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from tools.table import Result

Groups = dict[str, list[Result]]  # one task's runs, by label
BOOKKEEPING_SETTINGS = {
    *("seed", "exp_name", "output_dir", "cuda", "compile", "threads", "eval_every", "eval_episodes"),
    *("checkpoint_every", "track", "wandb_project_name", "wandb_entity"),
}


def print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def find_result_files(path: Path) -> list[Path]:
    if path.is_dir():
        files = sorted(path.rglob("*.json", recurse_symlinks=True))
        return [file for file in files if "wandb" not in file.relative_to(path).parts[:-1]]
    return [path.with_name("result.json") if path.suffix == ".pt" and path.exists() else path]


def get_variant_name(result: Result) -> str:
    """Release 0.7.0 recorded no variant. Its agent is the salient one, and only `exp_name` names its ablations."""
    name = result["args"]["exp_name"]
    if "variant" in result or "sheeprl" in result:
        return result.get("variant", name)
    return "salient" if name.startswith("stica_") else f"salient/{name}"


def get_settings(result: Result) -> dict[str, str]:
    """What determines training, apart from the seed: the flags, and the hashes of each source file's versions."""
    settings = {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in result["args"].items()
        if name not in BOOKKEEPING_SETTINGS
    }
    hashes = defaultdict(list)
    for version in result.get("code", []):
        for name, sha256 in version["files"].items():
            hashes[name].append(sha256[:7])
    code = {name: "+".join(dict.fromkeys(values)) for name, values in hashes.items()}
    return settings | (code or dict(code="unrecorded"))


def is_finished(run: Result) -> bool:
    """Whether the run has its final evaluation. tools.race writes none, and only when sheeprl has finished."""
    return "sheeprl" in run or any(entry["step"] >= run["args"]["total_timesteps"] for entry in run["evaluations"])


def read_run(path: Path) -> Result:
    """The file's contents, with the keys that grouping needs and with those that older releases lack."""
    result = dict(evaluations=[], training=[], commit=None) | json.loads(path.read_bytes())
    if not all(math.isfinite(entry["step"] + entry["return"]) for entry in result["evaluations"] + result["training"]):
        raise ValueError("a return is not finite")
    return result | dict(
        path=path,
        task=result["args"]["env_id"].rpartition(":")[2],  # without the module, whose path can vary
        seed=result["args"]["seed"],
        variant=get_variant_name(result),
        settings=get_settings(result),
        finished=is_finished(result),
    )


def load_runs(paths: Sequence[Path]) -> list[Result]:
    """Each file once. A damaged file is skipped with a warning, and a path without any run is an error."""
    runs: dict[Path, Result] = {}
    for path in paths:
        found = {}
        for file in find_result_files(path.expanduser()):
            try:
                found[file.resolve()] = read_run(file)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                print_warning(f"skipped {file}, which is not a readable result file ({type(error).__name__}: {error})")
        if not found:
            raise ValueError(f"there is no readable result file at {path}")
        runs |= found
    return list(runs.values())


def find_differing_settings(runs: list[Result], ignored: Collection[str]) -> list[str]:
    """A run that records no code predates the flags that it lacks, so their absence is no evidence of a difference."""
    names = dict.fromkeys(name for run in runs for name in run["settings"] if name not in ignored)
    return [
        name
        for name in names
        if len({run["settings"].get(name) for run in runs if name in run["settings"] or "code" in run}) > 1
    ]


def drop_repeated_seeds(runs: list[Result]) -> list[Result]:
    """Copies and reruns of a seed are not independent samples. Keep the most complete one."""
    kept: dict[int, Result] = {}
    for run in sorted(runs, key=lambda run: (not run["finished"], -len(run["training"]), str(run["path"]))):
        if (first := kept.setdefault(run["seed"], run)) is not run:
            print_warning(f"skipped {run['path']}, which repeats seed {run['seed']} of {first['path']}")
    return sorted(kept.values(), key=lambda run: run["seed"])


def group_task_runs(runs: list[Result], ignored: Collection[str]) -> Groups:
    """A label is the variant, and the settings in which that variant's runs differ."""
    experiments = defaultdict(list)
    for variant in {run["variant"] for run in runs}:
        variant_runs = [run for run in runs if run["variant"] == variant]
        differing = find_differing_settings(variant_runs, ignored)
        for run in variant_runs:
            settings = [f"{name}={run['settings'][name]}" for name in differing if name in run["settings"]]
            experiments[", ".join([variant, *settings])].append(run)
    groups = defaultdict(list)
    for label in sorted(experiments):
        for run in drop_repeated_seeds(experiments[label]):
            groups[label if run["finished"] else f"{label}, unfinished"].append(run)
    return groups


def warn_of_unlabelled_differences(task: str, groups: Groups, ignored: Collection[str]) -> None:
    values: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by setting, then variant
    for label, runs in groups.items():
        if len(commits := {str(run["commit"]) for run in runs if "code" not in run}) > 1:
            print_warning(f"{task}: {label} pools runs that record no code, from commits {', '.join(sorted(commits))}")
        if 0 < (count := sum(bool(run["training"]) for run in runs)) < len(runs):
            print_warning(f"{task}: {count} of the {len(runs)} runs of {label} have a training curve")
        for run in runs:
            for name, value in run["settings"].items():
                values[name][run["variant"]].add(value)
    if names := [
        name for name in values if name not in ignored and len(set(map(frozenset, values[name].values()))) > 1
    ]:
        print_warning(f"{task}: the variants also differ in {', '.join(names)}")


def group_runs(runs: list[Result], ignored: Collection[str] = ()) -> dict[str, Groups]:
    """By task, then label. `ignored` names the settings and source files whose differences do not split a group."""
    if unknown := set(ignored) - BOOKKEEPING_SETTINGS - {name for run in runs for name in run["settings"]}:
        raise ValueError(f"--ignore names no setting or source file of these runs: {', '.join(sorted(unknown))}")
    names = sorted({run["task"] for run in runs})
    tasks = {task: group_task_runs([run for run in runs if run["task"] == task], ignored) for task in names}
    for task, groups in tasks.items():
        warn_of_unlabelled_differences(task, groups, ignored)
    return tasks
