"""Train many runs, locally or on Slurm, and file their results. It skips finished runs, and resumes interrupted ones.

python -m tools.sweep departures --jobs 2 --results mine
python -m tools.sweep --scripts stica_ocvrl.py ablations/no_ca.py --env-ids ObjectGoal --seeds 1 2 3
python -m tools.sweep --env-ids ObjectGoal --flags "--gamma 0.9" --flags "--no-soap" --slurm --gpus 1

Ctrl-C saves local runs, and the same command resumes them. A run is resumed or filed only if the present code and the
command's settings alone trained it, so run a long sweep from a copy of the checkout. A filed result that is truncated
or has other settings is rewritten. One from other code, and any whole one in results/, is kept until --overwrite.

--slurm needs `sacct` to notice a cancelled job. It is tested on one CPU node with Slurm 22.05, and not on several nodes
or on GPUs.
"""

import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
import tyro

from tools.sweep_job import (
    POLL_SECONDS,
    Job,
    block_signals,
    catch_signals,
    hash_file,
    hash_json,
    is_finished,
    list_changed_files,
    read_json,
    write_json,
)
from tools.sweep_tables import SWEEPS, Run
from tools.table import ROOT

REPORTED_RESULTS = ROOT / "results"
RESERVED_FLAG = re.compile("--(env.id|seed|resume|evaluate|output.dir|help|version)(=|$)")
MAX_TIMEOUTS = 100  # a Slurm job fails after this many requeues at its time limit
MIN_TIMEOUT_MINUTES = 3  # submitit stops a job 90 to 150 seconds before its time limit
type Argv = tuple[str, ...]


@dataclass
class Args:
    """Train a named table, or every combination of --scripts, --env-ids, --flags and --seeds."""

    table: tyro.conf.Positional[str] = ""  # tasks, own_tasks, departures, ablations, race or salient/tasks
    scripts: tuple[Path, ...] = ()  # main scripts or variants, in any directory; by default each task's main script
    env_ids: tuple[str, ...] = ()  # tasks, as the scripts' --env-id takes them
    flags: tyro.conf.UseAppendAction[tuple[str, ...]] = ()  # the scripts' flags, quoted; repeat it to compare several
    seeds: tuple[int, ...] = (1,)  # one run for each
    only: str = ""  # keep the runs whose title, such as ObjectGoal__stica_ocvrl__1, has this text
    jobs: int | None = None  # runs at a time: by default 1, or all on Slurm. Each takes one core and about 2.5 GB.
    output_dir: Path = Path("runs/sweeps")  # the parent of the runs and their logs
    results: Path | None = None  # where results are filed: by default runs/results, or for a table results
    overwrite: bool = False  # train again, and replace, the filed results that come from other code

    # Slurm

    slurm: bool = False  # submit a job array. A job that is pre-empted or timed out is requeued, and resumes.
    partition: str | None = None  # by default the cluster's
    timeout_minutes: int = 240  # the time limit of each allocation
    memory_gb: float = 6  # per job
    cpus: int = 1  # per job; the scripts' --threads uses them
    gpus: int = 0  # per job
    sbatch: str = ""  # other sbatch options, in one quoted string: "--account=lab --qos=low --exclusive"


def attach_option_values(argv: list[str]) -> list[str]:
    """Rewrite `--flags A B` as `--flags=A --flags=B`, since tyro reads a value that starts with -- as an option."""
    attached = [""]
    for token in argv:
        if attached[-1] in ("--flags", "--sbatch"):
            attached[-1] += f"={token}"
        elif attached[-1].startswith("--flags=") and re.match(r"--[\w-]+ |$", token):
            attached.append(f"--flags={token}")
        else:
            attached.append(token)
    return attached[1:]


def validate_args(args: Args) -> None:
    if args.table and args.table not in SWEEPS:
        sys.exit(f"error: the table must be one of {', '.join(SWEEPS)}, not {args.table!r}")
    if not args.table and not (args.env_ids and args.seeds):
        sys.exit(f"error: give a table ({', '.join(SWEEPS)}), or at least one value each for --env-ids and --seeds")
    grid_names = ["scripts", "env_ids", "flags", "seeds"] if args.table else []
    slurm_names = [] if args.slurm else ["partition", "timeout_minutes", "memory_gb", "cpus", "gpus", "sbatch"]
    for name in grid_names + slurm_names:
        if getattr(args, name) != getattr(Args, name):
            reason = "cannot be combined with a table" if name in grid_names else "needs --slurm"
            sys.exit(f"error: --{name.replace('_', '-')} {reason}")
    for flag, value, minimum in [
        ("--jobs", 1 if args.jobs is None else args.jobs, 1),
        ("--seeds", min(args.seeds), 0),
        ("--timeout-minutes", args.timeout_minutes, MIN_TIMEOUT_MINUTES),
    ]:
        if value < minimum:
            sys.exit(f"error: {flag} must be at least {minimum}, not {value}")
    for script in args.scripts:
        if not script.expanduser().is_file():
            sys.exit(f"error: --scripts {script} is not a file")
    for flags in args.flags:
        if reserved := next(filter(RESERVED_FLAG.match, shlex.split(flags)), None):
            sys.exit(f"error: --flags cannot hold {reserved}: the sweep sets each run's task, seed and directory")


def make_grid(args: Args) -> list[Run]:
    """A run's name has a hash of its script's path and flags, unless it is a script of this repository without any."""
    runs = []
    scripts: list[Path | None] = [script.expanduser().resolve() for script in args.scripts]
    axes = args.seeds, args.env_ids, scripts or [None], args.flags or [""]
    for seed, env_id, script, flags in itertools.product(*axes):
        run = Run(env_id.strip(), seed, flags=shlex.join(shlex.split(flags)), script=script)
        if run.flags or run.script_path.parent not in (ROOT, ROOT / "ablations"):
            digest = hash_json([os.path.relpath(run.script_path, ROOT), run.flags])
            run = run._replace(name=f"{run.script_path.stem}-{digest}")
        runs.append(run)
    return list({run.title: run for run in runs}.values())


def probe_commands(commands: list[Argv]) -> dict[Argv, dict[str, Any]]:
    """The `settings` and `files` of commands that share a script. Exits if the script refuses one."""
    probe = [sys.executable, str(Path(__file__).with_name("sweep_probe.py"))]
    start_time = time.time()
    process = subprocess.run(probe, input=json.dumps(commands), capture_output=True, text=True)
    outputs = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("[{")]
    if len(outputs) < len(commands):
        sys.exit(f"error: python {shlex.join(commands[len(outputs)])} fails:\n{process.stderr.strip()}")
    specs = {}
    for command, (settings, paths) in zip(commands, outputs, strict=True):
        if settings.get("init_from"):  # its result.json changes whenever its weights do
            paths.append(os.path.abspath(Path(settings["init_from"], "result.json").expanduser()))
        specs[command] = dict(settings=settings, files={path: hash_file(Path(path)) for path in paths})
        for path in filter(os.path.exists, paths):  # its hash may be newer than the code that gave `settings`
            if start_time <= os.path.getctime(path) <= time.time():
                sys.exit(f"error: {path} changed while the sweep was reading it. Run the sweep again.")
    return specs


def make_jobs(runs: list[Run], output_directory: Path, results_directory: Path) -> list[Job]:
    """A probe imports torch, so each command's is cached until one of its files changes."""

    def get_cache_path(command: Argv) -> Path:
        return output_directory / "cache" / hash_json([os.getcwd(), os.getenv("PYTHONPATH"), command])

    specs = {command: read_json(get_cache_path(command)) for command in dict.fromkeys(r.seedless_argv for r in runs)}
    groups = defaultdict(list)  # a process for each script and environment module, since `files` has all its imports
    for command, spec in specs.items():
        if not spec or list_changed_files(spec["files"]):
            script, _, env_id, *_ = command
            groups[script, env_id.rpartition(":")[0]].append(command)
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8)) as pool:
        probed = {
            command: spec for group in pool.map(probe_commands, groups.values()) for command, spec in group.items()
        }
    for command, spec in probed.items():
        write_json(get_cache_path(command), spec)
    jobs = []
    for run in runs:
        spec = probed.get(run.seedless_argv) or specs[run.seedless_argv]
        settings, result_path = spec["settings"] | dict(seed=run.seed), results_directory / f"{run.title}.json"
        jobs.append(Job(run.title, run.argv, settings, spec["files"], output_directory, result_path))
    return jobs


def explain_kept_result(job: Job, filed: dict[str, Any]) -> str:
    """Why a finished result from other code stays in place; empty if it has today's code, or must be replaced.

    Other settings invalidate it, except in the reported results, whose defaults were those of their release.
    """
    changed_settings = job.list_changed_settings(filed)
    if changed_settings and not job.result_path.resolve().is_relative_to(REPORTED_RESULTS):
        return ""
    suffix = f", and has other settings ({', '.join(changed_settings)})" if changed_settings else ""
    if not filed.get("code"):
        return f"it comes from commit {filed.get('commit')}, without a record of its code{suffix}"
    changed_code = job.list_changed_code(filed)
    return f"it comes from another version of {', '.join(changed_code)}{suffix}" if changed_code else ""


def select_unfinished(jobs: list[Job], overwrite: bool) -> list[Job]:
    """The jobs that need training. Files the results of the others."""
    unfinished, kept_count = [], 0
    for job in jobs:
        filed = read_json(job.result_path)
        if is_finished(filed) and not overwrite and (reason := explain_kept_result(job, filed)):
            print(f"skipped {job.result_path}: {reason}")
            kept_count += 1
        elif not job.file_result() and not (is_finished(filed) and job.is_valid(filed)):
            unfinished.append(job)
    if kept_count:
        print("To train the skipped runs with today's code, give another --results, or --overwrite.")
    print(f"{len(jobs) - kept_count - len(unfinished)} up to date, {kept_count} skipped, {len(unfinished)} to train")
    return unfinished


def report_outcome(job: Job, submitted: submitit.Job[str]) -> bool:
    """Print how a job ended, and return whether it filed its result."""
    if not submitted.paths.result_pickle.exists():
        error = f"its job was stopped. See {job.log_path} and {submitted.paths.stderr}"
    elif submitted.exception():
        error = f"its job failed. See {submitted.paths.stderr}"
    else:
        error = submitted.result()
    print(f"{job.title} is not filed: {error}" if error else f"filed {job.result_path}", flush=True)
    return not error


def run_locally(jobs: list[Job], job_limit: int, log_directory: str) -> bool:
    """On SIGINT, SIGTERM or SIGHUP, waits for the running jobs to save, and raises KeyboardInterrupt."""
    executor = submitit.LocalExecutor(log_directory)
    executor.update_parameters(timeout_min=10**7)
    queue, outcomes = deque(jobs), []
    running: dict[submitit.Job[str], Job] = {}
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
    with catch_signals(signal.SIGINT, signal.SIGTERM, *hangup) as received:
        try:
            while (queue or running) and not received:
                if queue and len(running) < job_limit:
                    job = queue.popleft()
                    with block_signals(signal.SIGINT, signal.SIGHUP):  # on these, submitit would not wait for a save
                        running[executor.submit(run_with_gpus, job, os.getenv("CUDA_VISIBLE_DEVICES"))] = job
                    print(f"started {job.title}, logging to {job.log_path}", flush=True)
                outcomes += [report_outcome(running.pop(each), each) for each in list(running) if each.done()]
                time.sleep(POLL_SECONDS)
        finally:
            while alive := [each for each in running if not each.done()]:  # a job that is starting may miss a signal
                for each in alive:
                    os.kill(int(each.job_id), signal.SIGTERM)
                time.sleep(POLL_SECONDS)
    if received:
        raise KeyboardInterrupt
    return all(outcomes)


def run_with_gpus(job: Job, visible_devices: str | None) -> str:
    """submitit's local executor empties CUDA_VISIBLE_DEVICES, so restore the sweep's."""
    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ |= {} if visible_devices is None else dict(CUDA_VISIBLE_DEVICES=visible_devices)
    return job()


def parse_sbatch_options(text: str) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for option in shlex.split(text):
        if not (match := re.fullmatch(r"--([\w-]+)(?:=(.+))?", option)):
            sys.exit(f"error: each option of --sbatch must have the form --name or --name=value, not {option!r}")
        options[match[1].replace("-", "_")] = match[2] or True
    return options


def run_on_slurm(jobs: list[Job], args: Args, log_directory: str) -> bool:
    """Each job files its own result, so the array outlives this process."""
    sbatch_options = parse_sbatch_options(args.sbatch)
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name="stica",
        partition=args.partition,
        time=args.timeout_minutes,
        mem=f"{round(1024 * args.memory_gb)}M",
        cpus_per_task=args.cpus,
        srun_args=[f"--cpus-per-task={args.cpus}"],  # srun does not inherit it in Slurm 22.05 and 23.02
        gpus_per_node=args.gpus or None,
        array_parallelism=args.jobs or len(jobs),
        additional_parameters=dict(requeue=True) | sbatch_options,
    )
    submitted = dict(zip(executor.submit_array(jobs), jobs, strict=True))
    array_id = next(iter(submitted)).job_id.split("_")[0]
    print(f"submitted Slurm job {array_id}, which outlives this command. Stop it with: scancel {array_id}", flush=True)
    return all([report_outcome(submitted[each], each) for each in submitit.helpers.as_completed(list(submitted))])


def sweep(args: Args) -> bool:
    """Returns whether every run's result is filed."""
    validate_args(args)
    candidates = SWEEPS[args.table] if args.table else make_grid(args)
    runs = [run for run in candidates if args.only.strip().lower() in run.title.lower()]
    if not runs:
        sys.exit(f"error: --only {args.only!r} is in none of: {', '.join(run.title for run in candidates)}")
    results = args.results or (REPORTED_RESULTS if args.table else Path("runs/results"))
    results_directory, output_directory = results.expanduser() / args.table, args.output_dir.expanduser()
    jobs = select_unfinished(make_jobs(runs, output_directory, results_directory), args.overwrite)
    if not jobs:
        return True
    results_directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=results_directory).close()  # fails before training if the directory is read-only
    log_directory = tempfile.mkdtemp(prefix="submitit-", dir=output_directory)
    return run_on_slurm(jobs, args, log_directory) if args.slurm else run_locally(jobs, args.jobs or 1, log_directory)


if __name__ == "__main__":
    try:
        sys.exit(not sweep(tyro.cli(Args, args=attach_option_values(sys.argv[1:]))))
    except (OSError, RuntimeError, ValueError) as error:  # submitit raises RuntimeError, and shlex ValueError
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
