"""Write tiny runs in a release's checkpoint format. An archive is never replaced.

PYTHONPATH=RELEASE:tests python tests/checkpoint_formats/generate.py   # RELEASE is a checkout of that release

Format 5 is from 942378f, and lacks the Safety Gym run. Format 6 is from d8b1c2b, and 7 from 188b5f0.
"""

import shutil
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import stica_ocvrl
import stica_safety_gym

ARCHIVE = Path(__file__).resolve().with_name(f"{stica_ocvrl.CHECKPOINT_FORMAT}.tar.xz")
FLAGS = (
    "--total-timesteps 44 --num-envs 2 --learning-starts 30 --warmup-updates 1 --dynamics-warmup-updates 1 --no-cuda "
    "--updates-per-step 0.25 --eval-episodes 1 --no-background-first --batch-size 4 --autoencoder-windows 2 "
    "--imagination-batch 4 --imagination-horizon 2 --num-slots 2 --slot-size 4 --encoder-channels 1 --num-heads 1 "
    "--decoder-channels 2 --autoencoder-units 2 --dynamics-dim 8 --dynamics-feedforward 2 --predictor-units 2 "
    "--policy-dim 8 --policy-feedforward 2 --causality-units 2 --no-soap"
)

RUNS = dict(
    benchmark=(stica_ocvrl, "--env-id ObjectGoal"),
    own_task=(stica_ocvrl, "--env-id faulty_tasks:Small-v0"),
    safety_gym=(stica_safety_gym, "--max-episode-steps 40"),
)

with TemporaryDirectory() as directory, chdir(directory), tarfile.open(ARCHIVE, "x:xz") as tar:
    for name, (script, flags) in RUNS.items():
        script.main(f"{FLAGS} {flags}".split())
        (run,) = Path("runs").glob("*__*")
        tar.add(run / "checkpoint.pt", f"{name}/checkpoint.pt")
        shutil.rmtree(run)
