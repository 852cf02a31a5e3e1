"""Learning steps per second through the command line, beside an earlier commit's script with its own defaults.

python -m tools.throughput --env-id SafetyPointButton1 --against c1b6227
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ablations.launch import USER_ERRORS, select_benchmark_module
from tools.table import ROOT, format_markdown

LEARNING_STARTS = 5_000


def compute_steps_per_second(run_directory: Path) -> float:
    """From the first logged step after the warm-up to the last before the final evaluation."""
    events = EventAccumulator(str(run_directory)).Reload().Scalars("charts/SPS")
    first, *_, last, _ = (event for event in events if event.step > LEARNING_STARTS)
    return (last.step - first.step) / (last.wall_time - first.wall_time)


def measure_steps_per_second(source: bytes, env_id: str, step_count: int) -> float:
    flags = f"--learning-starts {LEARNING_STARTS} --total-timesteps {LEARNING_STARTS + step_count} --seed 11"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "script.py").write_bytes(source)
        command = [sys.executable, "script.py", "--env-id", env_id, *flags.split()]
        subprocess.run([*command, "--warmup-updates", "100", "--eval-episodes", "1"], cwd=directory, check=True)
        (run_directory,) = Path(directory).glob("runs/*__*")
        return compute_steps_per_second(run_directory)


def compare_throughput(env_id: str = "SafetyPointButton1", against: str = "c1b6227", steps: int = 3_000) -> None:
    """Train briefly with each script in turn, and print the rates and their ratio.

    Args:
        env_id: a task of either benchmark
        against: a commit of this repository; the default is release 0.7.0
        steps: learning steps to time, at least 1,000
    """
    if steps < 1_000:
        raise ValueError(f"--steps must be at least 1000, not {steps}")
    script = select_benchmark_module(["--env-id", env_id])
    env_id, name = script.clean_env_id(env_id), f"{script.__name__}.py"
    sources = subprocess.check_output(["git", "show", f"{against}:{name}"], cwd=ROOT), (ROOT / name).read_bytes()
    earlier, current = (measure_steps_per_second(source, env_id, steps) for source in sources)
    row = [env_id, f"{earlier:.1f}", f"{current:.1f}", f"{current / earlier:.2f}"]
    print(format_markdown(["Steps per second", against, "This checkout", "Ratio"], [row]))
    print(torch.cpu.get_capabilities()["cpu_name"])


if __name__ == "__main__":
    try:
        tyro.cli(compare_throughput)
    except (*USER_ERRORS, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
