"""Draw several runs' slots and attention on the same frames, as in the paper's Figures 6 and 9.

python -m tools.compare runs/FIRST runs/SECOND --out compared.png
"""

import sys
from pathlib import Path
from typing import Any

import torch
import tyro
from PIL import Image

from ablations.launch import USER_ERRORS
from stica_safety_gym import (
    UserError,
    draw_attention,
    get_episode_seed,
    get_slot_images,
    get_task_name,
    make_image_grid,
    run_eval_episode,
)
from tools.agents import open_run, open_task

FRAME_COUNT = 3


def get_label(variant: Any, agent: Any) -> str:
    """A run's --exp-name, unless that is the name of a main script, which release 0.7.0's salient runs have too."""
    return variant.name if agent.args.exp_name.startswith("stica_") else agent.args.exp_name


@torch.no_grad()
def compare(runs: list[Path], seed: int, env_id: str | None = None, env_kwargs: str | None = None) -> Image.Image:
    """A row for each frame and run. The frames are evenly spaced in the recorded steps of the first agent's episode."""
    if not runs:
        raise UserError("give at least one run directory")
    variants, agents, _ = zip(*map(open_run, runs), strict=True)
    if len(tasks := {get_task_name(agent.args.env_id) for agent in agents}) != 1:
        raise UserError(f"give runs of one task, not of {sorted(tasks)}")
    with open_task(runs[0], env_id, env_kwargs) as (_, actor, env):
        torch.manual_seed(seed)
        episode = run_eval_episode(actor, env, get_episode_seed(seed, 0, evaluation=True))
    obs = episode.obs[torch.arange(1, FRAME_COUNT + 1) * len(episode.obs) // (FRAME_COUNT + 1)]
    frames = agents[0].preprocess_obs(obs)
    views, headings = [], ["frame", "reconstruction", "policy attention", "value attention"]
    for agent in agents:
        z = agent.select_latent(agent.encode(obs))
        decoded = agent.decoder(z)
        maps = [draw_attention(frames, network(z).attention, decoded.masks) for network in (agent.policy, agent.value)]
        views.append(torch.stack([frames, decoded.frame, *maps, *get_slot_images(decoded).values()], 1))
    headings += [f"slot {k + 1}" for k in range(max(view.shape[1] for view in views) - len(headings))]
    names = [f"{get_label(*run)} ({index})" for index, run in enumerate(zip(variants, agents, strict=True), 1)]
    rows = {f"{'ABC'[t]}: {name}": view[t] for t in range(FRAME_COUNT) for name, view in zip(names, views, strict=True)}
    return make_image_grid(rows, headings)


def main(
    runs: list[Path],
    /,
    out: Path = Path("compared.png"),
    seed: int = 1000,
    env_id: str | None = None,
    env_kwargs: str | None = None,
) -> None:
    """Write the picture.

    Args:
        runs: run directories of one task, of either script or of the variants
        out: the picture's file
        seed: seed of the episode
        env_id: the task, if not the runs' own; a user's module is imported only if it is given here
        env_kwargs: the task's keyword arguments as JSON, if not the first run's
    """
    compare(runs, seed, env_id, env_kwargs).save(out.expanduser())


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (*USER_ERRORS, ValueError) as error:  # Pillow raises the last for an unknown suffix of --out
        sys.exit(f"error: {error}")
