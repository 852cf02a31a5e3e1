"""STICA on Safety Gym, from 64x64 first-person frames (Nishimoto and Matsubara, arXiv 2511.14262).

    python stica_safety_gym.py --env-id SafetyPointButton1   # train; a CPU is enough
    python stica_safety_gym.py --preset paper                # the paper's sizes; needs a GPU
    python stica_safety_gym.py --resume runs/NAME            # continue a run
    python stica_safety_gym.py --evaluate runs/NAME          # score it and draw its figures

Equation, table and figure numbers are the paper's. TWM (Robine et al. 2023) is the agent that it builds on.
Shapes: B batch, T time steps, H imagined steps, n slots, P cells, A action size, D width, nh heads, d head size.
A latent z is (n, 16, 8): for each slot, 16 categoricals of 8 classes.
"""

# /// script
# requires-python = ">=3.15"
# dependencies = [
#   "torch>=2.16", "gymnasium>=1.4", "mujoco>=4.2", "numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22",
#   "opencv-python-headless>=5.1", "pytorch-optimizer>=4.1.2", "pillow>=13.1", "tqdm>=4.70", "psutil>=7.2",
#   "filelock>=4.7", "scipy>=1.18", "safety-gymnasium==1.0.0",
# ]
# [[tool.uv.dependency-metadata]]  # in place of its own pins, which no longer install
# name = "safety-gymnasium"
# version = "1.0.0"
# requires-dist = ["imageio>=2.39", "pyyaml>=6.0.5", "xmltodict>=1.1"]
# ///

import contextlib
import copy
import dataclasses
import difflib
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import json
import math
import os
import platform
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import types
import uuid
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from numpy.typing import ArrayLike
from PIL import Image
from pytorch_optimizer import SOAP
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train STICA. Defaults are the `small` preset, sized for a CPU; any flag overrides its preset."""

    env_id: str = "SafetyPointButton1"  # Safety{Point,Car}{Goal,Button}{1,2}
    green_target: bool = True  # a green target button, as in the paper; the stock one is orange in a green cylinder
    floor_reflection: bool = False  # draw the floor's faint reflection, which makes a step 70% slower
    action_repeat: int = 2  # simulator steps per agent step (Table 3)
    max_episode_steps: int = 0  # truncate an episode at this many simulator steps; 0 for the task's 1,000
    preset: str = "small"  # `small`, or `paper` for Table 3's values with no departure but the entropy hinge
    exp_name: str = Path(sys.argv[0]).stem  # the name of this experiment, used in the run directory's name
    seed: int = 1  # seed of the weights, the episodes and all sampling
    cuda: bool = True  # use a GPU if there is one
    compile: bool = False  # torch.compile, with CUDA graphs and bfloat16 on a GPU, where it is the default
    threads: int = 1  # CPU threads within each torch operation; a seed repeats exactly only with the same number
    resume: Path | None = None  # continue this run directory; a larger --total-timesteps extends it
    evaluate: Path | None = None  # score the weights in this run directory and draw their figures
    init_from: Path | None = None  # start a new run from this run directory's weights and settings
    allow_code_change: bool = False  # resume a run although the code that trained it has been edited
    output_dir: Path | None = None  # parent of the run directory (runs); with --evaluate, the figures' directory
    track: bool = False  # log to Weights & Biases; needs the wandb package
    wandb_project_name: str = "stica"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    version: tyro.conf.FlagCreatePairsOff[bool] = False  # print the version and exit

    # Schedule. Steps are agent steps, summed over the environments.

    total_timesteps: int = 100_000  # steps, the random ones included (Table 3)
    num_envs: int = 8  # environments that act in one batch
    learning_starts: int = 5_000  # random steps before any learning (TWM)
    random_hold: int = 8  # mean repeat count of each random action; 1 resamples every step
    random_episode_steps: int = 50  # truncate random episodes at this length, for more layouts; 0 for no limit
    warmup_updates: int = 2_500  # updates of the autoencoder alone, on the random steps
    dynamics_warmup_updates: int = 600  # then updates of the whole world model, before the policy acts
    updates_per_step: float = 0.06  # updates of the dynamics, policy and value per step
    autoencoder_every: int = 3  # the autoencoder takes part in one update of this many
    reencode_frames: int = 32  # frames whose cached latents each update refreshes, in turn; 0 encodes every batch
    anneal_steps: int = 100_000  # the learning rates and --action-std fall linearly for this many steps
    anneal_to: float = 0.3  # the fraction of their initial values at which they end
    buffer_size: int = 100_000  # steps that the replay holds (TWM: the whole run)
    eval_every: int = 25_000  # steps between evaluations; there is always one at the end
    eval_episodes: int = 10  # episodes per evaluation (section 4.1)
    checkpoint_every: int = 5_000  # steps between checkpoints
    soap: bool = True  # optimise the world model with SOAP (Vyas et al. 2024), in place of AdamW
    actor_critic_soap: bool = False  # and the policy and value

    # Slot autoencoder

    num_slots: int = 6  # n, the slots of a frame
    slot_iterations: int = 4  # Slot Attention iterations (Table 3)
    slot_size: int = 48  # width of a slot and of the features that it attends to
    encoder_channels: int = 24  # channels of the encoder's first convolution
    encoder_layers: int = 2  # convolutions in the encoder; the first two have stride 2
    decoder_channels: int = 32  # channels of the broadcast decoders
    decoder_cells: int = 8  # a slot's latent is broadcast over a square of this many cells a side
    decoder_upsampling: int = 2  # each cell decodes a square of this many points a side
    autoencoder_units: int = 64  # hidden units of the MLPs that work on whole slots
    autoencoder_windows: int = 16  # the autoencoder trains on this many windows of a batch; 0 for all
    autoencoder_frames: int = 1  # and on this many frames at the end of each; 0 for all
    warmup_lr: float = 2e-3  # learning rate of the autoencoder in its warm-up, where it falls to --autoencoder-lr
    autoencoder_lr: float = 4e-4  # learning rate of the autoencoder
    latent_entropy_coef: float = 5.0  # α1, the weight of J_ent in eq. 3 (Table 3)
    latent_cross_coef: float = 0.03  # α2, the weight of J_cross in eq. 3 (Table 3)

    # Dynamics

    dynamics_dim: int = 64  # embedding size of the Transformer-XL
    dynamics_layers: int = 2  # layers of the Transformer-XL
    dynamics_feedforward: int = 64  # feed-forward size of the Transformer-XL
    num_heads: int = 4  # attention heads in all three Transformers (Table 3)
    predictor_layers: int = 1  # hidden layers of the latent, reward and discount predictors
    predictor_units: int = 64  # hidden units of the reward and discount predictors; the latent's has twice as many
    batch_size: int = 48  # B, windows per world-model update
    history_length: int = 4  # T, the steps in a window and the context length of attention
    dynamics_lr: float = 3e-3  # learning rate of the dynamics
    reward_coef: float = 2000.0  # β1, the weight of J_rew in eq. 5; at Table 3's 10, a small model ignores the reward
    discount_coef: float = 50.0  # β2, the weight of J_dis in eq. 5 (Table 3)
    weight_decay: float = 0.05  # decoupled weight decay of the three Transformers

    # Policy and value

    policy_dim: int = 48  # embedding size of the two causal Transformers
    policy_layers: int = 2  # layers of the causal Transformers
    policy_feedforward: int = 48  # feed-forward size of the causal Transformers
    causality_units: int = 32  # units in both hidden layers of the causality-score MLP
    imagination_batch: int = 64  # imagined rollouts per update, rounded up to a multiple of 4 if they are paired
    imagination_horizon: int = 7  # H, the steps in a rollout
    imagination_context: int = 2  # real steps in the memory when a rollout starts; one frame does not show velocity
    gamma: float = 0.97  # γ, the discount factor
    gae_lambda: float = 0.95  # λ of GAE (Table 3)
    norm_adv: bool = True  # standardise the advantages of each batch
    advantage_floor: float = 1e-6  # added to their standard deviation, so that noise is not amplified
    ent_coef: float = 0.03  # weight of the policy's entropy, for discrete actions
    action_std: float = 0.5  # standard deviation of continuous actions, which range over [-1, 1]
    policy_lr: float = 1e-3  # learning rate of the policy
    value_lr: float = 1e-3  # learning rate of the value

    # Departures from the paper (docs/paper.md)

    invariant_slots: bool = True  # attend and decode relative to each slot's position and scale (Biza et al. 2023)
    background_first: bool = True  # fit the background to the median frame before the slots learn
    whitened_loss: bool = True  # whiten the encoder's input and J_rec's error, under a Student-t likelihood
    mask_coef: float = 3.0  # weight of the masks' overlap penalty; 0 also turns off the warm-up's clustering loss
    merge_threshold: float = 0.0  # a slot is emptied if its attention has this cosine with a larger one's; 0 for never
    soft_latents: bool = True  # shrink each one-hot sample toward its categorical's probabilities
    noiseless_dynamics: bool = False  # the dynamics reads probabilities, as in OCVRL runs of releases 0.10 to 0.12
    rotary_slots: bool = False  # with invariant slots, the Transformers attend by the slots' offsets from one another
    outlier_scale: float = 0.0  # nats past which a slot's error in eq. 5 grows only logarithmically; 0 for never
    two_hot_reward: bool = False  # J_rew is a cross-entropy over the rewards -1, 0 and 1, in place of a Normal
    ending_share: float = 0.0  # fraction of the sampled windows that precede a terminal step; 0 for uniform replay
    noise_correlation: float = 0.9  # lag-1 correlation of the noise on continuous actions; 0 for independent noise
    paired_rollouts: bool = True  # for continuous actions, imagine each start as two pairs with opposite noise
    value_correction: bool = True  # predict the value error of the imagined latent, and add it to the imagined reward
    habit_coef: float = 0.1  # weight of the action-consistency loss in states of below-average value; 0 for none
    reward_scale: float = 20.0  # the agent sees tanh(scale * reward), TWM's at 1; 0 for reward / max |reward|
    entropy_hinge: bool = True  # J_ent acts only below a tenth of the maximum entropy, as in TWM


PAPER: dict[str, Any] = dict(
    # Table 3
    num_slots=5,
    slot_size=128,
    dynamics_dim=256,
    dynamics_layers=10,
    dynamics_feedforward=1024,
    predictor_layers=4,
    predictor_units=256,
    policy_dim=256,
    policy_layers=10,
    policy_feedforward=512,
    causality_units=512,
    batch_size=64,
    history_length=16,
    gamma=0.99,
    reward_coef=10.0,
    discount_coef=50.0,
    warmup_lr=1e-4,
    autoencoder_lr=1e-4,
    dynamics_lr=1e-4,
    imagination_batch=400,
    imagination_horizon=15,
    policy_lr=1e-4,
    value_lr=1e-5,
    # Chosen to meet Table 4's parameter count
    encoder_channels=64,
    encoder_layers=4,
    decoder_channels=128,
    decoder_cells=16,
    decoder_upsampling=4,
    autoencoder_units=1568,
    # TWM's code, where the paper is silent: every latent in a batch is freshly encoded, and nothing is annealed
    soap=False,
    actor_critic_soap=False,
    num_envs=1,
    random_hold=1,
    random_episode_steps=0,
    warmup_updates=12_000,
    dynamics_warmup_updates=12_000,
    updates_per_step=1.4,
    autoencoder_every=1,
    autoencoder_windows=0,
    autoencoder_frames=0,
    reencode_frames=0,
    anneal_to=1.0,
    weight_decay=1e-6,
    imagination_context=1,
    norm_adv=False,
    advantage_floor=1e-6,
    ent_coef=0.01,
    # No departure but the entropy hinge: eq. 3 as printed leaves the latents almost uniform
    invariant_slots=False,
    background_first=False,
    whitened_loss=False,
    mask_coef=0.0,
    merge_threshold=0.0,
    soft_latents=False,
    rotary_slots=False,
    outlier_scale=0.0,
    two_hot_reward=False,
    ending_share=0.0,
    noise_correlation=0.0,
    paired_rollouts=False,
    value_correction=False,
    habit_coef=0.0,
    reward_scale=1.0,
)
PRESETS: dict[str, dict[str, Any]] = {"small": {}, "paper": PAPER}


# ================================ Slot autoencoder (eqs. 1 to 3) ================================

CATEGORICALS, CLASSES = 16, 8  # of each slot
LATENT_SIZE = CATEGORICALS * CLASSES
Metrics = dict[str, Tensor]  # a loss, with its terms and diagnostics


def make_mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    hidden = [(nn.Linear(units if i else inputs, units), nn.SiLU()) for i in range(layers)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(units, outputs))


def make_coordinates(size: int, device: torch.device | None = None) -> Tensor:
    """The centres of `size` cells that cover [-1, 1], which is the frame's extent."""
    return torch.linspace(1 / size - 1, 1 - 1 / size, size, device=device)


def make_coordinate_grid(size: int, device: torch.device | None = None) -> Tensor:
    """(size², 2): x and y of each cell of a square, row by row."""
    return torch.cartesian_prod(make_coordinates(size, device), make_coordinates(size, device)).flip(-1)


@torch.compiler.assume_constant_result
def has_bfloat16_gpu() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def autocast_bfloat16(x: Tensor) -> torch.autocast:
    """For the wide layers, with --compile on a GPU. Attention over pixels, output heads and losses stay in float32."""
    enabled = x.is_cuda and torch.compiler.is_compiling() and has_bfloat16_gpu()
    return torch.autocast("cuda", torch.bfloat16, enabled=enabled)


def softmax_short_axis(logits: Tensor) -> Tensor:
    """`logits.softmax(-1)`. On a CPU, a short axis is 13 times as fast when it comes first in memory."""
    return logits.movedim(-1, 0).softmax(0).movedim(0, -1)


def sample_straight_through(logits: Tensor) -> Tensor:
    """`OneHotCategoricalStraightThrough(logits=logits).rsample()`, 8 times as fast by the inverse CDF."""
    probs = softmax_short_axis(logits).contiguous()
    index = (probs.cumsum(-1)[..., :-1] < torch.rand_like(probs[..., :1])).sum(-1, keepdim=True)
    return torch.zeros_like(probs).scatter(-1, index, 1.0) + (probs - probs.detach())


def argmax_one_hot(logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter(-1, logits.max(-1, keepdim=True).indices, 1.0)


def normalize_logits(logits: Tensor) -> Tensor:
    """(..., 128) to log-probabilities (..., 16, 8)."""
    logits = logits.unflatten(-1, (CATEGORICALS, CLASSES))
    if torch.compiler.is_compiling():
        return logits.log_softmax(-1)
    return logits.movedim(-1, 0).log_softmax(0).movedim(0, -1).contiguous()  # the same, and faster on a CPU


class Whitening(nn.Module):
    """Departure: the random steps' median frame, and a colour transform that gives the residuals unit covariance."""

    MIN_STD = 0.06  # of a colour direction, so that one which never varies is not amplified without bound
    median: Tensor
    matrix: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("median", torch.zeros(3, 64, 64))
        self.register_buffer("matrix", torch.eye(3))

    def compute_median(self, frames: Tensor) -> Tensor:
        return frames.median(0).values

    def fit(self, frames: Tensor) -> None:
        self.median.copy_(self.compute_median(frames))
        residuals = (frames - self.median).movedim(1, -1).reshape(-1, 3)
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
        self.matrix.copy_(axes * (variances + self.MIN_STD**2).rsqrt() @ axes.T)

    def forward(self, residuals: Tensor) -> Tensor:
        return (self.matrix.expand(len(residuals), 3, 3) @ residuals.flatten(2)).view_as(residuals)

    def compute_loss(self, error: Tensor) -> Tensor:
        return compute_student_t_loss(self(error), offset=500, weight=1000)


# Departure: Invariant Slot Attention (Biza et al. 2023). A pose is (x, y, log scale in x, log scale in y).
POSE_SIZE = 4
MEAN_LOG_SCALE, LOG_SCALE_RANGE = -1.5, 2.0  # these normalise a pose's scales to about [-1, 1]
LOGIT_GAIN = 10.0  # multiplies the weights from a pose to the logits, and divides those back, to match their step sizes


def compute_pose(weights: Tensor, cells: Tensor) -> Tensor:
    """The mean and standard deviation of cells (P, 2) under attention weights (B, n, P), as poses (B, n, 4)."""
    position = weights @ cells
    variance = (weights @ cells.square() - position.square()).clamp_min(0) + 0.04**2  # at least a pixel
    return torch.cat([position, (variance.log() / 2 - MEAN_LOG_SCALE) / LOG_SCALE_RANGE], -1)


def split_pose(pose: Tensor) -> tuple[Tensor, Tensor]:
    """Position and scale, each (B, n, 2)."""
    return pose[..., :2], (MEAN_LOG_SCALE + LOG_SCALE_RANGE * pose[..., 2:]).clamp(-4, 1).exp()


def make_initial_code() -> tuple[Tensor, Tensor]:
    """Random directions (16, 4) and levels (16, 8), which only initialise linear layers.

    Each categorical starts as a soft quantiser of a random projection of the slot, and each pose layer as
    its inverse. The encoder and the decoder must agree, so the draw does not depend on --seed.
    """
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(CATEGORICALS, POSE_SIZE, generator=generator) * torch.tensor([1, 1, 0.5, 0.5])
    offsets = (torch.rand(CATEGORICALS, 1, generator=generator) - 0.5) * 2 / CLASSES
    return F.normalize(directions), make_coordinates(CLASSES) + offsets


def make_pose_layer() -> nn.Linear:
    """A linear layer from a latent to LOGIT_GAIN times a pose. It starts as the inverse of the initial code."""
    layer, (directions, levels) = nn.Linear(LATENT_SIZE, POSE_SIZE, bias=False), make_initial_code()
    layer.weight.data = LOGIT_GAIN * (directions.pinverse()[..., None] * levels).flatten(1)
    return layer


class PoseHead(nn.Module):
    """A linear layer from a slot and its pose to all 128 logits."""

    PRECISION = 30.0  # of the initial quantisers

    def __init__(self, slot_size: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(slot_size), nn.Linear(slot_size + POSE_SIZE, LATENT_SIZE)
        directions, levels = make_initial_code()
        projection = torch.cat([0.1 * F.normalize(torch.randn(CATEGORICALS, slot_size)), directions / LOGIT_GAIN], 1)
        self.linear.weight.data = self.PRECISION * (levels[..., None] * projection[:, None]).flatten(0, 1)
        self.linear.bias.data = -self.PRECISION * levels.flatten().square() / 2

    def forward(self, slots: Tensor, pose: Tensor) -> Tensor:
        return self.linear(torch.cat([self.norm(slots), LOGIT_GAIN * pose], -1))


def find_duplicate_slots(attention: Tensor, threshold: Tensor) -> Tensor:
    """Departure: (B, n, 1), whether a slot's attention (B, n, P) has a cosine above `threshold` with a larger slot's.

    Spare slots otherwise share an object with its slot, and jump between objects unpredictably.
    """
    directions, area = F.normalize(attention, dim=-1), attention.sum(-1, keepdim=True)
    return ((directions @ directions.mT > threshold) & (area < area.mT)).any(-1, keepdim=True)


class Encoding(NamedTuple):
    logits: Tensor  # (B, n, 16, 8), normalised
    attention: Tensor | None = None  # (B, n, P), each slot's share of each cell of a square grid
    slots: Tensor | None = None  # (B, n, D), Slot Attention's output


class Encoder(nn.Module):
    """Eq. 1: convolutions, then Slot Attention (Locatello et al. 2020), then the logits of each slot's latent."""

    merge_threshold: Tensor | None  # infinite in the warm-up's first half, since untrained slots all attend alike

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.iterations, self.invariant = args.slot_iterations, args.invariant_slots
        n, D, channels = args.num_slots, args.slot_size, args.encoder_channels
        self.convolutions = nn.Sequential(nn.Conv2d(3, channels, 4, 2, 1), nn.ReLU())
        self.convolutions.extend([nn.Conv2d(channels, D, 4, 2, 1), nn.ReLU()])
        for _ in range(args.encoder_layers - 2):
            self.convolutions.extend([nn.Conv2d(D, D, 3, 1, 1), nn.ReLU()])
        self.feature_mlp = nn.Sequential(make_mlp(D, D, 1, D), nn.LayerNorm(D))
        self.initial_slots = nn.Parameter(torch.randn(n, D))
        self.slot_norm, self.query, self.value = nn.LayerNorm(D), nn.Linear(D, D), nn.Linear(D, D, bias=False)
        self.gru = nn.GRUCell(D, D)
        self.slot_mlp = nn.Sequential(nn.LayerNorm(D), make_mlp(D, args.autoencoder_units, 1, D))
        self.register_buffer("merge_threshold", torch.tensor(math.inf) if args.merge_threshold else None)
        self.background_logit = nn.Linear(D, 1) if self.invariant else None
        if self.invariant:
            self.initial_pose = nn.Parameter(F.pad(torch.rand(n, 2) - 0.5, (0, 2), value=0.45))  # wide, anywhere
            self.pose_query, self.pose_value = nn.Linear(D, 2), nn.Linear(4, D, bias=False)
            self.pose_head = PoseHead(D)
        else:
            self.position = nn.Linear(2, D)
            self.head = nn.Identity() if D == LATENT_SIZE else nn.Linear(D, LATENT_SIZE)

    def forward(self, images: Tensor) -> Encoding:
        """images: (B, 3, 64, 64), centred."""
        B, n, D = len(images), *self.initial_slots.shape
        cells = make_coordinate_grid(16, images.device)
        with autocast_bfloat16(images):
            features = self.convolutions(images.contiguous(memory_format=torch.channels_last)).flatten(2).mT
            features = self.feature_mlp(features if self.invariant else features + self.position(cells))
        features, slots = features.float(), self.initial_slots.expand(B, n, D)  # (B, P, D), (B, n, D)
        pose = self.initial_pose.expand(B, n, POSE_SIZE) if self.invariant else None
        # The background competes for each cell too, so that a slot's pose is that of its object alone.
        background = [] if self.background_logit is None else [self.background_logit(features).mT]
        duplicate_mask = None

        for iteration in range(self.iterations):
            normed = self.slot_norm(slots)
            logits = self.query(normed) @ features.mT / math.sqrt(D)  # (B, n, P)
            if pose is not None:
                logits = logits + self.compute_position_logits(normed, pose, cells)
            if duplicate_mask is not None:
                logits = logits.masked_fill(duplicate_mask, -math.inf)
            attention = torch.cat([logits, *background], 1).softmax(1)[:, :n]  # the slots compete for each cell
            if self.merge_threshold is not None and iteration == self.iterations - 2:  # departure
                duplicate_mask = find_duplicate_slots(attention, self.merge_threshold)
            area = attention.sum(-1, keepdim=True)
            weights = attention / (area + 1e-3)
            updates = self.value(weights @ features)  # equals the mean of the cells' values, and costs n in place of P
            if pose is not None:
                pose = compute_pose(weights, cells)
                updates = updates + self.pose_value(
                    torch.cat([2 * pose[..., 2:], (area + 0.05).log() / 2, area.tanh()], -1)
                )
            slots = self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view(B, n, D)
            slots = slots + self.slot_mlp(slots)
        logits = self.head(slots) if pose is None else self.pose_head(slots, pose)
        if duplicate_mask is not None:  # an empty slot's latent is uniform
            logits = logits.masked_fill(duplicate_mask, 0.0)
        return Encoding(normalize_logits(logits), attention, slots)

    def compute_position_logits(self, slots: Tensor, pose: Tensor, cells: Tensor) -> Tensor:
        """(B, n, P): each slot's query sets a bias, and a penalty on the squared distance in the slot's own frame."""
        (position, scale), (penalty, bias) = split_pose(pose), self.pose_query(slots).split(1, -1)
        dx, dy = ((cells[:16, 0] - position[..., None]) / scale[..., None]).square().unbind(-2)
        penalty = F.softplus(penalty) / 2
        return ((bias - penalty * dy)[..., :, None] - (penalty * dx)[..., None, :]).flatten(-2)


def place_in_frame(images: Tensor, pose: Tensor) -> Tensor:
    """Resample images (B, n, C, K, K) from each slot's own frame to (B, n, C, 64, 64), bilinearly.

    The K points of an axis are dense within three scales of the position, and ever sparser beyond, so that they span
    the frame. This is `grid_sample`, as one matrix product per axis.
    """
    K, (position, scale) = images.shape[-1], split_pose(pose)
    source = ((make_coordinates(64, pose.device) - position[..., None]) / (3 * scale[..., None])).tanh() * (1 - 1 / K)
    along_x, along_y = F.relu(1 - (source[..., None] - make_coordinates(K, pose.device)).abs() * K / 2).unbind(2)
    return ((along_y[:, :, None] @ images).flatten(2, 3) @ along_x.mT).unflatten(2, (-1, 64))


class Reconstruction(NamedTuple):
    frame: Tensor  # (B, 3, 64, 64)
    rgb: Tensor  # (B, n, 3, 64, 64), the slots' images
    masks: Tensor  # (B, n, 1, 64, 64), the slots' M; the background has the remainder
    background: Tensor  # (3, 64, 64)


class Decoder(nn.Module):
    """Eqs. 1 and 2: spatial broadcast decoders draw each slot and the background, and masks mix them."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.cells, self.upsampling, D = args.decoder_cells, args.decoder_upsampling, args.decoder_channels
        self.latent_mlp = make_mlp(LATENT_SIZE, args.autoencoder_units, args.encoder_layers - 1, D)
        self.position_mlp = make_mlp(2, D, 1, D)
        self.slot_decoder = nn.Sequential(nn.ReLU(), nn.Linear(D, D), nn.ReLU(), nn.Linear(D, 4 * self.upsampling**2))
        self.z_bg = nn.Parameter(torch.zeros(D))
        self.background_position = nn.Parameter(torch.randn(16 * 16, D))
        self.background_decoder = make_mlp(D, 2 * D, 1, 3 * 4 * 4)
        self.pose = make_pose_layer() if args.invariant_slots else None

    def forward(self, z: Tensor) -> Reconstruction:
        z, cells = z.flatten(-2), make_coordinate_grid(self.cells, z.device)
        with autocast_bfloat16(z):
            decoded = self.slot_decoder(self.latent_mlp(z)[:, :, None] + self.position_mlp(4 * cells))
        decoded = F.pixel_shuffle(decoded.float().mT.unflatten(-1, (self.cells, self.cells)), self.upsampling)
        rgb, m = 0.5 + decoded[:, :, :3], 4 * decoded[:, :, 3:]  # (B, n, channels, K, K)
        if self.pose is not None:  # departure: the latent gives a pose, around which an untrained mask is a blob
            m = m - 12 * make_coordinate_grid(m.shape[-1], z.device).square().sum(-1).view(m.shape[-2:])
            rgb, m = (place_in_frame(x, self.pose(z) / LOGIT_GAIN) for x in (rgb, m))
        elif m.shape[-1] != 64:
            rgb, m = (F.interpolate(x, (x.shape[2], 64, 64), mode="trilinear") for x in (rgb, m))
        return self.mix_layers(rgb, m)

    def decode_background(self) -> Tensor:
        decoded = self.background_decoder(self.z_bg + self.background_position)
        return 0.5 + F.pixel_shuffle(decoded.T.unflatten(-1, (16, 16)), 4)

    def mix_layers(self, rgb: Tensor, m: Tensor) -> Reconstruction:
        """Eq. 2, from the slots' images (B, n, 3, 64, 64) and mask logits (B, n, 1, 64, 64)."""
        background, m_bg = self.decode_background(), torch.zeros_like(m[:, :1])
        M, M_bg = torch.cat([m, m_bg], 1).softmax(1).split([m.shape[1], 1], 1)
        return Reconstruction((M * rgb).sum(1) + M_bg[:, 0] * background, rgb, M, background)


def compute_cross_entropy(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """H(p, q) of normalised logits (..., n, 16, 8), summed over slots and categoricals."""
    return -(p_logits.exp() * q_logits).sum((-1, -2, -3))


MAX_ENUMERATED_SLOTS = 8  # up to here, trying all n! permutations is one matrix product


@torch.compiler.disable
def solve_assignment(distance: Tensor) -> Tensor:
    """For each cost matrix of (..., n, n), each row's column (..., n) in the assignment of least total cost."""
    from scipy.optimize import linear_sum_assignment  # here, since its import would slow every start

    columns = [linear_sum_assignment(cost)[1] for cost in distance.nan_to_num().flatten(0, -3).cpu().numpy()]
    return torch.tensor(np.stack(columns), device=distance.device).view(distance.shape[:-1])


def match_slots(prior: Tensor, posterior: Tensor, permutations: Tensor | None, min_logit: float = -math.inf) -> Tensor:
    """Reorder the prior's slots to minimise the logits' L1 distance: by one of `permutations` (n!, n), or by any."""
    with torch.no_grad():
        distance = torch.cdist(posterior.flatten(-2).clamp_min(min_logit), prior.flatten(-2).clamp_min(min_logit), p=1)
        if permutations is None:
            order = solve_assignment(distance[None])[0]
        else:
            totals = distance.flatten(-2) @ F.one_hot(permutations, permutations.shape[1]).flatten(1).T.float()
            order = permutations[totals.argmin(-1)]
    return prior.gather(-3, order[..., None, None].expand_as(prior))


def compute_student_t_loss(residuals: Tensor, offset: float, weight: float) -> Tensor:
    """A multivariate Student-t's negative log-likelihood for each sample, up to `weight` and a constant."""
    return weight * (residuals.square().flatten(1).sum(1) / offset).log1p().mean()


def compute_clustering_loss(attention: Tensor, images: Tensor) -> Tensor:
    """Departure: soft k-means. The attention must reconstruct each cell's mean colour from one colour per slot.

    In the warm-up, the decoder's gradient teaches the attention to ignore any colour that it cannot draw yet.
    """
    colours = F.adaptive_avg_pool2d(images, math.isqrt(attention.shape[-1])).flatten(2).mT  # (B, P, 3)
    centroids = attention @ colours / (attention.sum(-1, keepdim=True) + 1e-3)
    return compute_student_t_loss(attention.mT @ centroids - colours, offset=30, weight=300)


def compute_overlap_loss(masks: Tensor) -> Tensor:
    """Departure: the sum of M_j M_k over pixels and pairs of slots j ≠ k. Spare slots otherwise duplicate objects."""
    return (masks.sum(1).square() - masks.square().sum(1)).sum((1, 2, 3)).mean()


def compute_autoencoder_loss(agent: "Agent", frames: Tensor, posterior: Tensor, J_cross: Tensor) -> Metrics:
    """Eq. 3, for frames (B, 3, 64, 64) and their logits. J_cross needs the dynamics, so the caller supplies it."""
    args, reconstruction = agent.args, agent.decoder(agent.sample_latent(posterior))
    error = reconstruction.frame - frames
    # Without the departure, the likelihood is TWM's unit Normal, less its constant.
    J_rec = agent.whitening.compute_loss(error) if args.whitened_loss else 0.5 * error.square().sum((1, 2, 3)).mean()
    entropy = compute_cross_entropy(posterior, posterior).mean()
    max_entropy = args.num_slots * CATEGORICALS * math.log(CLASSES)
    J_ent = F.relu(0.1 - entropy / max_entropy) if args.entropy_hinge else -entropy
    loss = J_rec + args.latent_entropy_coef * J_ent + args.latent_cross_coef * J_cross
    overlap = compute_overlap_loss(reconstruction.masks)
    return dict(
        autoencoder_loss=loss + args.mask_coef * overlap,
        reconstruction_loss=J_rec,
        latent_entropy_loss=J_ent,
        latent_cross_loss=J_cross,
        overlap_loss=overlap,
        latent_entropy=entropy,
    )


# ==================================== Dynamics (eqs. 4 and 5) ====================================


class TransformerBlock(nn.Module):
    """The weights of a pre-norm Transformer layer. The caller computes the attention between its two methods."""

    def __init__(self, dim: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim, bias=False))
        self.out_proj = nn.Linear(dim, dim, bias=False)
        self.ffn_in = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * feedforward))
        self.ffn_out = nn.Linear(feedforward, dim)

    def project_qkv(self, x: Tensor) -> tuple[Tensor, ...]:
        """Tokens (B, L, D) to queries, keys and values, each (B, nh, L, d)."""
        parts = self.in_proj(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return tuple(part.transpose(1, 2).contiguous() for part in parts)

    def apply_residual_and_ffn(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out_proj(attended.transpose(1, 2).flatten(2))
        gate, hidden = self.ffn_in(x).chunk(2, -1)
        return x + self.ffn_out(F.silu(gate) * hidden)


class Memory(NamedTuple):
    """Transformer-XL's memory of S steps: their episodes (B, S), and each layer's keys and values (B, nh, L, d)."""

    episode: Tensor
    keys: list[Tensor]
    values: list[Tensor]

    def resize(self, step_count: int) -> "Memory":
        """Keep the last `step_count` steps, padded with masked ones. One shape lets a rollout compile once."""
        added_steps = step_count - self.episode.shape[1]
        added_tokens = added_steps * (self.keys[0].shape[2] // self.episode.shape[1])
        keys, values = ([F.pad(x, (0, 0, added_tokens, 0)) for x in layers] for layers in (self.keys, self.values))
        return Memory(F.pad(self.episode, (added_steps, 0), value=-1), keys, values)


def make_time_mask(episode: Tensor, step_count: int, context_length: int) -> tuple[Tensor, Tensor]:
    """The additive mask (B, T, S) from the last T = `step_count` of S steps to all S, and their time offsets (T, S).

    A step sees itself and the `context_length` - 1 before it, within its episode.
    """
    times = torch.arange(episode.shape[1], device=episode.device)
    offset = times[-step_count:, None] - times
    visible = (offset >= 0) & (offset < context_length) & (episode[:, -step_count:, None] == episode[:, None])
    return torch.where(visible, 0.0, -math.inf), offset


def compute_relative_attention(
    content_query: Tensor, position_query: Tensor, k: Tensor, position_keys: Tensor, mask: Tensor
) -> Tensor:
    """Transformer-XL's attention weights. Positions count time steps, so all the tokens of a step share one.

    Queries and k: (B, nh, tokens, d). position_keys: (T, S, D). mask: (B, T, S).
    """
    (_, nh, L, d), T = content_query.shape, mask.shape[1]
    content = content_query / math.sqrt(d) @ k.mT
    position_query, position_keys = position_query.unflatten(2, (T, -1)), position_keys.unflatten(-1, (nh, d))
    position = torch.einsum("bhtid,tshd->bhtis", position_query, position_keys / math.sqrt(d)) + mask[:, None, :, None]
    return (content + position.flatten(2, 3).repeat_interleave(L // T, -1)).softmax(-1)


def skip_rotary(x: Tensor, direction: int = 1) -> Tensor:
    return x


def make_rotary_embedding(xy: Tensor, padding: tuple[int, int], d: int) -> Callable[..., Tensor]:
    """Departure: a function that rotates features (B, nh, L, d) by angles proportional to the slots' xy (B, ..., n, 2).

    Rotating queries, keys and values, and rotating the result back, leaves only the offsets between slots.
    `padding` counts the tokens before and after a step's slots, which are not rotated.
    """
    xy = F.pad(xy, (0, 0, *padding)).flatten(1, -2)  # (B, L, 2)
    angles = (xy[..., None] * 2 * torch.arange(1, 1 + min(3, (d - 2) // 4), device=xy.device)).flatten(-2)
    angles = F.pad(angles, (0, d // 2 - angles.shape[-1]))[:, None]  # the other features carry content alone
    cos, sin = angles.cos().tile(2), torch.cat([-angles, angles], -1).sin()
    return lambda x, direction=1: torch.addcmul(x * cos, x.roll(d // 2, -1), sin, value=direction)


class Prediction(NamedTuple):
    logits: Tensor  # (B, T, n, 16, 8), of the next latent
    reward: Tensor  # (B, T), the mean
    discount_logit: Tensor  # (B, T), of a Bernoulli
    reward_logits: Tensor | None = None  # (B, T, 3), of -1, 1 and 0, with --two-hot-reward
    correction: Tensor | None = None  # (B, T), V(real next latent) - V(imagined one), with --value-correction


class Dynamics(nn.Module):
    """Eq. 4: a Transformer-XL (Dai et al. 2019) over each step's tokens r[t-1], z[t]¹ ... z[t]ⁿ, a[t]."""

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__()
        self.args = args
        D, nh, units, layers = args.dynamics_dim, args.num_heads, args.predictor_units, args.predictor_layers
        self.embed_reward = make_mlp(1, D, 1, D)
        self.embed_slot = make_mlp(LATENT_SIZE, D, 1, D)
        self.embed_action = make_mlp(action_size, D, 1, D)
        blocks = (TransformerBlock(D, nh, args.dynamics_feedforward) for _ in range(args.dynamics_layers))
        self.blocks: Any = nn.ModuleList(blocks)
        self.embed_offset = nn.Linear(D, len(self.blocks) * D, bias=False)
        self.content_bias, self.position_bias = (nn.Parameter(torch.zeros(nh, 1, D // nh)) for _ in range(2))
        self.norm = nn.LayerNorm(D)
        self.latent_predictor = make_mlp(D, 2 * units, layers, LATENT_SIZE)
        self.reward_predictor = make_mlp(D, units, layers, 2 if args.two_hot_reward else 1)
        self.discount_predictor = make_mlp(D, units, layers, 1)
        self.correction_predictor = make_mlp(D, units, layers, 1) if args.value_correction else None
        self.pose = make_pose_layer() if args.rotary_slots and args.invariant_slots else None

    def forward(
        self, last_reward: Tensor, z: Tensor, action: Tensor, episode: Tensor, memory: Memory | None = None
    ) -> tuple[Prediction, Memory]:
        """last_reward, episode: (B, T). z: (B, T, n, 16, 8). action: (B, T, A). `memory` holds the steps before."""
        args, z, apply_rotary = self.args, z.flatten(-2), skip_rotary
        reward_token, action_token = self.embed_reward(last_reward[..., None]), self.embed_action(action)
        slot_tokens = self.embed_slot(z)
        if self.pose is not None:  # departure: the rotation hinders attention to the action, so each slot gets it
            xy, slot_tokens = self.pose(z)[..., :2] / LOGIT_GAIN, slot_tokens + action_token[:, :, None]
            apply_rotary = make_rotary_embedding(xy, (1, 1), args.dynamics_dim // args.num_heads)
        tokens = torch.cat([reward_token[:, :, None], slot_tokens, action_token[:, :, None]], 2)
        hidden, memory = self.aggregate(tokens, episode, memory, apply_rotary)
        h, h_prime = hidden[:, :, 1:-1], hidden[:, :, -1]  # the outputs at the slots, and at the action
        # The predictor learns a change of z's logits, which are smoothed if z is a sample.
        skip = (z + 1e-4).log() if args.soft_latents and args.noiseless_dynamics else 0.7 * (z + 0.02).log()
        logits = normalize_logits(skip + self.latent_predictor(h))
        reward, reward_logits = self.predict_reward(h_prime)
        correction = None if self.correction_predictor is None else 0.3 * self.correction_predictor(h_prime)[..., 0]
        return Prediction(logits, reward, self.discount_predictor(h_prime)[..., 0], reward_logits, correction), memory

    def aggregate(
        self, tokens: Tensor, episode: Tensor, memory: Memory | None, apply_rotary: Callable = skip_rotary
    ) -> tuple[Tensor, Memory]:
        """f^h: tokens (B, T, n + 2, D) to hidden states of the same shape, and the memory for the next step."""
        x, keys, values = tokens.flatten(1, 2), [], []
        episode = episode if memory is None else torch.cat([memory.episode, episode], 1)
        mask, offset = make_time_mask(episode, tokens.shape[1], self.args.history_length)
        with autocast_bfloat16(x):
            for i, (block, position_keys) in enumerate(zip(self.blocks, self.encode_offsets(offset), strict=True)):
                q, k, v = block.project_qkv(x)
                k, v = apply_rotary(k), apply_rotary(v)
                if memory is not None:
                    k, v = torch.cat([memory.keys[i], k], 2), torch.cat([memory.values[i], v], 2)
                queries = apply_rotary(q + self.content_bias), q + self.position_bias
                attention = compute_relative_attention(*queries, k, position_keys, mask)
                x = block.apply_residual_and_ffn(x, apply_rotary(attention @ v, -1))
                keys.append(k.detach())
                values.append(v.detach())
        return self.norm(x).view_as(tokens), Memory(episode, keys, values).resize(self.args.history_length - 1)

    def encode_offsets(self, offset: Tensor) -> tuple[Tensor, ...]:
        """Each layer's projection (T, S, D) of the sinusoids of time offsets (T, S)."""
        angles = offset[..., None] * 100 ** -torch.linspace(0, 1, self.args.dynamics_dim // 2, device=offset.device)
        return self.embed_offset(torch.cat([angles.sin(), angles.cos()], -1)).chunk(len(self.blocks), -1)

    def predict_reward(self, h_prime: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self.reward_predictor(h_prime)
        if not self.args.two_hot_reward:
            return output[..., 0], None
        logits = F.pad(output - 4, (0, 1)).log_softmax(-1)  # departure: classes -1, 1 and 0, initially near 0
        return logits[..., 1].exp() - logits[..., 0].exp(), logits


class TransitionBatch(NamedTuple):
    """Rows of the replay. In one row, the agent sees a frame, takes `action`, and gets `reward` for it."""

    logits: Tensor  # (..., n, 16, 8), the encoder's for the frame
    last_reward: Tensor  # the reward of the step before, or 0 at an episode's start
    action: Tensor  # (..., A), one-hot or in [-1, 1]
    reward: Tensor
    terminated: Tensor  # false at a time limit
    episode: Tensor


def compute_correction_error(agent: "Agent", correction: Tensor, posterior: Tensor, prior: Tensor) -> Tensor:
    """Departure: regress `correction` (B, T) on V(posterior) - V(prior).

    An imagined latent never shows an object that may come into view, so imagination alone undervalues searching.
    """
    with torch.no_grad():
        z = agent.imagine_latent(torch.stack([posterior, prior]))
        real, imagined = agent.value(z.flatten(0, 2)).output.view(2, *correction.shape)
    return 0.5 * (correction - (real - imagined)).square()


def compute_outlier_excess(posterior: Tensor, prior: Tensor, scale: float) -> Tensor:
    """Departure: what to subtract from J_cross (B, T), so that each slot's KL counts as scale log(1 + KL / scale).

    A slot that unpredictably gains or loses an object has an error that would dominate that of a pushed object.
    """
    divergence = (posterior.exp() * (posterior - prior)).sum((-1, -2)).clamp_min(0)
    return (divergence - scale * (divergence / scale).log1p()).sum(-1)


def compute_dynamics_loss(agent: "Agent", batch: TransitionBatch) -> tuple[Metrics, Tensor]:
    """Eq. 5 on windows of T + 1 steps. Also returns the matched predictions of the last T, which eq. 3 needs."""
    args, posterior = agent.args, batch.logits[:, 1:].detach()
    now = TransitionBatch(*(column[:, :-1].detach() for column in batch))
    z = now.logits.exp() if args.soft_latents and args.noiseless_dynamics else agent.sample_latent(now.logits)
    prediction, _ = agent.dynamics(now.last_reward, z, now.action, now.episode)
    prior = match_slots(prediction.logits, posterior, agent.slot_permutations, agent.MIN_MATCHED_LOGIT)
    same_episode_mask = batch.episode[:, 1:] == now.episode
    J_cross = (compute_cross_entropy(posterior, prior) * same_episode_mask).mean()
    if prediction.reward_logits is None:
        J_rew = 0.5 * (prediction.reward - now.reward).square().mean()  # a unit Normal, less its constant
    else:
        two_hot = torch.stack([F.relu(-now.reward), F.relu(now.reward), 1 - now.reward.abs()], -1)
        J_rew = -(two_hot * prediction.reward_logits).sum(-1).mean()
    J_dis = F.binary_cross_entropy_with_logits(prediction.discount_logit, args.gamma * ~now.terminated)
    loss = J_cross + args.reward_coef * J_rew + args.discount_coef * J_dis
    if args.outlier_scale:  # departure
        loss = loss - (compute_outlier_excess(posterior, prior, args.outlier_scale) * same_episode_mask).mean()
    metrics = dict(dynamics_loss=loss, transition_loss=J_cross, reward_loss=J_rew, discount_loss=J_dis)
    if prediction.correction is not None:  # departure
        J_cor = (compute_correction_error(agent, prediction.correction, posterior, prior) * same_episode_mask).mean()
        metrics |= dict(dynamics_loss=loss + 10 * J_cor, correction_loss=J_cor)
    return metrics, prior


# ============================= Causal policy and value (eqs. 6 to 8) =============================


# Eq. 6: G[i][j] = 1 when role j influences role i. The roles: target, causal object, non-causal object.
CAUSAL_GRAPH = ((1, 1, 0), (0, 1, 0), (0, 0, 1))


def compute_causal_influence(p: Tensor, G: Sequence[Sequence[float]] = CAUSAL_GRAPH) -> Tensor:
    """W G Wᵀ (B, 1 + n, 1 + n) from causality scores p (B, n): how likely token j is to influence token i."""
    # Eq. 7: each token's distribution over the roles. Token 0 is the target.
    target_role = p.new_tensor([1, 0, 0]).expand(len(p), 1, 3)
    W = torch.cat([target_role, torch.stack([torch.zeros_like(p), p, 1 - p], -1)], 1)
    return W @ p.new_tensor(G) @ W.mT


class CausalOutput(NamedTuple):
    output: Tensor  # (B, A): the action's logits or mean. (B, 1): the value.
    scores: Tensor  # (B, n), the causality scores p
    attention: Tensor  # (B, n), from the target token to each slot, averaged over layers and heads


class CausalTransformer(nn.Module):
    """The policy's or the value's network: a learnable target token reads the slots through causal attention."""

    G: Sequence[Sequence[float]] = CAUSAL_GRAPH

    def __init__(self, args: Args, outputs: int) -> None:
        super().__init__()
        D, nh = args.policy_dim, args.num_heads
        self.causality: nn.Module | None = make_mlp(LATENT_SIZE, args.causality_units, 2, 1)
        self.embed_slot = make_mlp(LATENT_SIZE, D, 1, D)  # its bias is the position code that all slots share
        self.target = nn.Parameter(0.1 * torch.randn(1, 1, D))
        blocks = (TransformerBlock(D, nh, args.policy_feedforward) for _ in range(args.policy_layers))
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, outputs)
        nn.init.zeros_(self.head.bias)
        nn.init.normal_(self.head.weight, std=0.01)
        self.pose = make_pose_layer() if args.rotary_slots and args.invariant_slots else None

    def forward(self, z: Tensor) -> CausalOutput:
        """z: (B, n, 16, 8)."""
        z, apply_rotary = z.flatten(-2), skip_rotary
        if self.pose is not None:  # departure
            head_size = self.target.shape[-1] // self.blocks[0].heads
            apply_rotary = make_rotary_embedding(self.pose(z)[..., :2] / LOGIT_GAIN, (1, 0), head_size)
        return self.attend(z, apply_rotary)

    def attend(self, z: Tensor, apply_rotary: Callable) -> CausalOutput:
        p = torch.ones_like(z[..., 0]) if self.causality is None else self.causality(z)[..., 0].sigmoid()
        x, target_attention = torch.cat([self.target.expand(len(z), 1, -1), self.embed_slot(z)], 1), []
        with autocast_bfloat16(x):
            for block in self.blocks:
                q, k, v = block.project_qkv(x)
                if block is self.blocks[-1]:  # only the target token's output is used, and it has no position
                    q, x, apply_rotary = q[:, :, :1], x[:, :1], skip_rotary
                attention = self.compute_attention(apply_rotary(q), apply_rotary(k), p)
                x = block.apply_residual_and_ffn(x, apply_rotary(attention @ apply_rotary(v), -1))
                target_attention.append(attention[:, :, 0, 1:].detach())
        return CausalOutput(self.head(self.norm(x[:, 0])), p, torch.cat(target_attention, 1).mean(1))

    def compute_attention(self, q: Tensor, k: Tensor, p: Tensor) -> Tensor:
        """Eq. 8's weights, Norm(softmax(Q Kᵀ / √d) ⊙ W G Wᵀ), for q and k of (B, nh, tokens, d)."""
        attention = softmax_short_axis(q @ k.mT / math.sqrt(q.shape[-1]))
        attention = attention * compute_causal_influence(p, self.G)[:, None, : q.shape[2]] + 1e-12  # never all 0
        return attention / attention.sum(-1, keepdim=True)


# ================================= Agent, replay, imagination and A2C =================================


class UserError(ValueError):
    """An error that the user can correct. It is shown as one message, without a traceback."""


def validate_frames(frames: ArrayLike, max_batch_axes: int) -> np.ndarray:
    frames = np.ascontiguousarray(frames)
    valid_shape = frames.shape[-3:] == (64, 64, 3) and frames.ndim <= 3 + max_batch_axes and frames.size
    if frames.dtype != np.uint8 or not valid_shape:
        raise UserError(f"expected uint8 frames of shape (64, 64, 3) or a batch, not {frames.dtype} {frames.shape}")
    return frames


def to_uint8_frames(images: Tensor) -> Tensor:
    """(..., 3, 64, 64) in [0, 1] to (..., 64, 64, 3)."""
    return (255 * images.clamp(0, 1)).round().byte().movedim(-3, -1)


class Agent(nn.Module):
    """STICA's networks. Inside the agent an action is a vector: one-hot, or scaled to [-1, 1]."""

    MIN_MATCHED_LOGIT = -4.0  # so that classes which both sides rule out do not decide how slots are matched
    action_std: Tensor
    reward_range: Tensor  # the least and the greatest magnitude of the nonzero rewards in training
    slot_permutations: Tensor | None

    def __init__(
        self,
        args: Args,
        action_space: gym.Space,
        encoder: Callable[[Any], Any] = Encoder,
        decoder: Callable[[Any], Any] = Decoder,
        dynamics: Callable[[Any, int], Any] = Dynamics,
        actor_critic: Callable[[Any, int], Any] = CausalTransformer,
        whitening: Callable[[], Any] = Whitening,
    ) -> None:
        super().__init__()
        self.args, self.action_space = args, action_space
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.action_size = gym.spaces.flatdim(action_space)
        self.paired = args.paired_rollouts and not self.discrete
        self.whitening, self.encoder, self.decoder = whitening(), encoder(args), decoder(args)
        self.dynamics = dynamics(args, self.action_size)
        self.policy, self.value = actor_critic(args, self.action_size), actor_critic(args, 1)
        self.register_buffer("action_std", torch.tensor(args.action_std))
        self.register_buffer("reward_range", torch.tensor([math.inf, 0.0], dtype=torch.float64))
        n = args.num_slots
        permutations = torch.tensor(list(itertools.permutations(range(n)))) if n <= MAX_ENUMERATED_SLOTS else None
        self.register_buffer("slot_permutations", permutations, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.action_std.device

    def preprocess_obs(self, obs: Tensor) -> Tensor:
        """uint8 observations (B, 64, 64, 3) to frames (B, 3, 64, 64) in [0, 1]."""
        return obs.to(self.device).permute(0, 3, 1, 2).contiguous() / 255

    def center_frames(self, frames: Tensor) -> Tensor:
        """The encoder's input."""
        return self.whitening(frames - self.whitening.median) if self.args.whitened_loss else 4 * frames - 2

    def encode(self, obs: Tensor) -> Tensor:
        """uint8 observations (B, 64, 64, 3) to normalised logits (B, n, 16, 8)."""
        return self.encoder(self.center_frames(self.preprocess_obs(obs))).logits

    def sample_latent(self, logits: Tensor) -> Tensor:
        """z for training the world model. Departure: a quarter of the sample's deviation from its expectation."""
        z = sample_straight_through(logits)
        return logits.exp().lerp(z, 0.25) if self.args.soft_latents else z

    def imagine_latent(self, logits: Tensor) -> Tensor:
        """z in imagination. Departure: the expectation, since sampling noise hides the effect of an action."""
        return logits.exp() if self.args.soft_latents else sample_straight_through(logits)

    def select_latent(self, logits: Tensor) -> Tensor:
        """z for acting in the environment: the expectation again, or else the mode, as in TWM."""
        return logits.exp() if self.args.soft_latents else argmax_one_hot(logits)

    def advance_noise(self, noise: Tensor) -> Tensor:
        """Departure: AR(1) Gaussian noise, with unit variance and lag-1 correlation `noise_correlation`."""
        rho = self.args.noise_correlation
        return rho * noise + math.sqrt(1 - rho**2) * torch.randn_like(noise)

    def sample_action(self, z: Tensor, noise: Tensor) -> Tensor:
        """Only continuous actions use `noise` (B, A), and they are not yet clipped."""
        output = self.policy(z).output
        return sample_straight_through(output) if self.discrete else output + self.action_std * noise

    def encode_and_act(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.encode(obs)
        return logits, self.sample_action(self.select_latent(logits), noise).clamp(-1, 1)

    @torch.no_grad()
    def act(self, obs: np.ndarray, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and actions for observations (B, 64, 64, 3), on the CPU."""
        torch.compiler.cudagraph_mark_step_begin()  # lets CUDA graphs overwrite their earlier outputs
        inputs = torch.tensor(obs, device=self.device), noise.to(self.device)
        logits, action = call_compiled(Agent.encode_and_act, self, *inputs)
        return logits.cpu(), action.cpu()

    def sample_random_action(self) -> Tensor:
        if self.discrete:
            return sample_straight_through(torch.zeros(self.action_size))
        return 2 * torch.rand(self.action_size) - 1

    def to_env_action(self, action: Tensor) -> Any:
        """Action vectors (..., A) to elements of the action space."""
        space: Any = self.action_space
        if self.discrete:
            return space.start + action.numpy().argmax(-1)
        fraction = (action.numpy().reshape(action.shape[:-1] + space.shape) + 1) / 2
        return (space.low + fraction * (space.high - space.low)).astype(space.dtype).clip(space.low, space.high)

    def from_env_actions(self, actions: np.ndarray) -> Tensor:
        """Elements (B, L, ...) of the action space to action vectors (B, L, A). Continuous ones are clipped."""
        space: Any = self.action_space
        if self.discrete:
            vectors = actions[..., None] - space.start == np.arange(space.n)
        else:
            width = np.where(space.high > space.low, space.high - space.low, 1)
            vectors = (2 * (actions - space.low) / width - 1).clip(-1, 1).reshape(*actions.shape[:2], -1)
        if not (vectors.any(-1) if self.discrete else np.isfinite(actions)).all():
            raise UserError(f"actions from {actions.min()} to {actions.max()} are not all in {space}")
        return torch.tensor(vectors, dtype=torch.float32, device=self.device)

    def transform_reward(self, reward: float) -> float:
        """At --reward-scale 0 this is linear, so that it keeps the optimal policy at any scale of the rewards."""
        if self.args.reward_scale:
            return math.tanh(self.args.reward_scale * reward)
        return reward / (self.reward_range[1].item() or 1.0)

    def invert_reward(self, reward: Tensor) -> Tensor:
        """Predicted rewards in the environment's units. Where the tanh saturates, the greatest reward in training."""
        scale, (least, greatest), reward = self.args.reward_scale, self.reward_range.tolist(), reward.double()
        if not scale or least == greatest:  # the tanh is linear too on rewards of one magnitude
            return reward * greatest / self.transform_reward(greatest or 1.0)
        return (reward.clamp(-1, 1).atanh() / scale).clamp(-greatest, greatest)

    def predict_logits(self, seen: Tensor, actions: Tensor, last_rewards: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (B, L + 1, ...) and rewards (B, L) under actions (B, L, A), given the first T steps' logits.

        `last_rewards` came with the first of those steps, or with all. Later steps read the predicted rewards.
        """
        logits, predicted_rewards, memory = [seen[:, :1]], list[Tensor](), None
        for t, action in enumerate(actions.split(1, 1)):
            last_reward = last_rewards[:, [t]] if t < last_rewards.shape[1] else predicted_rewards[-1]
            z, episode = self.select_latent(logits[-1]), torch.zeros_like(last_reward)
            prediction, memory = self.dynamics(last_reward, z, action, episode, memory)
            following = prediction.logits
            if t + 1 < seen.shape[1]:  # matching keeps each object in its slot
                following = match_slots(seen[:, [t + 1]], following, self.slot_permutations, self.MIN_MATCHED_LOGIT)
            logits.append(following)
            predicted_rewards.append(prediction.reward)
        return torch.cat(logits, 1), torch.cat(predicted_rewards, 1)

    # The Python API (docs/usage.md) takes uint8 numpy frames (64, 64, 3), or a batch of them.

    @torch.inference_mode()
    def map_batches(self, function: Callable, inputs: Tensor, batch_shape: tuple) -> dict[str, np.ndarray]:
        """Apply `function` to slices of `inputs` that fit the cache, and join its named outputs."""
        outputs = [function(batch) for batch in inputs.split(1024 if self.device.type == "cuda" else 32)]
        joined = {name: torch.cat([output[name] for output in outputs]).cpu().numpy() for name in outputs[0]}
        return {name: array.reshape(batch_shape + array.shape[1:]) for name, array in joined.items()}

    def get_action(self, frame: ArrayLike, sample: bool = False) -> Any:
        """The policy's mean or most probable action. With `sample`, a discrete one is sampled, as in evaluation."""

        def compute_action(obs: Tensor) -> dict[str, Tensor]:
            output = self.policy(self.select_latent(self.encode(obs))).output
            return dict(action=sample_straight_through(output) if sample and self.discrete else output)

        frame = validate_frames(frame, max_batch_axes=1)
        action = self.map_batches(compute_action, torch.tensor(frame).view(-1, 64, 64, 3), frame.shape[:-3])["action"]
        return self.to_env_action(torch.tensor(action))

    def inspect_frame(self, frame: ArrayLike) -> dict[str, np.ndarray]:
        """What each network computes for the frame. `latents` is what the policy, value and decoder read."""

        def inspect(obs: Tensor) -> dict[str, Tensor]:
            encoding = self.encoder(self.center_frames(self.preprocess_obs(obs)))
            z = self.select_latent(encoding.logits)
            decoded, policy, value = self.decoder(z), self.policy(z), self.value(z)
            return dict(
                slots=encoding.logits.flatten(-2) if encoding.slots is None else encoding.slots,
                latents=z,
                masks=torch.cat([decoded.masks[:, :, 0], F.relu(1 - decoded.masks.sum(1))], 1),
                reconstruction=to_uint8_frames(decoded.frame),
                policy_scores=policy.scores,
                value_scores=value.scores,
            )

        frame = validate_frames(frame, max_batch_axes=1)
        return self.map_batches(inspect, torch.tensor(frame).view(-1, 64, 64, 3), frame.shape[:-3])

    @torch.inference_mode()
    def predict_trajectory(
        self, frames: ArrayLike, actions: ArrayLike, rewards: ArrayLike | None = None
    ) -> dict[str, np.ndarray]:
        """The frame and reward after each action from the last frame's on. actions[t] is taken at frames[t].

        rewards[t] came with frames[t]. Without them, the first frame has 0, as at an episode's start.
        """
        frames, actions = validate_frames(frames, max_batch_axes=2), np.asarray(actions, float)
        batch_shape, T = frames.shape[:-4], frames.shape[-4] if frames.ndim > 3 else 1
        L, action_shape = math.prod(actions.shape[len(batch_shape) :][:1]), self.action_space.shape
        if actions.shape != (*batch_shape, L, *action_shape) or L < T:
            expected = (*batch_shape, max(L, T), *action_shape)
            raise UserError(f"frames {frames.shape} need {T} or more actions, as in {expected}, not {actions.shape}")
        seen = torch.cat([self.encode(obs) for obs in torch.tensor(frames).view(-1, 64, 64, 3).split(32)])
        vectors = self.from_env_actions(actions.reshape(-1, L, *action_shape))
        if rewards is not None and np.shape(rewards) != frames.shape[:-3]:
            raise UserError(f"frames {frames.shape} need rewards of shape {frames.shape[:-3]}, not {np.shape(rewards)}")
        given = np.zeros(len(vectors)) if rewards is None else np.vectorize(self.transform_reward)(rewards)
        last_rewards = vectors.new_tensor(given).view(len(vectors), -1)
        logits, predicted = self.predict_logits(seen.unflatten(0, (-1, T)), vectors, last_rewards)
        z, shape = self.select_latent(logits[:, T:]).flatten(0, 1), (*batch_shape, L - T + 1)
        decoded = self.map_batches(lambda z: dict(frames=to_uint8_frames(self.decoder(z).frame)), z, shape)
        return decoded | dict(rewards=self.invert_reward(predicted[:, T - 1 :]).view(shape).cpu().numpy())


compile_once = functools.cache(functools.partial(torch.compile, dynamic=False, mode="reduce-overhead"))


def call_compiled(function: Callable[..., Any], agent: Agent, *inputs: Any) -> Any:
    """`function(agent, *inputs)`. With --compile it runs as one graph, which a GPU replays in one launch."""
    fullgraph = agent.slot_permutations is not None  # the assignment solver runs on the CPU, between two graphs
    return (compile_once(function, fullgraph=fullgraph) if agent.args.compile else function)(agent, *inputs)


class ReplayBuffer:
    """A ring of the latest steps. Step s comes from environment s % num_envs, and is in row s % capacity.

    It caches each observation's logits, since encoding a batch costs more than an update.
    """

    def __init__(self, args: Args, action_size: int) -> None:
        self.capacity, self.count, self.num_envs = min(args.buffer_size, args.total_timesteps), 0, args.num_envs
        self.obs = torch.empty(self.capacity, 64, 64, 3, dtype=torch.uint8)
        self.transitions = TransitionBatch(
            logits=torch.empty(self.capacity, args.num_slots, CATEGORICALS, CLASSES),
            last_reward=torch.empty(self.capacity),
            action=torch.empty(self.capacity, action_size),
            reward=torch.empty(self.capacity),
            terminated=torch.empty(self.capacity, dtype=torch.bool),
            episode=torch.empty(self.capacity, dtype=torch.int64),
        )

    def __len__(self) -> int:
        return min(self.count, self.capacity)

    def add(self, obs: np.ndarray, *transition: Any) -> None:
        row = self.count % self.capacity
        self.obs[row] = torch.tensor(obs)
        for column, value in zip(self.transitions, transition, strict=True):
            column[row] = value
        self.count += 1

    def sample_sequence_indices(self, count: int, length: int, ending_share: float = 0.0, anchor: int = -1) -> Tensor:
        """Rows (count, length) of one environment's consecutive steps, drawn uniformly. A window may span episodes.

        Departure: in the last `ending_share` of them, step `anchor` is on average 6 steps before a terminal one.
        """
        stride, oldest = self.num_envs, self.count - len(self)
        newest = self.count - 1 - (length - 1) * stride
        first = torch.randint(oldest, newest + 1, (count, 1))
        terminal_rows = self.transitions.terminated[: len(self)].nonzero().cpu() if ending_share else torch.empty(0)
        if (ending_count := int(ending_share * count)) and len(terminal_rows):
            rows = terminal_rows[torch.randint(len(terminal_rows), (ending_count,))]
            steps_to_terminal = torch.empty_like(rows).geometric_(1 / 7) - 1
            starts = oldest + (rows - oldest) % self.capacity - (steps_to_terminal + anchor % length) * stride
            first[-ending_count:] = starts.clamp(oldest, newest)
        return (first + stride * torch.arange(length)) % self.capacity

    def gather(self, rows: Tensor) -> TransitionBatch:
        rows = rows.to(self.obs.device)
        return TransitionBatch(*(column[rows] for column in self.transitions))

    @torch.no_grad()
    def reencode(self, agent: Agent, rows: Tensor | None = None) -> None:
        """Refresh the cached logits of `rows`, or of all."""
        rows = torch.arange(len(self)) if rows is None else rows.unique()
        for chunk in rows.split(2048 if self.obs.is_cuda else 32):
            self.transitions.logits[chunk] = agent.encode(self.obs[chunk])

    def state_dict(self) -> dict[str, Any]:
        # By way of numpy, since torch.save would write a slice's whole storage.
        columns = [torch.from_numpy(column[: len(self)].cpu().numpy()) for column in (self.obs, *self.transitions)]
        return dict(count=self.count, columns=columns)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A lower capacity than the saved replay's keeps the latest steps."""
        self.count = state["count"]
        for column, saved in zip((self.obs, *self.transitions), state["columns"], strict=True):
            for steps in torch.arange(self.count - len(self), self.count).split(4096):
                column[steps % self.capacity] = saved[steps % max(1, len(saved))].to(column.device)


def get_autoencoder_slices(args: Args) -> tuple[slice, slice]:
    """The windows of a batch, and the steps in them, on whose frames the autoencoder trains."""
    return slice(args.autoencoder_windows or None), slice(-args.autoencoder_frames, None)


def compute_world_model_loss(agent: Agent, batch: TransitionBatch, obs: Tensor | None) -> Metrics:
    """Eq. 5 on a batch of windows. Given `obs` for the autoencoder's slices, eq. 3 too, with their new logits."""
    if obs is None:
        return compute_dynamics_loss(agent, batch)[0]
    posterior, slices, logits = agent.encode(obs), get_autoencoder_slices(agent.args), batch.logits.clone()
    logits[slices] = posterior.detach().view_as(logits[slices])
    metrics, prior = compute_dynamics_loss(agent, batch._replace(logits=logits))
    prior = torch.cat([prior[:, :1], prior], 1).detach()[slices].flatten(0, 1)  # a window's first step has no prior
    same_episode_mask = F.pad(batch.episode[:, 1:] == batch.episode[:, :-1], (1, 0))[slices].flatten()
    J_cross = (compute_cross_entropy(posterior, prior) * same_episode_mask).mean()
    return metrics | compute_autoencoder_loss(agent, agent.preprocess_obs(obs), posterior, J_cross)


def compute_warmup_loss(agent: Agent, obs: Tensor) -> Metrics:
    """Eq. 3 before the dynamics predicts anything, and so without J_cross."""
    frames = agent.preprocess_obs(obs)
    images = agent.center_frames(frames)
    posterior, attention, _ = agent.encoder(images)
    metrics = compute_autoencoder_loss(agent, frames, posterior, J_cross=frames.new_zeros(()))
    if agent.args.mask_coef and attention is not None:  # departure
        clustering = compute_clustering_loss(attention, images)
        metrics |= dict(autoencoder_loss=metrics["autoencoder_loss"] + clustering, clustering_loss=clustering)
    return metrics


def fit_background(agent: Agent) -> None:
    """Departure: until the background is learned, its error makes the slots draw it, or ignore faint objects."""
    z = torch.zeros(1, agent.args.num_slots, CATEGORICALS, CLASSES, device=agent.device)
    optimizer = torch.optim.Adam(agent.decoder.parameters(), 1e-2)
    for _ in range(300):
        optimizer.zero_grad()
        (agent.decoder(z).background - agent.whitening.median).square().sum().backward()
        optimizer.step()


class Rollout(NamedTuple):
    z: Tensor  # (B, H + 1, n, 16, 8)
    action: Tensor  # (B, H, A), before clipping
    reward: Tensor  # (B, H), with any value correction
    discount: Tensor  # (B, H)


def prefill_memory(agent: Agent, context: TransitionBatch) -> tuple[Tensor, Memory]:
    """The latent of the context's last step, and a memory of the steps before it."""
    z, (_, last_reward, action, _, _, episode) = agent.imagine_latent(context.logits), context
    return z[:, -1:], agent.dynamics(last_reward[:, :-1], z[:, :-1], action[:, :-1], episode[:, :-1])[1]


def imagine_step(agent: Agent, reward: Tensor, z: Tensor, noise: Tensor, episode: Tensor, memory: Memory) -> tuple:
    """The policy acts, and the dynamics predicts. Returns a step of Rollout, then the raw reward and the memory."""
    action = agent.sample_action(z[:, 0], noise)[:, None]
    prediction, memory = agent.dynamics(reward, z, action.clamp(-1, 1), episode, memory)
    z, discount = agent.imagine_latent(prediction.logits), prediction.discount_logit.sigmoid()
    corrected = prediction.reward + (0 if prediction.correction is None else discount * prediction.correction)
    return (z, action, corrected, discount), prediction.reward, memory


@torch.no_grad()
def imagine(agent: Agent, context: TransitionBatch) -> Rollout:
    """Roll the policy out in the world model, from the last step of each real window in `context`."""
    copies = 4 if agent.paired else 1  # departure: two independent pairs of rollouts, and a pair has opposite noise
    inputs = context.last_reward[:, -1:], context.episode[:, -1:], *call_compiled(prefill_memory, agent, context)
    reward, episode, start, memory = tree_map(lambda x: torch.cat(copies * [x]), inputs)
    z, noise, steps = start, torch.randn(len(start) // (1 + agent.paired), agent.action_size, device=agent.device), []
    for _ in range(agent.args.imagination_horizon):
        action_noise = torch.cat([noise, -noise]) if agent.paired else noise
        step, reward, memory = call_compiled(imagine_step, agent, reward, z, action_noise, episode, memory)
        steps.append(step)
        z, noise = step[0], agent.advance_noise(noise)
    z, action, reward, discount = (torch.cat(column, 1) for column in zip(*steps, strict=True))
    return Rollout(torch.cat([start, z], 1), action, reward, discount)


def compute_gae(reward: Tensor, discount: Tensor, value: Tensor, gae_lambda: float) -> Tensor:
    """Advantages (B, H). A discount of 0 terminates; the horizon truncates, and value[:, H] stands for the rest."""
    delta = reward + discount * value[:, 1:] - value[:, :-1]
    advantages = [delta[:, -1]]
    for t in reversed(range(delta.shape[1] - 1)):
        advantages.append(delta[:, t] + gae_lambda * discount[:, t] * advantages[-1])
    return torch.stack(advantages[::-1], 1)


def subtract_pair_baseline(advantage: Tensor) -> Tensor:
    """Subtract the mean of the other pair from the same start. Its noise is independent, so this adds no bias."""
    grouped = advantage.unflatten(0, (2, 2, -1))  # (sign of the noise, pair, start, H)
    return (grouped - grouped.mean(0).flip(0)).flatten(0, 2)


def compute_action_consistency_loss(mean: Tensor, low_value_mask: Tensor) -> Tensor:
    """The squared distance (B, H) of each masked action mean (B, H, A) from the average of the masked ones.

    Without it, the world model's errors decide the direction of a search, which then alternates and stays in place.
    """
    average = (low_value_mask[..., None] * mean.detach()).sum((0, 1)) / low_value_mask.sum().clamp_min(1)
    return low_value_mask * (mean - average).square().sum(-1)


def compute_actor_critic_loss(agent: Agent, rollout: Rollout) -> Metrics:
    """A2C with GAE (section 3.2). As in TWM, each step is weighted by the product of the discounts before it."""
    args, (B, H) = agent.args, rollout.reward.shape
    value = agent.value(rollout.z.flatten(0, 1)).output.view(B, H + 1)
    with torch.no_grad():
        advantage = compute_gae(rollout.reward, rollout.discount, value, args.gae_lambda)
        value_target = advantage + value[:, :-1]
        weight = F.pad(rollout.discount[:, :-1], (1, 0), value=1.0).cumprod(1)
        if agent.paired:  # departure
            advantage = subtract_pair_baseline(advantage)
        if args.norm_adv:
            advantage = advantage - (weight * advantage).sum() / weight.sum()
            advantage = advantage / ((weight * advantage).square().mean().sqrt() + args.advantage_floor)

    output = agent.policy(rollout.z[:, :-1].flatten(0, 1)).output.view(B, H, -1)
    if agent.discrete:
        log_probs = output.log_softmax(-1)
        log_prob, entropy = (rollout.action * log_probs).sum(-1), -(log_probs.exp() * log_probs).sum(-1)
        regularizer = -args.ent_coef * entropy
    else:
        normal = torch.distributions.Normal(output, agent.action_std, validate_args=False)
        log_prob, entropy = normal.log_prob(rollout.action).sum(-1), normal.entropy().sum(-1)
        regularizer = F.relu(output.abs() - 1).square().sum(-1)  # bounds the mean; a tanh would saturate
        if args.habit_coef:  # departure
            distance = compute_action_consistency_loss(output, low_value_mask=value[:, :-1] < value.mean())
            regularizer = regularizer + args.habit_coef / agent.action_std * distance
    return dict(
        policy_loss=(weight * (regularizer - advantage * log_prob)).mean(),
        value_loss=0.5 * (weight * (value[:, :-1] - value_target).square()).mean(),
        entropy=entropy.mean(),
        imagined_reward=(weight * rollout.reward).mean(),
        explained_variance=1
        - (value_target - value[:, :-1]).var(correction=0) / (value_target.var(correction=0) + 1e-8),
    )


# ======================================== The training loop ========================================


def get_episode_seed(seed: int, episode: int, evaluation: bool) -> int:
    return int(np.random.SeedSequence([seed, episode, evaluation]).generate_state(1)[0])


def call_interruptibly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A stop signal raises KeyboardInterrupt inside this call. Elsewhere, the training loop finishes its iteration."""
    return function(*args, **kwargs)


def seed_global_generators(seed: int) -> None:
    """An environment may draw from these in place of its own `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def to_finite_float(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value.item() if hasattr(value, "item") else value)):
            return number
    raise UserError(f"the environment's {name} must be one finite number, not {value!r}")


SCORE_NAMES = ("success", "success_once", "cost")


class EpisodeScores(gym.Wrapper):
    """Validates each step, and keeps the episode's return, summed cost, and last and greatest reported success."""

    episode_scores: dict[str, float] = {}

    def reset(self, **kwargs: Any) -> tuple[Any, dict]:
        self.episode_scores, result = {"return": 0.0}, self.env.reset(**kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(f"reset() must return (observation, info), not a {type(result).__name__}")
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if len(result := self.env.step(action)) != 5:
            expected = "the 5-tuple (observation, reward, terminated, truncated, info)"
            raise UserError(f"step() must return {expected}, not {len(result)} values")
        (obs, reward, terminated, truncated, info), scores = result, self.episode_scores
        scores["return"] += (reward := to_finite_float("reward", reward))
        if info.get("cost") is not None:
            scores["cost"] = scores.get("cost", 0.0) + to_finite_float("cost", info["cost"])
        if (success := info.get("success", info.get("is_success"))) is not None:
            scores["success"] = to_finite_float("success", success)
            scores["success_once"] = max(scores["success"], scores.get("success_once", 0.0))
        return obs, reward, bool(terminated), bool(truncated), info


class Worker:
    """One environment and its episode. Between episodes `obs` is None, so that an evaluation can use the simulator."""

    obs: Any
    episode: int

    def __init__(self, agent: Agent, env: gym.Env, episode: int) -> None:
        self.agent, self.env = agent, env if env.has_wrapper_attr("episode_scores") else EpisodeScores(env)
        self.replayable = env.metadata.get("replayable", False)  # a seed and the actions repeat an episode exactly
        self.restore(episode, actions=[])

    def call_env(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs) if self.replayable else call_interruptibly(method, *args, **kwargs)
        except BaseException:
            self.end_episode()  # so that a resume does not repeat the failure
            raise

    def reset(self, seed: int | None = None) -> None:
        seed = get_episode_seed(self.agent.args.seed, self.episode, evaluation=False) if seed is None else seed
        seed_global_generators(seed)
        self.obs, _ = self.call_env(self.env.reset, seed=seed)

    def step(self, action: Tensor) -> tuple[float, bool, bool]:
        """Returns the environment's reward, `terminated` and `truncated`."""
        self.obs, self.last_reward, *done, _ = self.call_env(self.env.step, self.agent.to_env_action(action))
        self.actions.append(action.tolist())
        return self.last_reward, *done

    def end_episode(self) -> None:
        self.restore(self.episode + self.agent.args.num_envs, actions=[])

    def get_scores(self) -> dict[str, float]:
        return self.env.get_wrapper_attr("episode_scores") | dict(length=len(self.actions))

    def sample_random_action(self) -> Tensor:
        repeat = self.actions and torch.rand(()) >= 1 / self.agent.args.random_hold
        return torch.tensor(self.actions[-1]) if repeat else self.agent.sample_random_action()

    def restore(self, episode: int, actions: list[list[float]]) -> None:
        """Replay a checkpoint's episode. An environment that may not repeat from its seed starts the next one."""
        self.actions: list[list[float]] = []
        self.episode, self.obs, self.last_reward = episode, None, 0.0
        if actions and self.replayable:
            self.reset()
            for action in actions:
                self.step(torch.tensor(action))
        elif actions:
            self.end_episode()


@dataclass
class Progress:
    """A run's counters and scores. The step count is the replay's."""

    warmup_updates: int = 0
    updates: int = 0
    reencoded_step: int = 0  # the replay's step whose cached logits are refreshed next
    seconds: float = 0.0
    score_names: list[str] = dataclasses.field(default_factory=list)  # those of SCORE_NAMES that the task has reported
    evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    training: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # mean return per CURVE_STEPS steps
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # the command, code, hardware and versions


class DivergenceError(UserError):
    """A loss is not finite. The weights may be the cause, so they must not replace the last checkpoint."""


def make_optimizer(module: nn.Module, weight_decay: float, soap: bool) -> torch.optim.Optimizer:
    if soap:
        return SOAP(module.parameters(), betas=(0.9, 0.99), weight_decay=weight_decay, precondition_frequency=20)
    return torch.optim.AdamW(module.parameters(), eps=1e-5, weight_decay=weight_decay, fused=True)


class Learner:
    """The agent with its optimisers, replay, environments and counters: all that a checkpoint holds."""

    MAX_GRAD_NORM = dict(autoencoder=100.0, dynamics=100.0, policy=1.0, value=1.0)  # TWM's

    def __init__(self, agent: Agent, envs: Sequence[gym.Env] = ()) -> None:
        args = agent.args
        self.args, self.agent, self.progress = args, agent, Progress()
        self.workers = [Worker(agent, env, episode) for episode, env in enumerate(envs)]
        self.noise = torch.randn(args.num_envs, agent.action_size)
        with agent.device:
            self.replay = ReplayBuffer(args, agent.action_size)
        self.optimizers = dict(
            autoencoder=make_optimizer(nn.ModuleList([agent.encoder, agent.decoder]), 0.0, args.soap),
            dynamics=make_optimizer(agent.dynamics, args.weight_decay, args.soap),
            policy=make_optimizer(agent.policy, args.weight_decay, args.actor_critic_soap),
            value=make_optimizer(agent.value, args.weight_decay, args.actor_critic_soap),
        )
        self.metrics: dict[str, float] = {}  # the latest of each, for the log
        self.executor = ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,))
        self.set_learning_rates(1.0)

    @property
    def step(self) -> int:
        return self.replay.count

    def track_reward(self, reward: float) -> None:
        """Widen the agent's reward range. Under the linear transform, the replay's rewards shrink to match."""
        least, greatest = self.agent.reward_range.tolist()
        if reward and not least <= abs(reward) <= greatest:
            self.agent.reward_range[0], self.agent.reward_range[1] = min(least, abs(reward)), max(greatest, abs(reward))
            if abs(reward) > greatest and not self.args.reward_scale:
                for column in (self.replay.transitions.last_reward, self.replay.transitions.reward):
                    column[: len(self.replay)] *= greatest / abs(reward)

    def submit(self, function: Callable[..., Any], *inputs: Any, concurrent: bool = True) -> Callable[[], Any]:
        """Start `function` in the second thread, and return a call that waits for its result.

        A seed gives one result because the threads never both draw random numbers, and neither steps weights that the
        other reads. Without `concurrent`, or with CUDA graphs, which need the main thread, that call does the work.
        """
        if concurrent and not self.args.compile:
            return self.executor.submit(function, *inputs).result
        return functools.partial(function, *inputs)

    def compute_gradients(self, compute_loss: Callable[..., Metrics], *inputs: Any) -> Metrics:
        """Of each network that has a loss among the metrics. No loss reaches another network's parameters."""
        metrics = call_compiled(compute_loss, self.agent, *inputs)
        names = [name for name in self.optimizers if f"{name}_loss" in metrics]
        for name in names:
            self.optimizers[name].zero_grad()
        torch.autograd.backward([metrics[f"{name}_loss"] for name in names])
        return metrics

    def step_optimizers(self, metrics: Metrics) -> None:
        names = [name for name in self.optimizers if f"{name}_loss" in metrics]
        for name in names:
            parameters = self.optimizers[name].param_groups[0]["params"]
            metrics[f"{name}_grad_norm"] = nn.utils.clip_grad_norm_(parameters, self.MAX_GRAD_NORM[name])
        for name, value in zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True):
            if not math.isfinite(value):
                raise DivergenceError(f"{name} is {value} at step {self.step}. The last checkpoint is untouched.")
            self.metrics[name] = value
        for name in names:
            self.optimizers[name].step()
        torch.compiler.cudagraph_mark_step_begin()

    def sample_batch(self, count: int, length: int, anchor: int) -> tuple[TransitionBatch, Tensor]:
        rows = self.replay.sample_sequence_indices(count, length, self.args.ending_share, anchor)
        if not self.args.reencode_frames:
            self.replay.reencode(self.agent, rows)
        return self.replay.gather(rows), rows

    def sample_context(self) -> TransitionBatch:
        """Real windows, from whose last steps imagination starts."""
        start_count = math.ceil(self.args.imagination_batch / (4 if self.agent.paired else 1))
        return self.sample_batch(start_count, self.args.imagination_context + 1, anchor=-1)[0]

    def update_world_model(self, with_autoencoder: bool) -> None:
        # A window's last step is only a target, so a terminal step must come before it.
        batch, rows = self.sample_batch(self.args.batch_size, self.args.history_length + 1, anchor=-2)
        obs = self.replay.obs[rows[get_autoencoder_slices(self.args)].flatten()] if with_autoencoder else None
        self.step_optimizers(self.compute_gradients(compute_world_model_loss, batch, obs))

    def start_imagination(self) -> Callable[[], Rollout]:
        """A user's environment may draw torch's random numbers, so only the benchmarks step during imagination."""
        concurrent = all(worker.replayable for worker in self.workers)
        return self.submit(imagine, self.agent, self.sample_context(), concurrent=concurrent)

    def update(self, get_rollout: Callable[[], Rollout]) -> None:
        """One update of every network. The policy's and value's gradients are computed beside the world model's."""
        self.reencode_oldest()
        get_metrics = self.submit(self.compute_gradients, compute_actor_critic_loss, get_rollout())
        self.update_world_model(self.progress.updates % self.args.autoencoder_every == 0)
        self.step_optimizers(get_metrics())
        self.progress.updates += 1

    def reencode_oldest(self) -> None:
        """Refresh the next `reencode_frames` cached logits, in a cycle from the replay's first step to its last."""
        replay, first = self.replay, self.progress.reencoded_step
        first = first if replay.count - len(replay) <= first < replay.count else replay.count - len(replay)
        self.progress.reencoded_step = min(first + self.args.reencode_frames, replay.count)
        if self.args.reencode_frames:
            replay.reencode(self.agent, torch.arange(first, self.progress.reencoded_step) % replay.capacity)
        if self.progress.reencoded_step == replay.count:
            self.progress.reencoded_step = 0

    def update_autoencoder(self) -> None:
        """One update of its warm-up. The learning rate rises for 100 updates, and falls in the last 40% of them."""
        args, done = self.args, self.progress.warmup_updates
        remaining = 1 - done / args.warmup_updates
        lr = args.autoencoder_lr + (args.warmup_lr - args.autoencoder_lr) * min(1, remaining / 0.4)
        self.optimizers["autoencoder"].param_groups[0]["lr"] = lr * min(1, (done + 1) / 100)
        count, length = args.autoencoder_windows or args.batch_size, args.autoencoder_frames or args.history_length + 1
        obs = self.replay.obs[self.replay.sample_sequence_indices(count, length).flatten()]
        self.step_optimizers(self.compute_gradients(compute_warmup_loss, obs))

    def warm_up(self) -> None:
        """One update on the random steps: first of the autoencoder alone, then of the whole world model."""
        args, agent, done = self.args, self.agent, self.progress.warmup_updates
        if done == 0 and (args.warmup_updates or not args.init_from):
            agent.whitening.fit(agent.preprocess_obs(self.replay.obs[torch.randperm(len(self.replay))[:1000]]))
            if args.background_first:
                fit_background(agent)
        if (threshold := getattr(agent.encoder, "merge_threshold", None)) is not None:  # departure
            threshold.fill_(args.merge_threshold if done >= args.warmup_updates // 2 else math.inf)
        if done in (args.warmup_updates, args.warmup_updates + args.dynamics_warmup_updates - 1):
            call_interruptibly(self.replay.reencode, agent)
        if done < args.warmup_updates:
            self.update_autoencoder()
        else:
            self.anneal()
            self.update_world_model(done % args.autoencoder_every == 0)
        self.progress.warmup_updates += 1

    def anneal(self) -> None:
        fraction = 1 + (self.args.anneal_to - 1) * min(1, self.step / self.args.anneal_steps)
        self.agent.action_std.fill_(fraction * self.args.action_std)
        self.set_learning_rates(fraction)

    def set_learning_rates(self, fraction: float) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = fraction * getattr(self.args, f"{name}_lr")

    def state_dict(self) -> dict[str, Any]:
        return dict(
            agent=self.agent.state_dict(),
            optimizers={name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            replay=self.replay.state_dict(),
            workers=[dict(episode=worker.episode, actions=worker.actions) for worker in self.workers],
            noise=self.noise,
            progress=dataclasses.asdict(self.progress),
            rng=torch.get_rng_state(),
            cuda_rng=torch.cuda.get_rng_state() if self.agent.device.type == "cuda" else None,
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore all but the weights, which --evaluate needs too. Copies outlive the memory-mapped file."""
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
        self.replay.load_state_dict(state["replay"])
        for worker, saved in zip(self.workers, state["workers"], strict=True):
            worker.restore(**saved)
        self.noise, self.progress = state["noise"].clone(), Progress(**state["progress"])
        torch.set_rng_state(state["rng"])
        if self.agent.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"])


def train(learner: Learner, run: "Run", stop: threading.Event) -> None:
    """An iteration makes at most one update and one batch of steps, so that `stop` takes effect quickly."""
    args, agent, replay, progress = learner.args, learner.agent, learner.replay, learner.progress
    while not stop.is_set():
        if learner.step > args.learning_starts:
            learner.anneal()
        run.log_and_save()
        if learner.step == args.total_timesteps or stop.is_set():
            break
        random_phase = learner.step < args.learning_starts
        if not random_phase and progress.warmup_updates < args.warmup_updates + args.dynamics_warmup_updates:
            learner.warm_up()
            run.log_warmup()
            continue

        # Only the last batch of a phase can have fewer than num_envs environments.
        phase_end = min(args.learning_starts, args.total_timesteps) if random_phase else args.total_timesteps
        first = learner.step % args.num_envs
        indices = slice(first, first + phase_end - learner.step)
        workers = learner.workers[indices]
        due_count = int((learner.step + len(workers) - args.learning_starts) * args.updates_per_step) - progress.updates
        if due_count > 1:
            learner.update(learner.start_imagination())
            continue

        # Act.
        for worker in workers:
            if worker.obs is None:
                worker.reset()
        if random_phase:  # the warm-up fills in the logits
            logits, actions = torch.zeros(len(workers)), torch.stack([w.sample_random_action() for w in workers])
        else:
            learner.noise[indices] = agent.advance_noise(learner.noise[indices])
            logits, actions = agent.act(np.stack([worker.obs for worker in workers]), learner.noise[indices])

        # Step and store, while the second thread imagines.
        get_rollout = learner.start_imagination() if due_count == 1 else None
        for worker, worker_logits, action in zip(workers, logits, actions, strict=True):
            obs, last_reward = worker.obs, worker.last_reward
            reward, terminated, truncated = worker.step(action)
            learner.track_reward(reward)
            last_reward, reward = agent.transform_reward(last_reward), agent.transform_reward(reward)
            replay.add(obs, worker_logits, last_reward, action, reward, terminated, worker.episode)
            if terminated or truncated:
                run.log_episode(worker.get_scores())
            if terminated or truncated or random_phase and len(worker.actions) == args.random_episode_steps:
                worker.end_episode()

        # Update.
        if get_rollout:
            learner.update(get_rollout)


# ======================================== Environment ========================================

ENV_IDS = [f"Safety{robot}{task}{level}" for robot in ("Point", "Car") for task in ("Goal", "Button") for level in "12"]
ACTION_SPACES = dict.fromkeys(ENV_IDS, gym.spaces.Box(-1, 1, (2,), np.float32))
TASK_FLAGS = ("max_episode_steps",)  # --evaluate may change these, and another task resets them
USER_TASK_DEFAULTS: dict[str, Any] = {}  # users' tasks run in stica_ocvrl.py


@functools.cache
def import_safety_gymnasium() -> Any:
    """Adapt safety-gymnasium 1.0.0 to the current Python, Gymnasium and MuJoCo, and return its `Builder`."""
    spec = importlib.util.find_spec("safety_gymnasium")
    if spec is None:
        pip = f"{shlex.quote(sys.executable)} -m pip"
        raise UserError(f"safety-gymnasium is not installed. Run: {pip} install --no-deps safety-gymnasium==1.0.0")
    start_mujoco()
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # skips an __init__ that needs Gymnasium 0.28
    import yaml
    from safety_gymnasium.assets.color import COLOR

    hashable = type("Color", (np.ndarray,), {"__hash__": object.__hash__})  # the colours are dataclass defaults
    COLOR.update({name: color.view(hashable) for name, color in COLOR.items()})
    from safety_gymnasium import builder, world
    from safety_gymnasium.assets.geoms import Buttons
    from safety_gymnasium.assets.mocaps import Gremlins
    from safety_gymnasium.bases import base_agent, base_task
    from safety_gymnasium.tasks.safe_navigation.button.button_level0 import ButtonLevel0

    # These serve only the vector observation, and fail for Car.
    base_agent.BaseAgent._init_jnt_sensors = base_task.BaseTask.build_observation_space = lambda self: None

    def move(self: Any) -> None:  # the stock motion, for all gremlins at once: one by one takes a fifth of a step
        data = self.engine.data
        data.mocap_pos = (self.travel * np.sin(data.time), self.travel * np.cos(data.time), self.size)

    def skip_unless_touching(
        stock: Callable, default: Any
    ) -> Callable:  # its loops over contacts take a quarter of a step
        def call(self: Any) -> Any:
            model, pairs = self.agent.engine.model, self.agent.engine.data.contact.geom
            is_robot = model.body_rootid[model.geom_bodyid[pairs]] == model.body("agent").id
            return stock(self) if (pairs[is_robot.any(1)] != model.geom("floor").id).all(1).any() else default

        return call

    Gremlins.move = move
    Gremlins.cal_cost, Buttons.cal_cost = (skip_unless_touching(kind.cal_cost, {}) for kind in (Gremlins, Buttons))
    ButtonLevel0.goal_achieved = property(skip_unless_touching(ButtonLevel0.goal_achieved.fget, False))
    # Each reset would load 191 MB of night sky, which is black at 64x64.
    assets = yaml.safe_load(Path(world.BASE_DIR, "configs/assets.yaml").read_text())
    assets["textures"]["skybox"] = {
        "@type": "skybox",
        "@builtin": "flat",
        "@rgb1": "0 0 0",
        "@rgb2": "0 0 0",
        "@width": 8,
    }
    world.yaml = types.SimpleNamespace(load=lambda *_, **__: assets, FullLoader=None)
    return builder.Builder


def start_mujoco() -> Any:
    """Import MuJoCo, and check that it can render without a window."""
    importlib.import_module("torch._dynamo")  # a CUDA build of torch segfaults if its LLVM loads after Mesa's
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        import mujoco

        mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 64, 64).close()
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. Run: {shlex.quote(sys.executable)} -m pip install mujoco") from error
    except Exception as error:  # each OpenGL backend fails in its own way
        raise UserError(
            f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({error}). For EGL on Debian or "
            "Ubuntu, run: sudo apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0"
        ) from error
    return mujoco


class SafetyGym(gym.Env):
    """A Safety-Gymnasium task seen through the robot's camera. `info["cost"]` is the step's safety cost."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25, "replayable": True}

    def __init__(
        self,
        env_id: str,
        green_target: bool = True,
        action_repeat: int = 2,
        time_limit: int = 0,
        render_mode: str | None = None,
        floor_reflection: bool = False,
    ) -> None:
        builder = import_safety_gymnasium()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # its unused sensor spaces overflow
            self.sim = builder(env_id, config={"agent_name": "Point" if "Point" in env_id else "Car"})
        self.sim.task.obs = lambda: None  # no lidar
        self.sim.task.num_steps = time_limit or self.sim.task.num_steps
        self.paint_buttons = green_target and "Button" in env_id
        self.action_repeat, self.render_mode, self.floor_reflection = action_repeat, render_mode, floor_reflection
        self.renderer: Any = None
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = copy.deepcopy(ACTION_SPACES[env_id])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        import mujoco

        super().reset(seed=seed)
        self.sim.reset(seed=int(self.np_random.integers(2**32)))  # builds a new model
        model = self.sim.task.model
        model.vis.map.znear = 0.02 / model.stat.extent  # the stock near plane cuts a hole in Point
        model.vis.quality.shadowsize = 0  # the scene's light casts no shadow, so the buffer is never used
        model.vis.global_.offwidth = model.vis.global_.offheight = 64
        self.simplify_scene(model)
        if self.renderer is None:  # it holds only textures and shapes, which all of a task's models share
            self.renderer = mujoco.Renderer(model, 64, 64)
            self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = False  # the frame starts black
            self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = self.floor_reflection
        view, camera = mujoco.MjvOption(), mujoco.MjvCamera()
        view.geomgroup[:] = 1  # the objects are in groups that are hidden by default
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera("vision").id
        inputs = model, self.sim.task.data, view, None, camera, mujoco.mjtCatBit.mjCAT_ALL
        self.update_scene = functools.partial(mujoco.mjv_updateScene, *inputs)
        return self.observe(), {}

    def simplify_scene(self, model: Any) -> None:
        model.vis.quality.numslices, model.vis.quality.numstacks = 16, 8  # enough for a sphere of a few pixels
        if self.paint_buttons:  # the paper's target is a green ball, without the stock cylinder around it
            model.geom("goal").rgba[3] = 0

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        total_reward = total_cost = 0.0
        for _ in range(self.action_repeat):
            _, reward, cost, terminated, truncated, _ = self.sim.step(np.asarray(action))
            total_reward += float(reward)
            total_cost += cost
            if terminated or truncated:
                break
        return self.observe(), total_reward, terminated, truncated, {"cost": total_cost}

    def observe(self) -> np.ndarray:
        task = self.sim.task
        if self.paint_buttons:
            for i in range(task.buttons.num):
                task.model.geom(f"button{i}").rgba = (
                    task.goal if i == task.buttons.goal_button else task.buttons
                ).color
        self.update_scene(self.renderer.scene)
        return self.renderer.render()

    def render(self) -> np.ndarray | None:
        return self.observe() if self.render_mode else None

    def close(self) -> None:
        if self.renderer is not None:
            self.renderer.close()
            self.renderer = None


for name in (name for name in ENV_IDS if f"{name}-v0" not in gym.registry):
    gym.register(f"{name}-v0", f"{__name__}:SafetyGym", kwargs=dict(env_id=name))


def clean_env_id(env_id: str) -> str:
    known = {name.lower(): name for name in ENV_IDS}
    typed = env_id.strip().lower().removeprefix("stica_safety_gym:").removesuffix("-v0")
    if typed not in known:
        nearest = known[difflib.get_close_matches(typed, known, 1, cutoff=0)[0]]
        raise UserError(
            f"unknown environment {env_id!r}. The nearest is {nearest}; all are: {', '.join(ENV_IDS)}. "
            "The OCVRL tasks and your own run in stica_ocvrl.py."
        )
    return known[typed]


def clean_task_flags(args: Args) -> None:
    """None of this script's has more than one form."""


def make_env(env_id: str, args: Args | None = None) -> gym.Env:
    args = args or Args()
    settings = args.green_target, args.action_repeat, args.max_episode_steps
    return SafetyGym(clean_env_id(env_id), *settings, floor_reflection=args.floor_reflection)


# ==================================== Evaluation and figures ====================================


RECORDED_STEPS = 120  # of an episode, for the figures. It bounds an evaluation's memory and files.


class Episode(NamedTuple):
    obs: Tensor  # (T, 64, 64, 3), with T at most RECORDED_STEPS
    actions: Tensor  # (T, A)
    rewards: list[float]
    scores: dict[str, float]  # of the whole episode


def run_eval_episode(agent: Agent, env: gym.Env, seed: int) -> Episode:
    """Continuous actions are the policy's mean, and discrete ones are sampled."""
    worker, steps, done = Worker(agent, env, episode=0), list[tuple](), [False]
    worker.reset(seed)
    while not any(done):
        obs, action = worker.obs, agent.act(worker.obs[None], torch.zeros(1, agent.action_size))[1][0]
        reward, *done = worker.step(action)
        if len(steps) < RECORDED_STEPS:
            steps.append((obs, action, reward))
    observations, actions, rewards = zip(*steps, strict=True)
    return Episode(torch.tensor(np.stack(observations)), torch.stack(actions), list(rewards), worker.get_scores())


def make_image_grid(
    rows: dict[str, Tensor], headings: Sequence[str], captions: dict[str, list[str]] | None = None
) -> Image.Image:
    """A labelled table of images. Each row is (columns, 3, 64, 64), and may have a caption above each image."""
    tile, left, top, gap = 128, 130, 22, 16 if captions else 4
    canvas = np.full((top + len(rows) * (tile + gap), left + len(headings) * (tile + 4), 3), 255, np.uint8)

    def draw_text(text: str, x: int, y: int) -> None:
        cv2.putText(canvas, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)

    for i, (name, images) in enumerate(rows.items()):
        y = top + i * (tile + gap) + gap - 4
        draw_text(name, 4, y + tile // 2)
        for j, image in enumerate(to_uint8_frames(images).cpu().numpy()):
            x = left + j * (tile + 4)
            canvas[y : y + tile, x : x + tile] = cv2.resize(image, (tile, tile), interpolation=cv2.INTER_NEAREST)
            if i == 0:
                draw_text(headings[j], x, 15)
            if captions and name in captions:
                draw_text(captions[name][j], x, y - 3)
    return Image.fromarray(canvas)


def get_slot_images(reconstruction: Reconstruction) -> dict[str, Tensor]:
    on_grey = 0.5 + reconstruction.masks * (reconstruction.rgb - 0.5)
    return {f"slot {k + 1}": images for k, images in enumerate(on_grey.unbind(1))}


def draw_attention(frames: Tensor, attention: Tensor, masks: Tensor) -> Tensor:
    """Section 4.4's Σ M A, as brightness on a dimmed frame. The slot with the most attention is the brightest."""
    brightness = (masks * F.normalize(attention, math.inf)[..., None, None, None]).sum(1)
    return 0.25 * frames + brightness * (0.5 * frames + 0.4)


def draw_slots(agent: Agent, obs: Tensor) -> dict[str, Image.Image]:
    """Figure 9's slots, and Figure 6's attention with each slot's causality scores."""
    frames, z = agent.preprocess_obs(obs), agent.select_latent(agent.encode(obs))
    reconstruction, policy, value = agent.decoder(z), agent.policy(z), agent.value(z)
    slots, headings = get_slot_images(reconstruction), [f"sample {i + 1}" for i in range(len(frames))]
    layers = {"reconstruction": reconstruction.frame, "background": reconstruction.background.expand_as(frames)}
    maps = {
        "policy attention": draw_attention(frames, policy.attention, reconstruction.masks),
        "value attention": draw_attention(frames, value.attention, reconstruction.masks),
    }
    scores = {
        name: [f"pol {p:.2f} val {v:.2f}" for p, v in zip(policy.scores[:, k], value.scores[:, k], strict=True)]
        for k, name in enumerate(slots)
    }
    return dict(
        slots=make_image_grid({"frame": frames} | layers | slots, headings),
        attention=make_image_grid({"frame": frames} | maps | slots, headings, scores),
    )


def draw_imagination(agent: Agent, episode: Episode) -> Image.Image:
    """Figure 7: the world model sees a few frames, then predicts the rest from the real actions alone."""
    length = min(12, len(episode.rewards))
    first = max(0, int(np.argmax(episode.rewards)) + 1 - length)  # up to the episode's largest reward
    obs, actions = episode.obs[first : first + length], episode.actions[first : first + length].to(agent.device)
    rewards, seen = episode.rewards[first : first + length], min(agent.args.imagination_context + 1, (length + 1) // 2)
    transformed = actions.new_tensor(
        [[agent.transform_reward(reward) for reward in [0.0, *episode.rewards][first:][:seen]]]
    )
    logits, predicted = agent.predict_logits(agent.encode(obs[:seen])[None], actions[None], transformed)
    imagined = agent.decoder(agent.select_latent(logits[0, :-1]))
    rows = {"real": agent.preprocess_obs(obs), "world model": imagined.frame} | get_slot_images(imagined)
    headings = [f"t={first + t} {'seen' if t < seen else 'imagined'}" for t in range(length)]
    values = {"real": rewards, "world model": agent.invert_reward(predicted[0]).tolist()}  # for the action at step t
    return make_image_grid(rows, headings, {name: [f"reward {r:.3g}" for r in row] for name, row in values.items()})


def draw_episode(agent: Agent, episode: Episode) -> Iterator[Image.Image]:
    returns = itertools.accumulate(episode.rewards)
    for obs in episode.obs.split(32):
        frames, z = agent.preprocess_obs(obs), agent.select_latent(agent.encode(obs))
        reconstruction = agent.decoder(z)
        attention = draw_attention(frames, agent.policy(z).attention, reconstruction.masks)
        columns = {"frame": frames, "reconstruction": reconstruction.frame, "policy attention": attention}
        columns |= get_slot_images(reconstruction)
        for images in torch.stack(list(columns.values()), 1):
            grid = make_image_grid({f"return {next(returns):.1f}": images}, list(columns))
            yield grid.quantize(method=Image.Quantize.FASTOCTREE)


def write_figures(agent: Agent, episodes: list[Episode], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    obs = torch.cat([episode.obs for episode in episodes])
    figures = draw_slots(agent, obs[torch.randperm(len(obs))[:10]])
    figures["imagination"] = draw_imagination(agent, max(episodes, key=lambda episode: len(episode.rewards)))
    for name, figure in figures.items():
        figure.save(output_directory / f"{name}.png")
    first, *rest = draw_episode(agent, episodes[0])
    milliseconds = 80 if len(rest) > 100 else 200
    first.save(output_directory / "episode.gif", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def print_warning(message: str) -> None:
    tqdm.write(f"warning: {message}", sys.stderr)


@contextlib.contextmanager
def preserve_random_states() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([0] if torch.cuda.is_initialized() else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@torch.no_grad()
def evaluate(agent: Agent, env: gym.Env, output_directory: Path, score_names: Collection[str] = ()) -> dict[str, Any]:
    """Run whole episodes and write their figures. A score that the task reports is 0 in an episode that lacks it.

    An episode in which the simulator fails is counted and replaced: its seed would make it fail after every resume.
    """
    args, failure_count, drawn = agent.args, 0, list[Episode]()
    scores: list[dict[str, float]] = []
    with tqdm(total=args.eval_episodes, desc="evaluation", leave=False, disable=None) as bar:
        torch.manual_seed(args.seed)
        while len(scores) < args.eval_episodes and failure_count < max(10, args.eval_episodes):
            try:
                episode = run_eval_episode(agent, env, get_episode_seed(args.seed, len(scores) + failure_count, True))
            except Exception as error:
                print_warning(f"an evaluation episode failed, and is not scored: {error!r}")
                if (failure_count := failure_count + 1) == 10 and not scores:
                    raise
                continue
            scores.append(episode.scores)
            drawn = [*drawn, episode][:8]
            bar.update()
    try:
        write_figures(agent, drawn, output_directory)
    except OSError as error:
        print_warning(f"the figures are not written: {error}")
    reported = set(score_names).union(*scores)
    means = {name: float(np.mean([episode.get(name, 0.0) for episode in scores])) for name in reported}
    result = {"episodes": len(scores), "return": means["return"], "returns": [episode["return"] for episode in scores]}
    return result | {name: means.get(name) for name in SCORE_NAMES} | dict(failed_episodes=failure_count)


# ============================== Run directory, checkpoint and command line ==============================

VERSION, CHECKPOINT_FORMAT, CURVE_STEPS = "0.13.3", 8, 5_000
SALIENT_FLAGS = re.compile(
    "--(no-)?(salient-slots|saliency-threshold|connected-starts|ordinal-code|relative-slots|carry-reward"
    "|likeliest-latents|target-halo|ablation|slot-scenes)(=|$)"
)
# Flags of one invocation. They do not change what is learned, and a checkpoint does not store them.
INVOCATION_FLAGS = ("resume", "evaluate", "compile", "allow_code_change", "output_dir", "version")
TRACKING_FLAGS = ("track", "wandb_project_name", "wandb_entity")


class Variant(NamedTuple):
    """What a script in ablations/ replaces. `name` is that script's stem, and each checkpoint records it."""

    name: str
    make_agent: Callable[[Any, gym.Space], Any] = Agent
    args_class: Any = Args
    presets: dict[str, dict[str, Any]] = PRESETS
    make_learner: Callable[[Any, Sequence[gym.Env]], Any] = Learner
    make_env: Callable[[str, Any], gym.Env] = make_env
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict  # a checkpoint of formats 1 to 4, to format 5


STICA = Variant("stica")


def serialize_args(args: Args) -> dict[str, Any]:
    settings = {name: value for name, value in vars(args).items() if name not in INVOCATION_FLAGS + TRACKING_FLAGS}
    return json.loads(json.dumps(settings, default=str))  # a variant's flags may be paths or tuples


def deserialize_args(variant: Variant, settings: dict[str, Any]) -> Args:
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(variant.args_class)}:
        raise UserError(f"the checkpoint has settings that this script lacks: {', '.join(sorted(unknown))}")
    args = variant.args_class()
    for name in settings.keys() - {*INVOCATION_FLAGS, *TRACKING_FLAGS}:
        kind = type(getattr(args, name))
        setattr(args, name, kind(settings[name]) if issubclass(kind, tuple | Path) else settings[name])
    return args


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_command(variant_name: str, is_safety_gym: bool, argv: Sequence[str]) -> str:
    """The command that runs a variant with `argv`: a script in a checkout, or else an installed command."""
    stem = "stica_safety_gym" if is_safety_gym else "stica_ocvrl"
    name = f"{stem}.py" if variant_name == "stica" else f"ablations/{Path(variant_name).name}.py"
    if (path := Path(__file__).parent / name).exists():
        return shlex.join([sys.executable, str(path), *argv])
    return shlex.join(["stica-salient", *argv] if variant_name == "salient" else ["python", path.name, *argv])


def validate_args(args: Args) -> None:
    """Refuse settings that cannot work, before anything is written."""
    int64_max, context = 2**63 - 1, max(args.history_length, args.imagination_context)
    ranges: dict[str, tuple[float, float]] = dict(
        **dict.fromkeys(["seed", "warmup_updates", "reencode_frames", "random_episode_steps"], (0, int64_max)),
        **dict.fromkeys(["total_timesteps", "eval_every", "eval_episodes", "checkpoint_every"], (1, int64_max)),
        **dict.fromkeys(["anneal_steps", "dynamics_warmup_updates"], (1, int64_max)),
        **dict.fromkeys(["learning_starts", "buffer_size"], (context * args.num_envs + 1, int64_max)),
        **dict.fromkeys(["gamma", "gae_lambda", "noise_correlation", "ending_share", "merge_threshold"], (0, 1)),
        **dict.fromkeys(["action_std", "updates_per_step"], (0.001, 100)),
        **dict.fromkeys(["dynamics_layers", "policy_layers", "predictor_layers", "slot_iterations"], (1, 128)),
        **dict.fromkeys(["imagination_horizon", "imagination_context"], (1, 1024)),
        **dict.fromkeys(["num_envs", "threads"], (1, 256)),
        max_episode_steps=(0, int64_max),
        num_slots=(1, 64),
        history_length=(2, 1024),
        encoder_layers=(min(2, type(args).encoder_layers), 128),  # a variant's own encoder may have one
        autoencoder_windows=(0, 8192),
        autoencoder_frames=(0, args.history_length + 1),
        anneal_to=(0.001, 1),
        advantage_floor=(1e-12, 1e9),
    )
    for name, value in vars(args).items():
        if type(value) in (int, float):
            general = {int: (1, 8192), float: (0, 1e9)}.get(type(getattr(Args, name, None)), (-1e30, 1e30))
            low, high = ranges.get(name, general)  # the widest is for a flag that a variant adds
            if not low <= value <= high:
                expected = f"of at least {low}" if high == int64_max and value < low else f"from {low} to {high}"
                raise UserError(f"{format_flag(name)} must be a finite number {expected}, not {value}")
    for name in ("dynamics_dim", "policy_dim"):
        if getattr(args, name) % (unit := 2 * args.num_heads):
            raise UserError(f"{format_flag(name)} must be a multiple of {unit}, not {getattr(args, name)}")
    if not args.exp_name.isprintable() or set(args.exp_name) & set("/\\") or len(args.exp_name.encode()) > 150:
        raise UserError(f"--exp-name {args.exp_name!r} cannot be part of a directory's name")
    if args.track and importlib.util.find_spec("wandb") is None:
        raise UserError(f"--track needs wandb. Run: {shlex.quote(sys.executable)} -m pip install wandb")


def estimate_memory(variant: Variant, args: Args, action_space: gym.Space) -> Iterator[tuple[str, int]]:
    """Bytes of each part of training, from the shapes alone: tensors on the meta device have no data."""
    action_size = gym.spaces.flatdim(action_space)
    with torch.device("meta"):
        replay = ReplayBuffer(args, action_size)
    yield "the replay (lower --buffer-size)", sum(column.nbytes for column in (replay.obs, *replay.transitions))
    with torch.device("meta"):
        agent = variant.make_agent(args, action_space)
    sizes = (4 * p.numel() + 2 * args.soap * sum(size**2 for size in p.shape) for p in agent.parameters())
    yield "the networks and optimisers (lower their widths or layers)", 4 * sum(sizes)

    def count_activations(compute_loss: Callable[..., Any], *inputs: Any) -> int:
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
            compute_loss(agent, *inputs)
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in saved})

    def make_rows(count: int, length: int) -> Tensor:
        return torch.empty(count, length + 1, dtype=torch.int64, device="meta")

    agent.slot_permutations = make_rows(1, args.num_slots - 1)  # the assignment solver would need data
    rows = make_rows(max(args.batch_size, args.autoencoder_windows), args.history_length)
    obs = replay.obs[rows[get_autoencoder_slices(args)].flatten()]
    world_model = count_activations(compute_world_model_loss, replay.gather(rows), obs)
    z = replay.gather(make_rows(args.imagination_batch, args.imagination_horizon)).logits.flatten(0, 1)
    actor_critic = max(
        count_activations(lambda agent: (agent.policy(z), agent.value(z))),
        count_activations(prefill_memory, replay.gather(make_rows(args.imagination_batch, args.imagination_context))),
    )
    flags = "--batch-size or --history-length" if world_model > actor_critic else "--imagination-batch or its steps"
    factor = 0.5 if args.compile else 1.5  # gradients add to the activations; fusion and bfloat16 shrink them
    yield f"an update (lower {flags})", int(factor * max(world_model, actor_critic))


def check_memory(variant: Variant, args: Args, action_space: gym.Space, device: torch.device) -> None:
    available, total, parts = psutil.virtual_memory().available, 300_000_000, list[str]()  # for an evaluation
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    with contextlib.suppress(RuntimeError, TypeError):  # a variant's network may not run on the meta device
        for name, size in estimate_memory(variant, args, action_space):
            total, parts = total + size, [*parts, f"{size / 1e9:.1f} GB for {name}"]
            try:
                if device.type == "cpu" and total > available:
                    raise MemoryError
                torch.empty(total, dtype=torch.uint8, device=device)  # untouched, so it tests only `ulimit -v` or a GPU
            except (MemoryError, RuntimeError) as error:
                needs = f"training needs at least {total / 1e9:.1f} GB of memory, more than this process can get"
                raise UserError(f"{needs}: {', '.join(parts)}") from error
            finally:
                torch.cuda.empty_cache()


def resolve_run_directory(path: Path) -> Path:
    return (path.parent if path.name == "checkpoint.pt" else path).expanduser()


def read_checkpoint(run_directory: Path, verify: bool = True) -> dict[str, Any]:
    path = resolve_run_directory(run_directory) / "checkpoint.pt"
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and (entry := archive.testzip()):  # torch writes a CRC for each tensor, and never reads it
                raise zipfile.BadZipFile(f"wrong CRC of {entry}")
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        if (version := state["format"]) in range(1, CHECKPOINT_FORMAT + 1):
            _ = state["agent"], state["args"]["env_id"], state["replay"]["count"], state["progress"]["origin"]
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"there is no checkpoint at {path}") from error
    except Exception as error:  # torch has no one error for a damaged file
        if isinstance(error, PermissionError | MemoryError) or "unable to mmap" in str(error):
            raise UserError(f"cannot read {path}: {error}") from error
        raise UserError(f"{path} is cut off, damaged or not a STICA checkpoint") from error
    if version not in range(1, CHECKPOINT_FORMAT + 1):
        raise UserError(f"{path} has format {version}, and this script reads formats up to {CHECKPOINT_FORMAT}")
    return dict(variant="salient") | state  # formats 1 to 4 have no variant, and ablations/salient.py migrates them


def migrate_format_5(state: dict[str, Any]) -> dict[str, Any]:
    """It has no action space, and no reward range: the benchmarks' rewards reach 1, and OCVRL's have no other size."""
    args, is_ocvrl = state["args"], state["args"]["env_id"] in ENV_IDS and not hasattr(Args, "green_target")
    if args["env_id"] not in ENV_IDS:  # a user's task keeps the source of its frames
        args = args | dict(frame_source="observation,render")
    weights = state["agent"] | dict(reward_range=torch.tensor([is_ocvrl, 1.0], dtype=torch.float64))
    space = serialize_action_space(ACTION_SPACES[args["env_id"]]) if args["env_id"] in ENV_IDS else None
    return state | dict(format=6, args=args, agent=weights, action_space=space)


def migrate_format_6(state: dict[str, Any]) -> dict[str, Any]:
    """It refreshed the whole replay every `reencode_every` steps, and drew Safety Gym's floor with its reflection."""
    args = dict(state["args"])
    args["reencode_frames"] = Args.reencode_frames if args.pop("reencode_every") else 0
    args |= dict(floor_reflection=True) if "green_target" in args else {}
    if "soft_latents" in args:  # all but the salient variant
        args |= dict(noiseless_dynamics=False, rotary_slots=False, outlier_scale=0.0)
    return state | dict(format=7, args=args, progress=state["progress"] | dict(reencoded_step=0))


def migrate_format_7(state: dict[str, Any]) -> dict[str, Any]:
    """It did not merge slots."""
    added = dict(merge_threshold=0.0) if "soft_latents" in state["args"] else {}  # all but the salient variant
    return state | dict(format=8, args=state["args"] | added)


def migrate_checkpoint(state: dict[str, Any], variant: Variant) -> dict[str, Any]:
    state = variant.migrate(state)
    for migrate in [migrate_format_5, migrate_format_6, migrate_format_7][state["format"] - 5 :]:
        state = migrate(state)
    return state


def serialize_action_space(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Discrete):
        return dict(n=int(space.n), start=int(space.start))
    return dict(low=space.low.tolist(), high=space.high.tolist(), dtype=space.dtype.name)


def deserialize_action_space(saved: dict[str, Any]) -> gym.Space:
    if "n" in saved:
        return gym.spaces.Discrete(**saved)
    return gym.spaces.Box(*np.array([saved["low"], saved["high"]], saved["dtype"]), dtype=saved["dtype"])


def read_source_files(variant: Variant) -> dict[str, bytes]:
    """This script, and the loaded modules in the directory of the started script or of the variant's agent."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    paths = {name: Path(file) for name, file in files.items() if file}
    started = ["__main__"] * (sys.modules["__main__"].__spec__ is None and Path(sys.argv[0]).suffix == ".py")
    defining = [variant.make_agent.__module__] * (variant.make_agent is not Agent)
    directories = {paths[name].parent for name in started + defining if name in paths and name != "functools"}
    sources = [path for name, path in paths.items() if path.parent in directories or name.startswith("stica_")]
    return {path.name: path.read_bytes() for path in sorted({Path(__file__), *sources}) if path.suffix == ".py"}


def hash_files(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def open_checkpoint(run: Path, variant: Variant, argv: Sequence[str]) -> dict[str, Any]:
    """Read and migrate a checkpoint, if `variant` trained it. `argv` is for the command that an error suggests."""
    state = read_checkpoint(run)
    name, is_safety_gym = state["variant"], "green_target" in state["args"]
    if name != variant.name or is_safety_gym != hasattr(Args, "green_target"):
        command = format_command(name, is_safety_gym, argv)
        raise UserError(f"{run} was saved by another script ({name}, on {state['args']['env_id']}). Run: {command}")
    return migrate_checkpoint(state, variant)


def check_code(run: Path, state: dict[str, Any], variant: Variant, resuming: bool) -> None:
    """An edited script may compute another function of the same weights. A later release is not an edit."""
    for saved in state["progress"]["origin"].get("code", [])[-1:]:
        current = hash_files(read_source_files(variant))
        current[saved["script"]] = current[Path(__file__).name]
        edited = [name for name, digest in saved["files"].items() if current.get(name, digest) != digest]
        renamed = saved["script"] != Path(__file__).name and saved["script"] in edited
        if renamed or edited and saved["version"] == VERSION:
            message = f"{run} was trained by other code, in {', '.join(edited)}, which {run / saved['directory']} holds"
            if renamed or resuming:
                raise UserError(f"{message}. To go on with the present code, add --allow-code-change.")
            warnings.warn(message, stacklevel=3)


def load_weights(agent: Agent, state: dict[str, Any]) -> None:
    saved = state["action_space"] and deserialize_action_space(state["action_space"])
    if saved and (type(saved), gym.spaces.flatdim(saved)) != (type(agent.action_space), agent.action_size):
        raise UserError(f"the checkpoint's actions are {saved}, and {agent.args.env_id}'s are {agent.action_space}")
    try:
        agent.load_state_dict(state["agent"])
    except RuntimeError as error:
        command = state["progress"]["origin"]["command"]
        raise UserError(f"the checkpoint's weights do not match these networks. It comes from: {command}") from error


@preserve_random_states()
def load_agent(run: str | Path, variant: Variant = STICA, action_space: gym.Space | None = None) -> Agent:
    """A run's trained agent, on the CPU. Only a user's task saved before format 6 needs its `action_space`."""
    state = open_checkpoint(run := resolve_run_directory(Path(run)), variant, ["--evaluate", str(run)])
    check_code(run, state, variant, resuming=False)
    if action_space is None and state["action_space"] is None:
        raise UserError(f"{run} predates format 6, so load_agent needs action_space=env.action_space")
    space = deserialize_action_space(state["action_space"]) if action_space is None else action_space
    agent = variant.make_agent(deserialize_args(variant, state["args"]), space)
    load_weights(agent, state)
    return agent


def get_task_name(env_id: str) -> str:
    """The id without the module that registers it, whose path can differ between invocations."""
    return env_id.rpartition(":")[2]


def parse_integer(words: list[str]) -> int:
    """Also takes 1e5 and 100,000."""
    with contextlib.suppress(ValueError):
        return int(re.sub(r",(?=\d{3}\b)", "", words[0]))
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not an integer")
    return int(float(words[0]))


def parse_flags(args_class: Any, argv: Sequence[str], default: Args | None = None) -> Any:
    registry = tyro.constructors.ConstructorRegistry()
    spec = tyro.constructors.PrimitiveConstructorSpec(
        1, "INT", parse_integer, lambda x: type(x) is int, lambda x: [str(x)]
    )
    registry.primitive_rule(lambda info: spec if info.type is int else None)
    return tyro.cli(args_class, args=argv, default=default or tyro.MISSING_NONPROP, registry=registry)


def check_flags(argv: Sequence[str], variant: Variant) -> None:
    """Name the right form of flags that tyro would only call unrecognised."""
    if variant.name != "salient" and any(SALIENT_FLAGS.match(flag.replace("_", "-")) for flag in argv):
        named = any(re.match("--(env.id|resume|evaluate)", flag) for flag in argv)
        command = format_command("salient", False, argv if named else ["--env-id", Args.env_id, *argv])
        raise UserError(f"these flags belong to the salient variant, the agent of release 0.7.0. Run: {command}")
    for name, value in re.findall(r"(?i)--([\w-]+)[ =](true|false|yes|no|0|1)(?!\S)", shlex.join(argv)):
        if type(getattr(variant.args_class, name.replace("-", "_"), None)) is bool:
            raise UserError(f"--{name} takes no value such as {value}: write --{name} or --no-{name}")


def get_default_args(typed: Args, saved: dict[str, Any], env_id: str, variant: Variant) -> Args:
    """A preset's settings or a saved run's, adjusted to the task `env_id`."""
    new_task = not saved or get_task_name(env_id) != get_task_name(saved["env_id"])
    settings = dict(saved or variant.presets[typed.preset] | dict(preset=typed.preset), env_id=env_id)
    if new_task:
        settings = {name: value for name, value in settings.items() if name not in TASK_FLAGS}
    if new_task and env_id not in ENV_IDS and not typed.evaluate:  # a user's task, with unknown episodes and rewards
        names = {field.name for field in dataclasses.fields(variant.args_class)}
        names -= {"rotary_slots", "merge_threshold"} if saved else set()  # the saved weights depend on these
        settings |= {name: value for name, value in USER_TASK_DEFAULTS.items() if name in names}
        settings |= variant.presets[settings["preset"]] | dict(reward_scale=0.0)
    if typed.init_from and not typed.resume:
        settings |= {name: getattr(typed, name) for name in ("seed", "exp_name", "total_timesteps")}
        if not new_task or {env_id, saved["env_id"]} <= set(ENV_IDS):  # the autoencoder knows the scene
            settings["warmup_updates"] = 0
    if settings.get("init_from"):
        settings["init_from"] = Path(settings["init_from"])
    return deserialize_args(variant, settings)


def parse_args(argv: Sequence[str] | None = None, variant: Variant = STICA) -> tuple[Args, dict[str, Any]]:
    """Flags on top of a preset, or on top of a saved run's settings. Also returns that run's checkpoint."""
    argv = sys.argv[1:] if argv is None else argv
    check_flags(argv, variant)
    typed, state = parse_flags(variant.args_class, argv), {}  # only to learn where the defaults come from
    if typed.version:
        print(f"stica {VERSION}")
        sys.exit()
    typed.preset, env_id, run = typed.preset.strip().lower(), typed.env_id, typed.resume or typed.evaluate
    if typed.preset not in variant.presets:
        raise UserError(f"--preset must be {' or '.join(variant.presets)}, not {typed.preset!r}")
    if typed.evaluate and (typed.resume or typed.init_from):
        raise UserError(f"give {'--resume' if typed.resume else '--init-from'} or --evaluate, not both")
    if source := run or typed.init_from:
        state = open_checkpoint(source := resolve_run_directory(source), variant, argv)
        if typed.resume and "optimizers" not in state:
            raise UserError(f"{source} holds weights alone, so it cannot be resumed. Use --evaluate or --init-from.")
        if not typed.allow_code_change:
            check_code(source, state, variant, resuming=bool(typed.resume))
        if not any(re.match("--env.id", flag) for flag in argv) and ":" in (env_id := state["args"]["env_id"]):
            command = shlex.join([sys.executable, sys.argv[0], *argv, "--env-id", env_id])
            raise UserError(f"{source} names a module, which only --env-id imports. If you trust it, run: {command}")
    defaults = get_default_args(typed, state.get("args", {}), env_id := clean_env_id(env_id), variant)
    uses_gpu = typed.cuda and (defaults.cuda or "--cuda" in argv) and torch.cuda.is_available()
    defaults.compile = uses_gpu and not typed.evaluate
    args = parse_flags(variant.args_class, argv, defaults)
    args.env_id, args.preset = env_id, args.preset.strip().lower()
    args.resume, args.evaluate = args.resume and source, args.evaluate and source
    args.output_dir = args.output_dir and args.output_dir.expanduser()
    clean_task_flags(args)
    if args.preset != defaults.preset:
        raise UserError(f"--preset {args.preset} does not match the checkpoint's {defaults.preset}")
    if run:
        overridable = ["cuda", "threads", "eval_episodes", "env_id"]
        if args.evaluate:
            overridable += ["seed", "action_repeat", *TASK_FLAGS]
        else:
            overridable += ["total_timesteps", "eval_every", "checkpoint_every"]
            overridable += ["buffer_size"] * (args.buffer_size < defaults.buffer_size)
            if get_task_name(env_id) != get_task_name(state["args"]["env_id"]):
                saved_id = state["args"]["env_id"]
                raise UserError(f"--env-id {env_id} does not match the checkpoint's {saved_id}. Use --init-from.")
        for name, saved in serialize_args(defaults).items():
            if name not in overridable and (value := serialize_args(args)[name]) != saved:
                raise UserError(f"{format_flag(name)} {value} does not match the checkpoint's {saved}")
        if args.total_timesteps < (taken := state["replay"]["count"]):
            raise UserError(f"--total-timesteps {args.total_timesteps} is less than the {taken} already taken")
    validate_args(args)
    return args, state


def write_atomically(path: Path, write: Callable[[Any], object]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(f"cannot write {path}, which is left as it was: {error.__context__ or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def save_checkpoint(learner: Learner, variant_name: str, run_directory: Path) -> None:
    state = dict(format=CHECKPOINT_FORMAT, variant=variant_name, args=serialize_args(learner.args))
    state |= learner.state_dict() | dict(action_space=serialize_action_space(learner.agent.action_space))
    write_atomically(run_directory / "checkpoint.pt", lambda file: torch.save(state, file))


def get_commit() -> str | None:
    """None for a script that git does not track, such as an installed one."""
    path = Path(__file__)
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = functools.partial(subprocess.check_output, cwd=path.parent, text=True, stderr=subprocess.DEVNULL)
        git(["git", "ls-files", "--error-unmatch", path.name])
        return git(["git", "describe", "--always", "--dirty"]).strip()
    return None


def record_code(learner: Learner, sources: dict[str, bytes], run_directory: Path) -> None:
    """Copy the source files into the run directory, unless they are those that trained the run last."""
    history, files = learner.progress.origin.setdefault("code", []), hash_files(sources)
    if not history or history[-1]["files"] != files:
        directory = f"code/{hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]}"
        (run_directory / directory).mkdir(parents=True, exist_ok=True)
        for name, content in sources.items():
            (run_directory / directory / name).write_bytes(content)
        entry = dict(step=learner.step, version=VERSION, commit=get_commit(), script=Path(__file__).name)
        history.append(entry | dict(files=files, directory=directory))


def format_task(env_id: str) -> str:
    return re.sub(r"[^\w.]", "-", re.sub(r"^.*[/\\](.*)\.py:", r"\1:", env_id))


def describe_invocation(agent: Agent) -> dict[str, Any]:
    gpu = f", {torch.cuda.get_device_name()}" if agent.device.type == "cuda" else ""
    return dict(
        command=shlex.join(["python", *sys.argv]),
        commit=get_commit(),
        hardware=f"{torch.cpu.get_capabilities()['cpu_name']}{gpu}, {platform.system()}",
        threads=agent.args.threads,
        versions={
            d.name: d.version for name in ("torch", "mujoco") for d in importlib.metadata.distributions(name=name)
        }
        | dict(stica=VERSION),
    )


def create_run_directory(learner: Learner, variant_name: str, sources: dict[str, bytes]) -> Path:
    """The directory takes its name only once it holds a checkpoint, so that it can always be resumed."""
    args, learner.progress.origin = learner.args, describe_invocation(learner.agent)
    parent, prefix = args.output_dir or Path("runs"), f"{format_task(args.env_id)}__{args.exp_name}__{args.seed}"
    (draft := parent / f".draft-{uuid.uuid4().hex}").mkdir(parents=True)
    try:
        record_code(learner, sources, draft)
        save_checkpoint(learner, variant_name, draft)
        with filelock.FileLock(parent / ".lock"):
            names = (parent / f"{prefix}__{seconds}" for seconds in itertools.count(int(time.time())))
            return draft.rename(next(name for name in names if not name.exists()))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def lock_run_directory(directory: Path, timeout: float = 10) -> contextlib.AbstractContextManager:
    """`timeout` gives a process that was just told to stop the time to save."""
    try:
        return filelock.FileLock(directory / ".lock").acquire(timeout)
    except filelock.Timeout as error:
        raise UserError(f"another process is training in {directory}") from error


def start_tracking(args: Args, run_directory: Path) -> contextlib.AbstractContextManager:
    """W&B mirrors the TensorBoard events. The id comes from the directory's name, so a resume continues its run."""
    import wandb

    name = run_directory.resolve().name
    return wandb.init(
        project=args.wandb_project_name,
        entity=args.wandb_entity,
        name=name,
        id=hashlib.sha256(name.encode()).hexdigest()[:16],
        resume="allow",
        config=serialize_args(args),
        allow_val_change=True,
        dir=run_directory,
        sync_tensorboard=True,
    )


class Run:
    """Writes a run directory: TensorBoard events, evaluations, result.json and checkpoints."""

    def __init__(self, learner: Learner, variant_name: str, directory: Path, eval_env: gym.Env) -> None:
        self.learner, self.variant_name, self.directory, self.eval_env = learner, variant_name, directory, eval_env
        self.args, self.progress = learner.args, learner.progress
        self.logged_step, self.episode_end_steps = learner.step, list[int]()
        self.start_time = time.monotonic() - self.progress.seconds
        self.writer = SummaryWriter(directory, purge_step=learner.step + 1)  # hides events past the checkpoint
        self.writer.add_text(
            "hyperparameters", textwrap.indent(json.dumps(serialize_args(self.args), indent=1), "    ")
        )
        self.bar = tqdm(initial=learner.step, total=self.args.total_timesteps, smoothing=0.05, mininterval=1)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start_time

    def log_scalars(self, section: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if value is not None:
                self.writer.add_scalar(f"{section}/{name}", value, self.learner.step)

    def log_warmup(self) -> None:
        if self.progress.warmup_updates % 50 == 0:
            total = self.args.warmup_updates + self.args.dynamics_warmup_updates
            self.bar.set_postfix(warmup_updates=f"{self.progress.warmup_updates}/{total}")

    def log_episode(self, totals: dict[str, float]) -> None:
        for name in sorted((totals.keys() & SCORE_NAMES) - set(self.progress.score_names)):
            self.progress.score_names.append(name)
            for step in self.episode_end_steps:  # the episodes before the score's first report had 0
                self.writer.add_scalar(f"charts/episodic_{name}", 0, step)
        self.episode_end_steps.append(self.learner.step)
        totals = dict.fromkeys(self.progress.score_names, 0.0) | totals
        self.log_scalars("charts", {f"episodic_{key}": value for key, value in totals.items()})
        self.bar.set_postfix(episodic_return=totals["return"], refresh=False)
        step, curve = math.ceil(self.learner.step / CURVE_STEPS) * CURVE_STEPS, self.progress.training
        if not curve or curve[-1]["step"] != step:
            curve.append({"step": step, "seconds": 0.0, "episodes": 0, "return": 0.0})
        curve[-1] |= dict(seconds=round(self.seconds, 1), episodes=curve[-1]["episodes"] + 1)
        curve[-1]["return"] += (totals["return"] - curve[-1]["return"]) / curve[-1]["episodes"]

    @property
    def evaluated_step(self) -> int:
        return self.progress.evaluations[-1]["step"] if self.progress.evaluations else 0

    def log_and_save(self) -> None:
        """Log, evaluate and save, each if a multiple of its interval has passed since it was last done."""
        learner, args, step = self.learner, self.args, self.learner.step

        def is_due(interval: int, last_step: int) -> bool:
            return step // interval > last_step // interval or last_step < step == args.total_timesteps

        self.bar.update(step - self.logged_step)
        if is_due(100, self.logged_step):
            lr, memory = learner.optimizers["policy"].param_groups[0]["lr"], psutil.Process().memory_info().rss / 1e9
            self.log_scalars("charts", dict(SPS=step / self.seconds, learning_rate=lr, memory_gb=memory))
            self.log_scalars("charts", dict(simulator_steps=args.action_repeat * step))
            self.log_scalars("losses", learner.metrics)
        # A user's one environment may share its simulator with evaluation's, which then waits for the episode's end.
        worker, *others = learner.workers
        may_evaluate = worker.replayable or others or worker.obs is None or step == args.total_timesteps
        if evaluating := may_evaluate and is_due(args.eval_every, self.evaluated_step):
            self.evaluate()
        if evaluating or is_due(args.checkpoint_every, self.logged_step):
            self.save()
        self.logged_step = step

    def evaluate(self) -> None:
        step, agent = self.learner.step, self.learner.agent
        output_directory = self.directory / "pictures" / f"{step:06d}"
        with preserve_random_states():  # outside the interruptible call, so that a signal cannot skip the restoring
            scores = call_interruptibly(evaluate, agent, self.eval_env, output_directory, self.progress.score_names)
        self.progress.evaluations.append(dict(step=step, seconds=round(self.seconds, 1)) | scores)
        self.log_scalars("eval", {f"episodic_{key}": scores[key] for key in ("return", *SCORE_NAMES)})
        for path in output_directory.glob("*"):  # as encoded files, which lets a GIF play
            image = Summary.Image(encoded_image_string=path.read_bytes())
            summary = Summary(value=[Summary.Value(tag=f"pictures/{path.stem}", image=image)])
            self.writer._get_file_writer().add_summary(summary, step)
        self.bar.write(f"global_step={step}, eval_return={scores['return']:.3f}, pictures in {output_directory}")

    def save(self) -> None:
        """The checkpoint comes first, so that result.json never has a score without its weights."""
        progress, progress.seconds = self.progress, self.seconds
        self.writer.flush()
        save_checkpoint(self.learner, self.variant_name, self.directory)
        result = dict(args=serialize_args(self.args), variant=self.variant_name, **progress.origin)
        text = json.dumps(result | dict(evaluations=progress.evaluations, training=progress.training), indent=1)
        write_atomically(self.directory / "result.json", lambda file: file.write(text.encode() + b"\n"))

    def close(self) -> None:
        self.bar.close()
        self.writer.close()


@contextlib.contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM and SIGHUP set an event, so that the loop can finish its iteration and save."""
    stop = threading.Event()

    def request_stop(number: int, frame: Any) -> None:
        stop.set()
        if any(caller.f_code.co_name == call_interruptibly.__name__ for caller, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def configure_torch(args: Args) -> torch.device:
    """With --compile, fail before the random steps if there is no compiler."""
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # sharp softmaxes leave subnormal numbers, which are slow on a CPU
    if args.compile:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            torch.compile(lambda x: x.sin(), fullgraph=True)(torch.zeros(2, device=device))
        except Exception as error:  # each backend fails in its own way
            raise UserError(f"torch.compile fails here ({str(error).splitlines()[0]}). Use --no-compile.") from error
    return device


def evaluate_checkpoint(agent: Agent, env: gym.Env, state: dict[str, Any], run_directory: Path) -> None:
    args, progress = agent.args, Progress(**state["progress"])
    same_task = get_task_name(args.env_id) == get_task_name(state["args"]["env_id"])
    name = f"evaluate-{'' if same_task else format_task(args.env_id) + '-'}seed-{args.seed}"
    print(f"pictures in {(output_directory := args.output_dir or run_directory / 'pictures' / name)}")
    scores = evaluate(agent, env, output_directory, progress.score_names if same_task else ())
    print(json.dumps(dict(step=state["replay"]["count"], seconds=round(progress.seconds, 1)) | scores))


def train_and_save(run: Run, stop: threading.Event) -> None:
    """Whatever ends training early, save the collected steps before writing to a terminal that may be closed."""
    args, learner = run.args, run.learner
    try:
        run.save()  # a larger --total-timesteps must outlive a kill
        train(learner, run, stop)
    except KeyboardInterrupt:
        pass
    finally:
        finished = run.evaluated_step == args.total_timesteps and not sys.exception()
        if not (finished or isinstance(sys.exception(), DivergenceError)):
            run.save()
            flags = ["--resume", str(run.directory), *["--env-id", args.env_id] * (":" in args.env_id)]
            if args.track:
                flags += ["--track", "--wandb-project-name", args.wandb_project_name]
                flags += ["--wandb-entity", args.wandb_entity] if args.wandb_entity else []
            print(f"Stopped at step {learner.step}. Resume with:\n{shlex.join([sys.executable, sys.argv[0], *flags])}")


def main(argv: Sequence[str] | None = None, variant: Variant = STICA) -> None:
    sources = read_source_files(variant)  # before a user's environment is imported: its code stays private
    args, state = parse_args(argv, variant)
    with contextlib.ExitStack() as stack:

        def open_env() -> gym.Env:
            seed_global_generators(args.seed)
            torch.manual_seed(args.seed)
            return stack.enter_context(variant.make_env(args.env_id, args))

        if args.resume:
            stack.enter_context(lock_run_directory(args.resume))
            state.clear()
            args, state = parse_args(argv, variant)  # the lock's last holder may have saved a newer checkpoint
        device, env = configure_torch(args), open_env()
        if not args.evaluate:
            check_memory(variant, args, env.action_space, device)
        torch.manual_seed(args.seed)
        agent = variant.make_agent(args, env.action_space).to(device)
        if state:
            load_weights(agent, state)
        other = "--preset paper has the paper's sizes" if args.preset == "small" else "--preset small suits a CPU"
        print(f"{variant.name} on {args.env_id}: preset {args.preset} ({other})")
        print(env.metadata.get("description", "frames from the observation"))
        print(f"device {device}, {sum(parameter.numel() for parameter in agent.parameters()):,} parameters")
        if args.evaluate:
            return evaluate_checkpoint(agent, env, state, args.evaluate)

        with preserve_random_states():
            envs = [env, *(open_env() for _ in range(args.num_envs - 1))]
            try:
                eval_env = open_env()
            except Exception as error:
                if args.num_envs > 1 or env.metadata.get("replayable"):
                    raise
                print(f"Evaluation shares the training environment, since a second one does not open: {error!r}")
                eval_env = env
        learner = variant.make_learner(agent, envs)
        if args.resume:
            learner.load_state_dict(state)
            record_code(learner, sources, args.resume)
            if learner.step < args.total_timesteps:
                invocation = dict(step=learner.step) | describe_invocation(agent)
                learner.progress.origin.setdefault("resumes", []).append(invocation)
        elif state:  # --init-from: the replay is new, and so is its range of rewards
            agent.reward_range[0], agent.reward_range[1] = math.inf, 0.0
        state.clear()  # releases the memory-mapped file
        stop = stack.enter_context(stop_on_signals())
        if not (run_directory := args.resume):
            run_directory = create_run_directory(learner, variant.name, sources)
            stack.enter_context(lock_run_directory(run_directory))
        print(f"run directory {run_directory}", flush=True)
        if (args.total_timesteps - args.learning_starts) * args.updates_per_step < 1:
            steps = f"--total-timesteps {args.total_timesteps} and --learning-starts {args.learning_starts}"
            print_warning(f"nothing will be trained, since {steps} leave no update of the policy")
        if args.preset == "paper" and device.type == "cpu":  # docs/results.md has the measurement
            print("An update of this preset takes minutes on a CPU core, so the run would take months.", flush=True)
        if args.track:
            stack.enter_context(start_tracking(args, run_directory))
        with contextlib.closing(Run(learner, variant.name, run_directory, eval_env)) as run:
            train_and_save(run, stop)


def cli(variant: Variant = STICA) -> None:
    try:
        main(variant=variant)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # outside training, there is nothing to save
        sys.exit(130)


if __name__ == "__main__":
    cli()
