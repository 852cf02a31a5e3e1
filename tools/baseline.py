"""Score policies that do not learn, on the episodes that a run with the same flags is evaluated on.

    python -m tools.baseline --env-id SafetyPointButton1 >> results/baselines.jsonl

One is uniformly random. On Safety Gym another steers toward green pixels, and on a user's task one is the best
constant action.
"""

import json
import shlex
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import stica_safety_gym
from ablations.launch import USER_ERRORS, select_benchmark_module

GREEN_MARGIN = 20  # by which a target's green channel exceeds its other two; the Goal tasks' target is translucent


def list_constant_actions(agent: Any) -> Tensor:
    """Every discrete action, or else the centre of the box and of each of its faces."""
    axes = torch.eye(agent.action_size)
    return axes if agent.discrete else torch.cat([0 * axes[:1], axes, -axes])


def steer_toward_green(frame: np.ndarray, is_car: bool) -> Tensor:
    """Drive toward the green pixels' mean column, or turn left in place if there are none."""
    red, green, blue = np.moveaxis(frame.astype(int), -1, 0)
    _, columns = np.nonzero(green > np.maximum(red, blue) + GREEN_MARGIN)
    forward, left = (1.0, 2 * (31.5 - columns.mean()) / 32) if len(columns) else (0.0, 1.0)
    action = [forward + left, forward - left] if is_car else [forward, left]  # Car's are its right and left wheels
    return torch.tensor(action, dtype=torch.float32).clamp(-1, 1)


def measure_baselines(argv: list[str]) -> dict[str, Any]:
    script = select_benchmark_module(argv)
    args, _ = script.parse_args(argv)
    torch.manual_seed(args.seed)
    with script.make_env(args.env_id, args) as env:
        agent = script.Agent(args, env.action_space)

        def compute_mean_return(get_action: Callable[[np.ndarray], Tensor]) -> float:
            agent.act = lambda obs, _: (None, get_action(obs[0])[None])
            seeds = (script.get_episode_seed(args.seed, index, evaluation=True) for index in range(args.eval_episodes))
            return statistics.mean(script.run_eval_episode(agent, env, seed).scores["return"] for seed in seeds)

        def compute_constant_return(action: Tensor) -> float:
            return compute_mean_return(lambda _: action)

        scores = dict(random=compute_mean_return(lambda _: agent.sample_random_action()))
        if args.env_id in stica_safety_gym.ENV_IDS:
            scores["scripted"] = compute_mean_return(lambda frame: steer_toward_green(frame, "Car" in args.env_id))
        elif args.env_id not in script.ENV_IDS:
            scores["constant"] = max(map(compute_constant_return, list_constant_actions(agent)))
    return dict(
        args={name: getattr(args, name) for name in ("env_id", "seed", "eval_episodes")},
        command=shlex.join(["python", "-m", "tools.baseline", *argv]),
        commit=script.get_commit(),
        **scores,
    )


if __name__ == "__main__":
    try:
        print(json.dumps(measure_baselines(sys.argv[1:])))
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
