"""Measure a trained agent's components one at a time: slots, dynamics, reward and causality scores.

    python -m tools.diagnose runs/NAME

It runs new episodes, alternating the policy and random actions. A task without true masks gets the figures of the
dynamics and the reward alone. Read the figures in this order:

recall_KIND           should be near 1. An object is recalled if the reconstruction's colour error there is under half
                      of the empty scene's. `sample_counts` has the number of objects behind each figure.
foreground_ari_*      the adjusted Rand index of the encoder's attention or the decoder's masks, on the objects' pixels
                      in frames with several objects. The background is one more cluster, except in *_among_slots.
                      *_untrained has initial weights and the run's fitted whitening, and should be far lower.
has_slot_*            should be near 1 for the target. An object has a slot if one draws a tenth of it, with half of its
                      mask within 2 pixels of it. On Safety Gym, *_target_of_*_pixels splits it by the visible size.
next_latent_accuracy  *_predicted should be near or above *_copied, which repeats the last latent.
*_correlation         of the predicted reward or discount with the real one. It should exceed *_copied.
*_causality_*         the mean score of the target's slot, of other objects' and of empty ones (under one pixel).
*_auc_*               the probability that the target's slot scores higher than another object's, or an empty slot.
"""

import itertools
import json
import math
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from scipy.stats import mannwhitneyu
from torch import Tensor

import stica_safety_gym
from ablations.launch import USER_ERRORS
from stica_ocvrl import (
    ENV_IDS,
    TransitionBatch,
    UserError,
    Worker,
    argmax_one_hot,
    get_commit,
    get_episode_seed,
    match_slots,
)
from tools.agents import open_task
from tools.truth import AGENT, BACKGROUND, TARGET, get_object_kinds, render_background, render_labels

MIN_PIXEL_COUNTS = {"1_to_3": 1, "4_to_15": 4, "16_to_63": 16, "64_or_more": 64}  # bins of the target's size
CHUNK_SIZE = 32  # steps per forward pass
Samples = defaultdict[str, list]  # each figure is the mean of its samples


class LabelledFrame(NamedTuple):
    obs: np.ndarray
    labels: np.ndarray
    background: np.ndarray
    kinds: dict[int, list[str]]


def has_true_masks(env_id: str) -> bool:
    return env_id in ENV_IDS + stica_safety_gym.ENV_IDS


def collect_episode(
    agent: Any, env: Any, seed: int, random: bool, max_steps: int
) -> tuple[TransitionBatch, list[LabelledFrame], bool]:
    """The transitions, the frames if the task has true masks, and whether `max_steps` cut the episode."""
    worker, task = Worker(agent, env, episode=0), env.unwrapped
    worker.reset(seed)
    rows: list[tuple] = []
    frames, done = [], False
    noise, random_action = torch.randn(1, agent.action_size), agent.sample_random_action()
    while not done and len(rows) < max_steps:
        noise, last_reward = agent.advance_noise(noise), agent.transform_reward(worker.last_reward)
        (logits,), (action,) = agent.act(worker.obs[None], noise)
        if random:
            resample = torch.rand(()) < 1 / agent.args.random_hold
            action = random_action = agent.sample_random_action() if resample else random_action
        if has_true_masks(agent.args.env_id):
            frames.append(
                LabelledFrame(worker.obs, render_labels(task), render_background(task), get_object_kinds(task))
            )
        reward, terminated, truncated = worker.step(action)
        rows.append((logits, last_reward, action, agent.transform_reward(reward), terminated, 0))
        done = terminated or truncated
    columns = (torch.stack([torch.as_tensor(x) for x in column]) for column in zip(*rows, strict=True))
    return TransitionBatch(*columns), frames, not done


def compute_adjusted_rand_index(expected: np.ndarray, actual: np.ndarray) -> float:
    table = np.zeros((expected.max() + 1, actual.max() + 1))
    np.add.at(table, (expected, actual), 1)
    both, rows, columns, total = ((x * (x - 1) / 2).sum() for x in (table, table.sum(1), table.sum(0), table.sum()))
    chance, best = rows * columns / total, (rows + columns) / 2
    return 1.0 if best == chance else float((both - chance) / (best - chance))


def compute_foreground_ari(labels: np.ndarray, masks: np.ndarray) -> tuple[float, float]:
    """Of slot masks (n, 64, 64): with their remainder, the background, as one more cluster, and without it."""
    expected, shares = labels[labels != BACKGROUND], masks[:, labels != BACKGROUND]
    with_background = compute_adjusted_rand_index(expected, np.vstack([shares, 1 - shares.sum(0)]).argmax(0))
    return with_background, compute_adjusted_rand_index(expected, shares.argmax(0))


def dilate_mask(mask: np.ndarray) -> np.ndarray:
    """By 2 pixels, to tolerate a reconstruction that is slightly displaced."""
    return cv2.dilate(mask.astype(np.uint8), np.ones((5, 5), np.uint8)).astype(bool)


def find_object_slot(object_mask: np.ndarray, masks: np.ndarray) -> int | None:
    """Of the slots whose masks (n, 64, 64) lie mostly on an object, the one that draws the most, if a tenth of it."""
    overlap = masks[:, dilate_mask(object_mask)].sum(1)
    overlap = overlap * (overlap > masks.sum((1, 2)) / 2)
    return int(overlap.argmax()) if overlap.max() > object_mask.sum() / 10 else None


def is_recalled(frame: LabelledFrame, label: int, reconstruction: np.ndarray) -> bool:
    """Whether the reconstruction's summed colour error around the object is under half of the background's."""
    region = dilate_mask(frame.labels == label) & np.isin(frame.labels, [label, BACKGROUND])
    errors = ((image - frame.obs.astype(float))[region].sum(0) for image in (reconstruction, frame.background))
    reconstruction_error, background_error = map(np.linalg.norm, errors)
    return bool(reconstruction_error < background_error / 2)


def make_untrained_agent(variant: Any, agent: Any) -> Any:
    """Initial parameters, with the buffers of `agent`, which hold the fitted whitening."""
    untrained = variant.make_agent(agent.args, agent.action_space)
    untrained.load_state_dict(dict(agent.named_buffers()), strict=False)
    return untrained


def measure_segmentation(agent: Any, frames: list[LabelledFrame], samples: Samples, suffix: str = "") -> None:
    obs = torch.tensor(np.stack([frame.obs for frame in frames]))
    logits, attention, _ = agent.encoder(agent.center_frames(agent.preprocess_obs(obs)))
    sources = dict(masks=agent.decoder(agent.select_latent(logits)).masks[:, :, 0])
    if attention is not None:
        grid = attention.unflatten(-1, (math.isqrt(attention.shape[-1]), -1))
        sources["attention"] = F.interpolate(grid, 64, mode="bilinear")
    for source, batch in sources.items():
        for frame, masks in zip(frames, batch.numpy(), strict=True):
            if len(np.unique(frame.labels[frame.labels != BACKGROUND])) > 1:
                with_background, among_slots = compute_foreground_ari(frame.labels, masks)
                samples[f"foreground_ari_{source}{suffix}"].append(with_background)
                samples[f"foreground_ari_{source}_among_slots{suffix}"].append(among_slots)


def measure_objects(agent: Any, z: Tensor, frames: list[LabelledFrame], samples: Samples) -> None:
    reconstruction, scores = agent.decoder(z), dict(policy=agent.policy(z).scores, value=agent.value(z).scores)
    images, masks = 255 * reconstruction.frame.permute(0, 2, 3, 1).numpy(), reconstruction.masks[:, :, 0].numpy()
    for network, p in scores.items():  # an empty slot draws less than one pixel
        samples[f"{network}_causality_empty"] += p.numpy()[np.nonzero(masks.sum((2, 3)) < 1)].tolist()
    for t, frame in enumerate(frames):
        for label in np.unique(frame.labels[frame.labels != BACKGROUND]):
            role, object_mask = {TARGET: "target", AGENT: "agent"}.get(label, "others"), frame.labels == label
            slot, recalled = find_object_slot(object_mask, masks[t]), is_recalled(frame, label, images[t])
            samples[f"has_slot_{role}"].append(slot is not None)
            for kind in frame.kinds[label]:
                samples[f"recall_{kind}"].append(recalled)
            for network, p in scores.items() if slot is not None else ():
                samples[f"{network}_causality_{role}"].append(p[t, slot].item())
            if label == TARGET and agent.args.env_id in stica_safety_gym.ENV_IDS:
                size = [name for name, minimum in MIN_PIXEL_COUNTS.items() if object_mask.sum() >= minimum][-1]
                samples[f"has_slot_target_of_{size}_pixels"].append(slot is not None)
                samples[f"recall_target_of_{size}_pixels"].append(recalled)


def measure_dynamics(agent: Any, episode: TransitionBatch, samples: Samples) -> Tensor:
    """Returns the rows (T, 5): reward, its prediction, the last reward, continuation and its prediction."""
    inputs = episode.last_reward, agent.select_latent(episode.logits), episode.action, episode.episode
    memory, predictions = None, []
    for chunk in zip(*(column[None].split(CHUNK_SIZE, 1) for column in inputs), strict=True):
        prediction, memory = agent.dynamics(*chunk, memory)
        predictions.append(prediction[:3])
    logits, reward, discount_logit = (torch.cat(column, 1)[0] for column in zip(*predictions, strict=True))
    for start in range(0, len(logits) - 1, CHUNK_SIZE):  # matching takes n! values per step
        expected = argmax_one_hot(episode.logits[start + 1 :][:CHUNK_SIZE])
        for name, guess in dict(predicted=logits, copied=episode.logits).items():
            matched = match_slots(argmax_one_hot(guess[start:][: len(expected)]), expected, agent.slot_permutations)
            samples[f"next_latent_accuracy_{name}"] += (matched * expected).sum(-1).mean((1, 2)).tolist()
    return torch.stack([episode.reward, reward, episode.last_reward, ~episode.terminated, discount_logit.sigmoid()], 1)


def compute_causality_aucs(samples: Samples) -> dict[str, float]:
    """The probability that the target's slot has a higher score than another object's, or than an empty slot."""
    aucs = {}
    for network, role in itertools.product(("policy", "value"), ("others", "empty")):
        target, rest = samples[f"{network}_causality_target"], samples[f"{network}_causality_{role}"]
        if target and rest:
            aucs[f"{network}_auc_{role}"] = float(mannwhitneyu(target, rest).statistic) / (len(target) * len(rest))
    return aucs


def compute_correlation(a: np.ndarray, b: np.ndarray) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) > 0 and np.ptp(b) > 0 else None


@torch.no_grad()
def diagnose(
    run: Path,
    /,
    steps: int = 3000,
    seed: int = 1000,
    episode_steps: int = 1000,
    env_id: str | None = None,
    env_kwargs: str | None = None,
) -> dict[str, Any]:
    """Measure a run's world model and causality scores on held-out episodes.

    Args:
        run: a run directory of either script, or of a variant
        steps: run episodes until there are this many steps
        seed: seed of the episodes, and of the untrained autoencoder
        episode_steps: cut an episode at this many steps, which bounds the memory; `cut_episodes` counts them
        env_id: the task, if not the run's own; a user's module is imported only if it is given here
        env_kwargs: the task's keyword arguments as JSON, if not the run's
    """
    if min(steps, episode_steps) < 1 or seed < 0:
        raise UserError(
            f"--steps {steps} and --episode-steps {episode_steps} must be at least 1, and --seed {seed} at least 0"
        )
    samples: Samples = defaultdict(list)
    outcomes: list[Tensor] = []  # one entry per episode
    step_count = cut_count = 0
    with open_task(run, env_id, env_kwargs) as (variant, agent, env):
        torch.set_num_threads(agent.args.threads)
        torch.manual_seed(seed)
        untrained = make_untrained_agent(variant, agent)
        while step_count < steps:
            episode_seed = get_episode_seed(seed, len(outcomes), evaluation=True)
            episode, frames, is_cut = collect_episode(agent, env, episode_seed, len(outcomes) % 2 == 1, episode_steps)
            step_count, cut_count = step_count + len(episode.reward), cut_count + is_cut
            for start in range(0, len(frames), CHUNK_SIZE):
                chunk = slice(start, start + CHUNK_SIZE)
                measure_segmentation(agent, frames[chunk], samples)
                measure_segmentation(untrained, frames[chunk], samples, "_untrained")
                measure_objects(agent, agent.select_latent(episode.logits[chunk]), frames[chunk], samples)
            outcomes.append(measure_dynamics(agent, episode, samples))
    reward, predicted_reward, last_reward, continuation, discount = torch.cat(outcomes).T.numpy()
    return dict(
        args={name: getattr(agent.args, name) for name in ("env_id", "exp_name", "seed")},
        **{name: float(np.mean(column)) for name, column in sorted(samples.items()) if column},
        **compute_causality_aucs(samples),
        reward_correlation=compute_correlation(predicted_reward, reward),
        reward_correlation_copied=compute_correlation(last_reward, reward),
        discount_correlation=compute_correlation(discount, continuation),
        episodes=len(outcomes),
        cut_episodes=cut_count,
        sample_counts={name: len(column) for name, column in sorted(samples.items()) if name.startswith("recall")},
    )


if __name__ == "__main__":
    try:
        origin = dict(command=shlex.join(["python", "-m", "tools.diagnose", *sys.argv[1:]]), commit=get_commit())
        print(json.dumps(origin | tyro.cli(diagnose), indent=1))
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
