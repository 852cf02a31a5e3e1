import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from conftest import TINY

from tools import sweep
from tools.sweep_job import write_json
from tools.sweep_tables import ROOT, SWEEPS

# Has the scripts' command line and result.json. It stops after one step if the file `interrupt` exists, and waits
# for a signal while the file `wait` exists.
SCRIPT = """
import argparse, hashlib, importlib, json, os, pathlib, signal, sys, threading, time
import sibling

def parse_args():
    parser = argparse.ArgumentParser()
    defaults = dict(env_id="", exp_name="fake", seed=1, total_timesteps=3, eval_episodes=2, gamma=0.5, init_from="")
    for name, default in (defaults | dict(output_dir="runs", resume="")).items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    parser.add_argument("--no-cuda", action="store_true")
    args = parser.parse_args()
    if ":" in args.env_id:
        importlib.import_module(args.env_id.split(":")[0])
    return args, {}

def serialize_args(args):
    return {name: value for name, value in vars(args).items() if name not in ("output_dir", "resume")}

args, _ = parse_args()
directory = pathlib.Path(args.resume or f"{args.output_dir}/run-{time.time_ns()}")
directory.mkdir(exist_ok=True)
path, stop = directory / "result.json", threading.Event()
result = json.loads(path.read_text()) if args.resume else dict(evaluations=[], code=[], process_count=0)
paths = map(pathlib.Path, [__file__, sibling.__file__])
result["code"].append(dict(files={p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in paths}))
result |= dict(args=serialize_args(args), run=directory.name, process_count=result["process_count"] + 1)
result["visible_devices"] = os.getenv("CUDA_VISIBLE_DEVICES")
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: stop.set())
pathlib.Path(f"started-{args.seed}").write_text(str(os.getpid()))
while os.path.exists("wait") and not stop.wait(0.05):
    pass
if stop.is_set():
    time.sleep(1.5)  # a save that outlasts submitit's grace period of 1 s
step = 1 if stop.is_set() or os.path.exists("interrupt") else args.total_timesteps
result["evaluations"].append(dict(step=step, episodes=args.eval_episodes))
path.write_text(json.dumps(result))
print("stopped at step", step)
"""
GRID = ["--scripts", "code/fake.py", "--env-ids", "Task"]


def write_script(directory):
    Path(directory).mkdir()
    Path(directory, "fake.py").write_text(SCRIPT)
    Path(directory, "sibling.py").write_text("")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write_script("code")


def run_sweep(*argv):
    command = [sys.executable, "-m", "tools.sweep", *argv]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)


def complete_sweep(*argv):
    process = run_sweep(*argv)
    assert process.returncode == 0, process.stdout
    return process.stdout


@contextlib.contextmanager
def start_waiting_sweep(*argv, hangup_handler=signal.SIG_DFL):
    """Yields the sweep's process once the run of seed 1 is training."""
    Path("wait").touch()
    options = dict(start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup_handler))
    with subprocess.Popen([sys.executable, "-m", "tools.sweep", *GRID, *argv], **options) as process:
        try:
            wait_for_start(1)
            yield process
        finally:
            Path("wait").unlink(missing_ok=True)


def wait_for_start(seed):
    """Returns the script's process."""
    path, deadline = Path(f"started-{seed}"), time.monotonic() + 120
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return psutil.Process(int(path.read_text()))


def interrupt_run():
    """Returns the directory of a run that stopped after one step."""
    Path("interrupt").touch()
    process = run_sweep(*GRID)
    Path("interrupt").unlink()
    assert process.returncode == 1 and "log.txt ends with: stopped at step 1" in process.stdout
    assert not read_results()
    [path] = Path("runs/sweeps").glob("*/*/result.json")
    return path.parent


def resume_run(directory, *flags):
    [name] = re.findall("__(.*)__1__", directory.parent.name)
    argv = ["code/fake.py", "--env-id", "Task", "--exp-name", name, "--resume", directory, *flags]
    subprocess.run([sys.executable, *argv], check=True)


def read_results(directory="runs/results"):
    return [json.loads(path.read_text()) for path in sorted(Path(directory).glob("*.json"))]


def edit_file(path):
    Path(path).write_text(Path(path).read_text() + "# edited\n")


def test_a_grid_files_every_combination_and_then_trains_nothing():
    argv = [*GRID, "Other", "--seeds", "1", "2", "2", "--flags", "--no-cuda", "--gamma 0.9", "--jobs", "4"]
    complete_sweep(*argv)
    results = read_results()
    assert sorted(tuple(r["args"][name] for name in ("env_id", "seed", "no_cuda", "gamma")) for r in results) == [
        (env_id, seed, *flags)
        for env_id in ("Other", "Task")
        for seed in (1, 2)
        for flags in ((False, 0.9), (True, 0.5))
    ]
    assert "8 up to date, 0 skipped, 0 to train" in complete_sweep(*argv)
    complete_sweep(*argv, "--results", "my results")
    assert read_results() == results == read_results("my results")


def test_separate_sweeps_with_the_same_stem_or_exp_name_keep_their_own_results():
    write_script("other")
    complete_sweep(*GRID, "--flags", "--exp-name same --gamma 0.1")
    complete_sweep(*GRID, "--flags", "--exp-name same --gamma 0.2")
    complete_sweep("--scripts", "other/fake.py", "--env-ids", "Task", "--flags", "--exp-name same --gamma 0.2")
    assert sorted(result["args"]["gamma"] for result in read_results()) == [0.1, 0.2, 0.2]


def test_an_interrupted_run_is_resumed():
    directory = interrupt_run()
    complete_sweep(*GRID)
    [result] = read_results()
    assert (result["run"], result["process_count"]) == (directory.name, 2)


@pytest.mark.parametrize("change", ["total_timesteps", "restored setting", "code", "restored code", "truncated"])
def test_an_altered_run_is_neither_resumed_nor_filed(change):
    directory = interrupt_run()
    match change:
        case "total_timesteps":
            resume_run(directory, "--total-timesteps", "2")
        case "restored setting":
            resume_run(directory, "--eval-episodes", "5")
            resume_run(directory)
        case "code":
            resume_run(directory)
            edit_file("code/fake.py")
        case "restored code":
            edit_file("code/sibling.py")
            resume_run(directory)
            Path("code/sibling.py").write_text("")
            resume_run(directory)
        case "truncated":
            os.truncate(directory / "result.json", 50)
    complete_sweep(*GRID)
    [result] = read_results()
    assert result["run"] != directory.name and result["process_count"] == 1


def test_a_damaged_or_altered_filed_result_is_rewritten():
    complete_sweep(*GRID)
    [path], [result] = Path("runs/results").iterdir(), read_results()
    other_settings = result | dict(args=result["args"] | dict(gamma=0.1))
    changes = [other_settings, other_settings | dict(code=[]), result | dict(evaluations=[]), result | dict(run=""), []]
    for text in [path.read_text()[:50], *map(json.dumps, changes)]:
        path.write_text(text)
        complete_sweep(*GRID)
        assert read_results() == [result], text


def test_a_failed_write_leaves_the_previous_file_alone(monkeypatch):
    def write_half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError("No space left on device")

    write_json(path := Path("results/a.json"), dict(step=1))
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(OSError):
        write_json(path, dict(step=2))
    assert os.listdir("results") == ["a.json"] and read_results("results") == [dict(step=1)]


@pytest.mark.parametrize("path", ["code/sibling.py", "code/environments.py", "base/result.json"])
def test_a_filed_result_from_other_files_is_kept_until_overwrite(path):
    write_json(Path("base/result.json"), {})
    Path("code/environments.py").touch()
    argv = ["--scripts", "code/fake.py", "--env-ids", "environments:Task-v0", "--flags", "--init-from base"]
    complete_sweep(*argv)
    [old] = read_results()
    edit_file(path)
    complete_sweep(*argv, "--results", "new")
    assert f"another version of {Path(path).name}\n" in complete_sweep(*argv)
    assert read_results() == [old] and read_results("new")[0]["run"] != old["run"]
    complete_sweep(*argv, "--overwrite")
    assert read_results() == read_results("new")


def test_a_filed_result_is_up_to_date_without_its_run_directory():
    complete_sweep(*GRID)
    assert "1 up to date, 0 skipped, 0 to train" in complete_sweep(*GRID, "--output-dir", "empty")


def test_an_edit_during_the_sweep_files_nothing_and_starts_no_queued_run():
    with start_waiting_sweep("--seeds", "1", "2") as process:
        edit_file("code/sibling.py")
    assert process.returncode == 1 and not read_results() and not Path("started-2").exists()


def test_an_edit_between_a_files_import_and_its_hash_is_refused():
    Path("code/sibling.py").write_text("import time\ntime.sleep(0.1)\nopen(__file__, 'w').close()\n")
    assert "sibling.py changed while the sweep was reading it" in run_sweep(*GRID).stdout
    complete_sweep(*GRID)


def test_a_second_sweep_does_not_train_a_run_that_is_under_way():
    with start_waiting_sweep():
        second = run_sweep(*GRID)
    assert second.returncode == 1 and "another sweep is training it" in second.stdout
    assert len(read_results()) == len(list(Path("runs/sweeps").glob("*/run-*"))) == 1


@pytest.mark.parametrize(
    "send, number", [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGHUP), (os.kill, signal.SIGTERM)]
)
def test_a_signal_saves_the_running_jobs_starts_no_other_and_leaves_no_process(send, number):
    with start_waiting_sweep("--seeds", "1", "2", "3", "--jobs", "2") as process:
        wait_for_start(2)
        descendants = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        assert process.wait(120) == 130
        assert not [descendant for descendant in descendants if descendant.is_running()]
    assert len(list(Path("runs/sweeps").glob("*/*/result.json"))) == 2
    assert not read_results() and not Path("started-3").exists()


def test_a_sweep_under_nohup_continues_after_a_hangup():
    with start_waiting_sweep(hangup_handler=signal.SIG_IGN) as process:
        os.killpg(process.pid, signal.SIGHUP)
    assert process.returncode == 0 and read_results()[0]["process_count"] == 1


def test_the_timeout_signal_saves_the_run_and_requeues_its_job():
    """submitit's local executor requeues as Slurm does, and Slurm signals every process of a job."""
    with start_waiting_sweep() as process:
        script = wait_for_start(1)
        Path("started-1").unlink()
        for recipient in (script, script.parent()):
            recipient.send_signal(signal.SIGUSR2)
        wait_for_start(1)
    assert process.returncode == 0 and read_results()[0]["process_count"] == 2


@pytest.mark.parametrize("visible_devices", [None, "1"])
def test_a_local_run_sees_the_gpus_that_the_sweep_sees(visible_devices, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    complete_sweep(*GRID)
    assert read_results()[0]["visible_devices"] == visible_devices


def test_slurm_options_reach_sbatch(monkeypatch):
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" submitted.sh; echo invalid account >&2; exit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    options = "--slurm --seeds 1 2 3 --jobs 2 --partition gpu --timeout-minutes 30 --memory-gb 1.5 --cpus 4 --gpus 1"
    process = run_sweep(*GRID, *options.split(), "--sbatch", "--account=lab --job-name=mine --exclusive")
    assert process.returncode == 1 and "invalid account" in process.stdout and "Traceback" not in process.stdout
    expected = "array=0-2%2 partition=gpu time=30 mem=1536M cpus-per-task=4 gpus-per-node=1 requeue"
    actual = re.findall("#SBATCH --(.*)", Path("submitted.sh").read_text())
    assert {*expected.split(), "account=lab", "job-name=mine", "exclusive"} <= set(actual)
    assert "job-name=stica" not in actual


@pytest.mark.parametrize(
    "argv, message",
    [
        ([], "give a table"),
        (["task"], "the table must be one of"),
        (["tasks", "--only", "Pong"], "is in none of"),
        (["tasks", "--seeds", "4"], "--seeds cannot be combined with a table"),
        (["--scripts", "missing.py", "--env-ids", "Task"], "missing.py is not a file"),
        (["--scripts", "code/sibling.py", "--env-ids", "Task"], "without calling a main script's parse_args"),
        ([*GRID, "--flags", "--gamma 0.9", "--flags", "--gama 0.9"], "unrecognized arguments: --gama"),
        ([*GRID, "--flags", "--output_dir=x"], "--flags cannot hold --output_dir"),
        ([*GRID, "--flags", "--exp-name 'a"], "No closing quotation"),
        ([*GRID, "--seeds", "1", "-1"], "--seeds must be at least 0"),
        ([*GRID, "--jobs", "0"], "--jobs must be at least 1"),
        ([*GRID, "--gpus", "1"], "--gpus needs --slurm"),
        ([*GRID, "--slurm", "--timeout-minutes", "2"], "--timeout-minutes must be at least 3"),
        ([*GRID, "--slurm", "--sbatch", "-A lab"], "must have the form --name"),
        ([*GRID, "--results", "code/fake.py"], "code/fake.py"),
        (["--env-ids", "ObjectGoal", "ObjectGaol"], "unknown environment 'ObjectGaol'"),
    ],
)
def test_bad_input_is_refused_before_any_job(argv, message):
    process = run_sweep(*argv)
    assert process.returncode == 1 and message in process.stdout and "Traceback" not in process.stdout
    assert not list(Path().glob("runs/sweeps/*__*"))


def test_help_writes_no_file():
    assert "--slurm" in complete_sweep("--help") and os.listdir() == ["code"]


def test_an_ablation_that_overrides_settings_and_a_variant_in_another_directory_are_filed():
    Path("code/mine.py").write_text(
        'import stica_ocvrl as script\nscript.main(variant=script.Variant("mine", script.Agent))\n'
    )
    scripts = [str(ROOT / "ablations/twm.py"), "code/mine.py"]  # twm.py sets mask_coef to 0
    argv = ["--scripts", *scripts, "--env-ids", "objectgoal", "--seeds", "2", "--flags", TINY, "--jobs", "2"]
    complete_sweep(*argv)
    assert [(r["variant"], r["args"]["seed"]) for r in read_results()] == [("mine", 2), ("twm", 2)]
    edit_file("code/mine.py")
    assert "1 up to date, 1 skipped, 0 to train" in complete_sweep(*argv)


@pytest.fixture(scope="module")
def table_jobs(tmp_path_factory):
    """Each table's jobs, with the settings that their scripts parse."""
    directory = tmp_path_factory.mktemp("sweeps")
    with contextlib.chdir(ROOT):
        sweep.make_jobs([run for runs in SWEEPS.values() for run in runs], directory, directory)  # fills the cache
        return {table: sweep.make_jobs(runs, directory, ROOT / "results" / table) for table, runs in SWEEPS.items()}


@pytest.mark.parametrize("table", SWEEPS)
def test_every_run_of_a_table_has_its_own_title_and_settings(table, table_jobs):
    jobs = table_jobs[table]
    configurations = {(job.argv[0], json.dumps(job.settings | dict(exp_name=""))) for job in jobs}
    assert len({job.title for job in jobs}) == len(configurations) == len(SWEEPS[table])


def test_the_salient_table_skips_exactly_its_committed_results(table_jobs, capsys):
    assert sweep.select_unfinished(table_jobs["salient/tasks"], overwrite=False) == []
    skipped = re.findall("skipped (.*): it comes from commit", capsys.readouterr().out)
    assert set(map(Path, skipped)) == set(ROOT.glob("results/salient/tasks/*.json"))
