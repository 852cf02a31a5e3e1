"""Open a run of either script, or of a variant in ablations/. No code is imported from the run's directory."""

import contextlib
import importlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from ablations.launch import select_benchmark_module
from stica_ocvrl import UserError, read_checkpoint, seed_global_generators

ABLATIONS = Path(__file__).parents[1] / "ablations"


def load_variant(name: str, script: Any) -> Any:
    """The `script.Variant` of a script in ablations/, or the default one."""
    if name == script.STICA.name:
        return script.STICA
    if name not in [path.stem for path in ABLATIONS.glob("*.py")]:
        raise UserError(f"the run's variant {name!r} has no script in {ABLATIONS}")
    sys.path.insert(0, str(ABLATIONS))
    return importlib.import_module(name).make_variant(script)


def identify_run(run: Path) -> tuple[Any, Any, dict[str, Any]]:
    """A run's main script, variant and migrated checkpoint, which is not yet verified."""
    script, state = select_benchmark_module([f"--evaluate={run}"]), read_checkpoint(run, verify=False)
    variant = load_variant(state["variant"], script)
    return script, variant, script.migrate_checkpoint(state, variant)


def open_run(run: Path) -> tuple[Any, Any, dict[str, Any]]:
    """A run's variant, trained agent and checkpoint, without its environment.

    A user's task saved before format 6 has no action space. A Box of its size gives the networks the same outputs.
    """
    script, variant, state = identify_run(run)
    if state["action_space"]:
        return variant, script.load_agent(run, variant), state
    space = gym.spaces.Box(-1, 1, state["agent"]["dynamics.embed_action.0.weight"].shape[1:])
    return variant, script.load_agent(run, variant, space), state


@contextlib.contextmanager
def open_task(run: Path, env_id: str | None, env_kwargs: str | None) -> Iterator[tuple[Any, Any, Any]]:
    """A run's variant, trained agent and environment. `env_id` and `env_kwargs` act as they do beside --evaluate."""
    script, variant, state = identify_run(run)
    if env_id is None and ":" in (saved_id := state["args"]["env_id"]):
        flag = shlex.join(["--env-id", saved_id])
        raise UserError(f"{run} names a module, which only --env-id imports. If you trust it, add: {flag}")
    flags = {"evaluate": run, "env-id": env_id, "env-kwargs": env_kwargs}
    args, state = script.parse_args(
        [f"--{name}={value}" for name, value in flags.items() if value is not None], variant
    )
    seed_global_generators(args.seed)
    with variant.make_env(args.env_id, args) as env:
        agent = variant.make_agent(args, env.action_space)
        script.load_weights(agent, state)
        yield variant, agent, env
