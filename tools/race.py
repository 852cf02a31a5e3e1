"""Train sheeprl's DreamerV3 on one of our environments for a set time.

sheeprl needs its own environment, with Python 3.13 and an earlier Pillow than requirements.txt allows:

    python3.13 -m venv .venv-dreamer
    .venv-dreamer/bin/pip install sheeprl==0.8.4 mujoco tyro pytorch-optimizer psutil scipy xmltodict
    .venv-dreamer/bin/pip install --no-deps safety-gymnasium==1.0.0
    export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184   # on Linux, this takes a quarter off its updates
    .venv-dreamer/bin/python -m tools.race --env-id SafetyPointGoal1 --minutes 170 --results mine

Each of SETTINGS starts from the 1M size, the smallest in DreamerV3's own configuration. Our runs' seconds include
evaluations and checkpoints, and its do not. The race says nothing of DreamerV3 at its published size on a GPU.
"""

import itertools
import json
import math
import platform
import shlex
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import tyro

from ablations.launch import USER_ERRORS, select_benchmark_module
from stica_ocvrl import CURVE_STEPS, get_commit
from tools.table import ROOT

SETTINGS = dict(  # convolutions take most of an update at 64×64
    plain=[],
    coarse=["env.screen_size=32", "algo.cnn_stages=[2,3,4]"],
    scaled=["env.screen_size=32", "algo.cnn_stages=[2,3,4]", "+env.wrapper.reward_scale=20"],  # our --reward-scale
)
SHARED_OVERRIDES = [  # all others are sheeprl's, which follow Hafner et al. (2025)
    "exp=dreamer_v3_5",
    "algo=dreamer_v3_5_1M",
    "algo.cnn_kernel_size=3",
    "algo.per_rank_batch_size=16",
    "algo.per_rank_sequence_length=16",  # with the published batch and learning rate, an hour would end in the warm-up
    "algo.replay_ratio=0.0625",
    "algo.optimizer.lr=1e-3",
    "algo.optimizer.warmup=100",
    "algo.horizon=7",
    "algo.gamma=0.97",
    "env=default",
    "env.num_envs=1",
    "env.sync_env=True",
    "env.capture_video=False",
    "buffer.size=500000",
    "buffer.memmap=False",
    "checkpoint.every=0",
    "log_root=runs/race",
    "hydra.run.dir=runs/race",
]
EPISODES: list[tuple[int, float, float]] = []  # the step, seconds and return at each one's end


class TimedEnv(gym.Wrapper):
    """Our environment, which records its episodes' unscaled returns. It stops sheeprl, which has no time limit."""

    def __init__(self, env_id: str, seconds: float, reward_scale: float = 1) -> None:
        super().__init__(select_benchmark_module(["--env-id", env_id]).make_env(env_id))
        self.start_time, self.seconds, self.steps, self.total = time.monotonic(), seconds, 0, 0.0
        self.reward_scale = reward_scale

    def step(self, action: Any) -> tuple:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self.steps, self.total, now = self.steps + 1, self.total + float(reward), time.monotonic() - self.start_time
        if terminated or truncated:
            EPISODES.append((self.steps, now, self.total))
            self.total = 0.0
            if now >= self.seconds:
                raise DeadlineReached
        return frame, self.reward_scale * float(reward), terminated, truncated, info


class DeadlineReached(BaseException):
    """Not an Exception, on which sheeprl would restart the environment."""


def compute_training_curve(episodes: list[tuple[int, float, float]]) -> list[dict[str, float]]:
    """From each episode's last step, seconds and return, the mean return per CURVE_STEPS steps, as in result.json."""
    entries = []
    for step, group in itertools.groupby(episodes, lambda episode: math.ceil(episode[0] / CURVE_STEPS) * CURVE_STEPS):
        _, seconds, returns = zip(*group, strict=True)
        mean = round(statistics.mean(returns), 4)
        entries.append({"step": step, "seconds": round(seconds[-1], 1), "episodes": len(returns), "return": mean})
    return entries


def race(
    env_id: str,
    setting: Literal["plain", "coarse", "scaled"] = "scaled",
    minutes: float = 170,
    threads: int = 2,
    seed: int = 1,
    results: Path = ROOT / "results",
) -> None:
    """Write DreamerV3's training curve into the subdirectory race/.

    Args:
        env_id: a task of either benchmark
        setting: the size of the frames and the scale of the rewards, from SETTINGS
        minutes: training stops at the end of the first episode after this time
        threads: CPU threads within each torch operation
        seed: of DreamerV3 and its environment
        results: where the file goes
    """
    env_id = select_benchmark_module(["--env-id", env_id]).clean_env_id(env_id)
    saved = results.expanduser() / "race" / f"{env_id}__dreamerv3_{setting}__{seed}.json"
    if not (0 < minutes < math.inf and threads > 0):
        sys.exit(f"error: --minutes {minutes} and --threads {threads} must be positive and finite")
    if saved.exists():
        sys.exit(f"error: {saved} exists. Give another directory as --results.")
    origin = dict(
        command=shlex.join(["python", "-m", "tools.race", *sys.argv[1:]]),
        commit=get_commit(),
        hardware=f"{torch.cpu.get_capabilities()['cpu_name']}, {platform.system()}, torch {torch.__version__}",
        threads=threads,
        sheeprl=version("sheeprl"),
    )
    saved.parent.mkdir(parents=True, exist_ok=True)
    wrapper = f"{{_target_:{__name__}.TimedEnv,env_id:{env_id},seconds:{60 * minutes}}}"
    overrides = SHARED_OVERRIDES + SETTINGS[setting]
    sys.argv[1:] = [f"+env.wrapper={wrapper}", *overrides, f"env.id={env_id}", f"seed={seed}"]
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as in our scripts
    from sheeprl.cli import run

    try:
        run()
    except DeadlineReached:
        args = dict(env_id=env_id, exp_name="DreamerV3", seed=seed, setting=setting, overrides=overrides)
        args["total_timesteps"] = EPISODES[-1][0]
        saved.write_text(
            json.dumps(dict(args=args, **origin, training=compute_training_curve(EPISODES)), indent=1) + "\n"
        )
        print(saved)


if __name__ == "__main__":
    try:
        tyro.cli(race)
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
