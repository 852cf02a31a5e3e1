"""Copy a run's weights, without its replay and optimisers, to a directory that --evaluate opens.

python -m tools.export runs/NAME pretrained/ObjectGoal

Its recorded.npz has each network's response to eight frames, which a test compares with that of later code.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from ablations.launch import USER_ERRORS
from stica_ocvrl import UserError, print_warning, read_checkpoint, resolve_run_directory
from stica_safety_gym import UserError as SafetyGymUserError
from tools.agents import open_run


def open_agent(run: Path) -> tuple[Any, dict[str, Any]]:
    return open_run(run)[1:]


@torch.no_grad()
def compute_responses(agent: Any, frames: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
    """Each network's output for uint8 `frames` and their latents. `z` is given, so that no argmax tie can change it."""
    torch.manual_seed(0)  # a variant's encoder may sample its initial slots
    latents, zeros = torch.tensor(z), torch.zeros(1, len(z))
    prediction, _ = agent.dynamics(zeros, latents[None], torch.zeros(1, len(z), agent.action_size), zeros)
    outputs = dict(
        encoder=agent.encode(torch.tensor(frames)).exp(),
        decoder=agent.decoder(latents).frame.mean(-1),
        dynamics=prediction.logits.exp(),
        reward=prediction.reward,
        policy=agent.policy(latents).output,
        value=agent.value(latents).output,
    )
    return {name: output.numpy() for name, output in outputs.items()}


def record_responses(directory: Path, obs: torch.Tensor) -> None:
    agent, _ = open_agent(directory)
    inputs: dict[str, Any] = dict(frames=obs.numpy(), z=agent.select_latent(agent.encode(obs).detach()).numpy())
    np.savez_compressed(directory / "recorded.npz", allow_pickle=False, **inputs, **compute_responses(agent, **inputs))


def has_evaluated_weights(state: dict[str, Any]) -> bool:
    """Whether the last evaluation scored these weights. The warm-up changes them without taking a step."""
    step, progress = state["replay"]["count"], state["progress"]
    in_warmup = step == state["args"]["learning_starts"] and progress["warmup_updates"] > 0
    return any(entry["step"] == step for entry in progress["evaluations"]) and not in_warmup


def make_result(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The contents of result.json. The run's own file can be older or newer than its checkpoint."""
    progress, variant = checkpoint["progress"], dict(variant=checkpoint["variant"]) if checkpoint["format"] >= 5 else {}
    curves = {key: progress[key] for key in ("evaluations", "training") if key in progress}
    return dict(args=checkpoint["args"]) | variant | progress["origin"] | curves


def export(run: Path, output_directory: Path, /) -> None:
    """Write checkpoint.pt, result.json, code/, and in recorded.npz the networks' responses to up to eight frames.

    Args:
        run: a run directory of either script, or of a variant
        output_directory: a directory that does not exist yet
    """
    run, output_directory = resolve_run_directory(run), output_directory.expanduser()
    if output_directory.exists():
        raise FileExistsError(f"{output_directory} exists")
    if "optimizers" not in (state := read_checkpoint(run)):
        raise UserError(f"{run} is an export already")
    if not (step := state["replay"]["count"]):
        raise UserError(f"{run} has taken no step")
    kept_keys = "format", "variant", "args", "action_space", "agent", "progress"
    checkpoint = {key: state[key] for key in kept_keys if key in state} | dict(replay=dict(count=step))
    if not has_evaluated_weights(state):
        print_warning(f"the weights of step {step} were not evaluated, so the export has no scores. Use --evaluate.")
        checkpoint["progress"] = state["progress"] | dict(evaluations=[])
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=output_directory.parent) as temporary:
        (draft := Path(temporary, "export")).mkdir()
        torch.save(checkpoint, draft / "checkpoint.pt")
        (draft / "result.json").write_text(json.dumps(make_result(checkpoint), indent=1) + "\n")
        if (run / "code").exists():
            (run / "code").copy_into(draft, follow_symlinks=False)
        try:
            record_responses(draft, state["replay"]["columns"][0][-400::50])
        except (UserError, SafetyGymUserError) as error:
            print_warning(f"recorded.npz is not written: {error}")
        draft.rename(output_directory)


if __name__ == "__main__":
    try:
        tyro.cli(export)
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
