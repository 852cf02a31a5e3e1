"""Score trained agents on another task, or on a variant of their own, and print a line of JSON for each.

    python -m tools.generalize runs/FIRST runs/SECOND --env-id SafetyPointButton2 >> results/distractors.jsonl
    python -m tools.generalize pretrained/ObjectGoal --env-kwargs '{"num_objects": 5}'

The scores are those of a script's --evaluate on a CPU. The line adds the command, the commit and the run's identity.
"""

import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import tyro

from ablations.launch import USER_ERRORS
from stica_ocvrl import UserError, configure_torch, evaluate, get_commit
from tools.agents import identify_run, open_task


def score_run(run: Path, env_id: str | None, env_kwargs: str | None, episode_count: int | None) -> dict[str, Any]:
    """`trained` describes the run, and `args` the evaluation."""
    state = identify_run(run)[2]
    trained = {name: state["args"][name] for name in ("env_id", "seed")} | dict(step=state["replay"]["count"])
    with open_task(run, env_id, env_kwargs) as (variant, agent, env), tempfile.TemporaryDirectory() as figures:
        args = agent.args
        args.eval_episodes, args.compile = episode_count or args.eval_episodes, False
        configure_torch(args)
        return dict(
            trained=trained | dict(variant=variant.name),
            args=dict(env_id=args.env_id, env_kwargs=env_kwargs),
            **evaluate(agent, env, Path(figures)),
        )


def print_scores(
    runs: list[Path], /, env_id: str | None = None, env_kwargs: str | None = None, eval_episodes: int | None = None
) -> None:
    """Score trained agents on another task, or on a variant of their own.

    Args:
        runs: run directories of either script, or of a variant
        env_id: the task, if not each run's own; a user's module is imported only if it is given here
        env_kwargs: the task's keyword arguments as JSON, if not each run's
        eval_episodes: episodes for each run, if not its own number
    """
    if not runs:
        raise UserError("give at least one run directory")
    if eval_episodes is not None and eval_episodes < 1:
        raise UserError(f"--eval-episodes must be at least 1, not {eval_episodes}")
    origin = dict(command=shlex.join(["python", "-m", "tools.generalize", *sys.argv[1:]]), commit=get_commit())
    for run in runs:
        print(json.dumps(origin | score_run(run, env_id, env_kwargs, eval_episodes)), flush=True)


if __name__ == "__main__":
    try:
        tyro.cli(print_scores)
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
