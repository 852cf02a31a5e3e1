"""Wrote runs.tar.xz and defaults.json with release 0.7.0. They are never replaced.

PYTHONPATH=RELEASE:RELEASE/ablations:RELEASE/tests python generate.py   # RELEASE is a checkout of c1b6227
"""

import importlib
import json
import signal
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch

from launch import parent
from tools import export

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
FLAGS = (
    "--total-timesteps 8 --learning-starts 6 --warmup-updates 1 --updates-per-step 0.5 --eval-episodes 1 --no-cuda "
    "--batch-size 4 --autoencoder-windows 2 --history-length 3 --imagination-batch 4 --imagination-horizon 2 "
    "--num-slots 2 --slot-size 4 --encoder-channels 1 --decoder-channels 2 --autoencoder-units 2 --dynamics-dim 8 "
    "--dynamics-feedforward 2 --num-heads 1 --predictor-units 2 --policy-dim 8 --policy-feedforward 2 "
    "--causality-units 2 --dynamics-layers 2 --policy-layers 2 --policy-lr 0.1 --value-lr 0.1 --env-id ObjectGoal"
)
RUNS = {name: (name, "") for name in ("full", "no_ca", "no_br", "no_ca_br", "no_ca_br_tp_tv", "twm")} | dict(
    safety_gym=(None, "--env-id SafetyPointButton1 --carry-reward"),
    paper=(None, "--preset paper --encoder-channels 3"),
    own_task=(None, "--env-id own_tasks:Fetch-v0"),
    random_phase=(None, "--learning-starts 101 --total-timesteps 101"),
    warmup=(None, "--warmup-updates 2"),
)


def train_run(name, ablation, flags):
    argv = [*FLAGS.split(), *flags.split()]
    sys.argv, script = [f"ablations/{ablation}.py" if ablation else f"{parent(argv).__name__}.py", *argv], parent(argv)
    owner, method = (script.Learner, "warm_up") if name == "warmup" else (script.Replay, "add")
    original = getattr(owner, method)

    def call_and_stop(*args):
        original(*args)
        signal.raise_signal(signal.SIGTERM)

    with patch.object(owner, method, call_and_stop if name in ("warmup", "random_phase") else original):
        script.main(argv, importlib.import_module(ablation).make_agent if ablation else script.Agent)
    (run,) = Path().glob("runs/*__*")
    return script, run.rename(name)


def record_outputs(script, run):
    agent, state = export.open_agent(run)
    frames, *columns = (column[:4] for column in state["replay"]["columns"])
    torch.manual_seed(0)
    inputs = dict(frames=frames.numpy(), z=script.mode(torch.randn_like(columns[0])).numpy())
    np.savez(run / "recorded.npz", **inputs, **export.responses(agent, **inputs))
    if state["progress"]["updates"]:
        torch.manual_seed(0)
        steps = script.Steps(*(column[None] for column in columns))
        losses = script.world_model_loss(agent, steps, frames[script.fresh(agent.args)[1]])
        (run / "losses.json").write_text(json.dumps({name: loss.item() for name, loss in losses.items()}))


with TemporaryDirectory() as directory, chdir(directory), tarfile.open(OUTPUT_DIRECTORY / "runs.tar.xz", "w:xz") as tar:
    for name, (ablation, flags) in RUNS.items():
        script, run = train_run(name, ablation, flags)
        record_outputs(script, run)
        for path in [run / "checkpoint.pt", run / "recorded.npz", *run.glob("losses.json")]:
            tar.add(path)

defaults = {}
for env_id in ("SafetyPointButton1", "ObjectGoal", "own_tasks:Fetch-v0"):
    for preset in ("small", "paper"):
        argv = ["--env-id", env_id, "--preset", preset, "--exp-name", "defaults"]
        defaults[" ".join(argv)] = parent(argv).settings(parent(argv).parse(argv)[0])
(OUTPUT_DIRECTORY / "defaults.json").write_text(json.dumps(defaults) + "\n")
