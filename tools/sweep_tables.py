"""The named tables of tools.sweep: the runs behind each table of the docs."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tools.table import ABLATION_STEPS, PAPER, ROOT


class Run(NamedTuple):
    env_id: str
    seed: int
    name: str = ""  # --exp-name, if it is not the script's stem
    flags: str = ""
    script: Path | None = None  # None for the main script of env_id's benchmark

    @property
    def script_path(self) -> Path:
        is_safety_gym = self.env_id.lower().startswith("safety") and ":" not in self.env_id
        return self.script or ROOT / ("stica_safety_gym.py" if is_safety_gym else "stica_ocvrl.py")

    @property
    def title(self) -> str:
        task = re.sub(r"[^\w.]", "-", self.env_id).lstrip(".-")
        return f"{task}__{self.name or self.script_path.stem}__{self.seed}"

    @property
    def seedless_argv(self) -> tuple[str, ...]:
        named = ["--exp-name", self.name] if self.name else []
        return os.path.relpath(self.script_path), "--env-id", self.env_id, *named, *shlex.split(self.flags)

    @property
    def argv(self) -> tuple[str, ...]:
        return *self.seedless_argv, "--seed", str(self.seed)


PUBLIC_TASKS = {
    "minigrid:MiniGrid-DoorKey-5x5-v0": "--total-timesteps 30000",
    "gymnasium_robotics:PointMaze_OpenDense-v3": (
        """--total-timesteps 20000 --action-repeat 5 --env-kwargs '{"width": 128, "height": 128}'"""
    ),
}
THREE_SEEDS = ["SafetyPointButton1", "SafetyCarButton1", "ObjectGoal", "ObjectInteraction", "ObjectReaching"]

# The flag that turns each departure off
SHARED_OFF = dict(
    whitened_loss="--no-whitened-loss",
    noise_correlation="--noise-correlation 0",
    paired_rollouts="--no-paired-rollouts",
    reward_scale="--reward-scale 1",
)
HINGE_OFF = dict(entropy_hinge="--no-entropy-hinge")
SPARSE_OFF = dict(two_hot_reward="--no-two-hot-reward", ending_share="--ending-share 0")
CONTACT_OFF = dict(
    merged_slots="--merge-threshold 0",
    noiseless_dynamics="--no-noiseless-dynamics",
    rotary_slots="--no-rotary-slots",
    outlier_scale="--outlier-scale 0",
)
DEFAULT_OFF = dict(
    invariant_slots="--no-invariant-slots",
    background_first="--no-background-first",
    mask_losses="--mask-coef 0",
    soft_latents="--no-soft-latents",
)
CORRECTION_OFF = dict(value_correction="--no-value-correction")
SEARCH_OFF = CORRECTION_OFF | dict(habit="--habit-coef 0")
SEARCH_FLAGS = " ".join(SEARCH_OFF.values())
JOINTLY_OFF = dict(  # since one departure may make up for the lack of another. These have one seed.
    search_departures=SEARCH_FLAGS,
    policy_departures=f"{SHARED_OFF['noise_correlation']} {SHARED_OFF['paired_rollouts']} {SEARCH_FLAGS}",
)


def make_comparison(env_id: str, off_flags: dict[str, str], seed: int) -> list[Run]:
    """Every departure of `off_flags` on, then each off in turn."""
    flags = {"defaults": ""} | {f"no_{name}": off for name, off in off_flags.items()}
    shared = "--total-timesteps 40000 --eval-every 40000"
    shared += " --noiseless-dynamics" if "noiseless_dynamics" in off_flags else ""  # a later flag overrides it
    return [Run(env_id, seed, name, f"{shared} {off}") for name, off in flags.items()]


def make_ablations(env_id: str, names: str, seed_count: int) -> list[Run]:
    return [
        Run(env_id, seed, flags=f"--total-timesteps {ABLATION_STEPS}", script=ROOT / f"ablations/{name}.py")
        for seed in range(1, seed_count + 1)
        for name in names.split()
    ]


SWEEPS = dict(
    tasks=[
        *(Run(env_id, 1) for env_id in PAPER),
        *(Run(env_id, seed) for seed in (2, 3) for env_id in THREE_SEEDS),
    ],
    departures=[
        run
        for seed in (11, 12)  # these runs inform choices, so their seeds are not reported ones
        for env_id, off_flags in dict(  # each on a task that has the problem which it addresses
            SafetyPointButton1=DEFAULT_OFF | SHARED_OFF | HINGE_OFF | CORRECTION_OFF | JOINTLY_OFF,
            SafetyCarGoal1=SEARCH_OFF | JOINTLY_OFF,
            ObjectInteraction=SPARSE_OFF | CONTACT_OFF,
        ).items()
        for run in make_comparison(env_id, off_flags, seed)
        if seed == 11 or run.name.removeprefix("no_") not in JOINTLY_OFF
    ],
    ablations=[
        *make_ablations("SafetyPointButton1", "full no_ca no_br", seed_count=5),
        *make_ablations("SafetyPointButton1", "no_ca_br no_ca_br_tp_tv twm", seed_count=1),
        *make_ablations("SafetyCarButton1", "full no_ca", seed_count=3),
    ],
    own_tasks=[
        Run(env_id, seed, flags=f"{flags} --eval-episodes 50")
        for seed in (1, 2)
        for env_id, flags in PUBLIC_TASKS.items()
    ],
    race=[Run("SafetyPointGoal1", 1, flags="--total-timesteps 50000")],  # tools.race trains the opponent
)
SWEEPS["salient/tasks"] = [
    run._replace(script=ROOT / "ablations/salient.py")
    for run in (*SWEEPS["tasks"], Run("SafetyPointGoal1", 2), Run("SafetyPointGoal1", 3))
]
