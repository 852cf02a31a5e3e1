"""STICA on the OCVRL tasks, from 64x64 frames (Nishimoto and Matsubara, arXiv 2511.14262).

    python stica_ocvrl.py --env-id ObjectGoal           # train; one CPU core is enough
    python stica_ocvrl.py --env-id module:Name-v0       # any Gymnasium environment with RGB frames
    python stica_ocvrl.py --preset paper                # the paper's sizes; needs a GPU
    python stica_ocvrl.py --resume runs/NAME            # continue a run
    python stica_ocvrl.py --evaluate runs/NAME          # score it and draw its figures

Equation, table and figure numbers are the paper's. TWM (Robine et al. 2023) is the agent that it builds on.
Shapes: B batch, T time steps, H imagined steps, n slots, P cells, A action size, D width, nh heads, d head size.
A latent z is (n, 16, 8): for each slot, 16 categoricals of 8 classes.
"""

# /// script
# requires-python = ">=3.15"
# dependencies = [
#   "torch>=2.16", "gymnasium>=1.4", "mujoco>=4.2", "numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22",
#   "opencv-python-headless>=5.1", "pytorch-optimizer>=4.1.2", "pillow>=13.1", "tqdm>=4.70", "psutil>=7.2",
#   "filelock>=4.7",
# ]
# ///

import contextlib
import copy
import dataclasses
import difflib
import functools
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import threading
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from PIL import Image, ImageDraw
from pytorch_optimizer import SOAP
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train STICA. Defaults are the `small` preset, sized for one CPU core; any flag overrides its preset."""

    env_id: str = "ObjectGoal"  # ObjectGoal, ObjectInteraction, ObjectReaching, or a Gymnasium id: module:Name-v0
    preset: str = "small"  # `small`, or `paper` for Table 3's values with no departure but the entropy hinge
    exp_name: str = Path(sys.argv[0]).stem  # the name of this experiment, used in the run directory's name
    seed: int = 1  # seed of the weights, the episodes and all sampling
    cuda: bool = True  # use a GPU if there is one
    compile: bool = False  # torch.compile, with CUDA graphs and bfloat16 on a GPU, where it is the default
    threads: int = 1  # CPU threads for torch; a seed repeats exactly only with the same number
    resume: Path | None = None  # continue this run directory; a larger --total-timesteps extends it
    evaluate: Path | None = None  # score the weights in this run directory and draw their figures

    # Schedule. Steps are agent steps, summed over the environments.

    total_timesteps: int = 100_000  # steps, the random ones included (Table 3)
    num_envs: int = 8  # environments that act in one batch
    learning_starts: int = 5_000  # random steps before any learning (TWM)
    random_hold: int = 3  # mean repeat count of each random action; 1 resamples every step
    random_episode_steps: int = 0  # truncate random episodes at this length, for more layouts; 0 for no limit
    warmup_updates: int = 2_500  # updates of the autoencoder alone, on the random steps
    dynamics_warmup_updates: int = 600  # then updates of the whole world model, before the policy acts
    updates_per_step: float = 0.04  # updates of the dynamics, policy and value per step
    autoencoder_every: int = 3  # the autoencoder takes part in one update of this many
    reencode_every: int = 10_000  # steps between refreshes of the replay's cached latents; 0 encodes every batch
    anneal_steps: int = 100_000  # the learning rates and --action-std fall linearly for this many steps
    anneal_to: float = 0.2  # the fraction of their initial values at which they end
    buffer_size: int = 100_000  # steps that the replay holds (TWM: the whole run)
    eval_every: int = 25_000  # steps between evaluations; there is always one at the end
    eval_episodes: int = 200  # episodes per evaluation (section 4.1)
    checkpoint_every: int = 5_000  # steps between checkpoints
    soap: bool = True  # optimise the world model with SOAP (Vyas et al. 2024), in place of AdamW
    actor_critic_soap: bool = True  # and the policy and value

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
    batch_size: int = 40  # B, windows per world-model update
    history_length: int = 5  # T, the steps in a window and the context length of attention
    dynamics_lr: float = 3e-3  # learning rate of the dynamics
    reward_coef: float = 100.0  # β1, the weight of J_rew in eq. 5; at Table 3's 10, a small model ignores the reward
    discount_coef: float = 100.0  # β2, the weight of J_dis in eq. 5 (Table 3)
    weight_decay: float = 0.3  # decoupled weight decay of the three Transformers

    # Policy and value

    policy_dim: int = 48  # embedding size of the two causal Transformers
    policy_layers: int = 2  # layers of the causal Transformers
    policy_feedforward: int = 48  # feed-forward size of the causal Transformers
    causality_units: int = 32  # units in both hidden layers of the causality-score MLP
    imagination_batch: int = 96  # imagined rollouts per update, rounded up to a multiple of 4 if they are paired
    imagination_horizon: int = 6  # H, the steps in a rollout
    imagination_context: int = 3  # real steps in the memory when a rollout starts; one frame does not show velocity
    gamma: float = 0.95  # γ, the discount factor
    gae_lambda: float = 0.95  # λ of GAE (Table 3)
    norm_adv: bool = True  # standardise the advantages of each batch
    advantage_floor: float = 0.01  # added to their standard deviation, so that noise is not amplified
    ent_coef: float = 0.1  # weight of the policy's entropy, for discrete actions
    action_std: float = 0.5  # standard deviation of continuous actions, which range over [-1, 1]
    policy_lr: float = 1e-3  # learning rate of the policy
    value_lr: float = 2e-3  # learning rate of the value

    # Departures from the paper (docs/paper.md)

    invariant_slots: bool = True  # attend and decode relative to each slot's position and scale (Biza et al. 2023)
    background_first: bool = True  # fit the background to the median frame before the slots learn
    whitened_loss: bool = True  # whiten the encoder's input and J_rec's error, under a Student-t likelihood
    mask_coef: float = 1.0  # weight of the masks' overlap penalty; 0 also turns off the warm-up's clustering loss
    soft_latents: bool = True  # shrink each one-hot sample toward its categorical's probabilities
    two_hot_reward: bool = True  # J_rew is a cross-entropy over the rewards -1, 0 and 1, in place of a Normal
    ending_share: float = 0.25  # fraction of the sampled windows that precede a terminal step; 0 for uniform replay
    noise_correlation: float = 0.9  # lag-1 correlation of the noise on continuous actions; 0 for independent noise
    paired_rollouts: bool = True  # for continuous actions, imagine each start as two pairs with opposite noise
    value_correction: bool = False  # predict the value error of the imagined latent, and add it to the imagined reward
    habit_coef: float = 0.0  # weight of the action-consistency loss in states of below-average value; 0 for none
    reward_scale: float = 20.0  # the agent sees tanh(scale * reward); 1 is TWM's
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
    reencode_every=0,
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
    soft_latents=False,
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


def autocast_bfloat16(x: Tensor) -> torch.autocast:
    """For the wide layers, with --compile on a GPU. Attention over pixels, output heads and losses stay in float32."""
    return torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda and torch.compiler.is_compiling())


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
    """Random directions (16, 4) and levels (16, 8), which only initialise two linear layers.

    Each categorical starts as a soft quantiser of a random projection of the slot, and the decoder's pose layer as
    its inverse. The encoder and the decoder must agree, so the draw does not depend on --seed.
    """
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(CATEGORICALS, POSE_SIZE, generator=generator) * torch.tensor([1, 1, 0.5, 0.5])
    offsets = (torch.rand(CATEGORICALS, 1, generator=generator) - 0.5) * 2 / CLASSES
    return F.normalize(directions), make_coordinates(CLASSES) + offsets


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


class Encoding(NamedTuple):
    logits: Tensor  # (B, n, 16, 8), normalised
    attention: Tensor  # (B, n, P), each slot's share of each cell


class Encoder(nn.Module):
    """Eq. 1: convolutions, then Slot Attention (Locatello et al. 2020), then the logits of each slot's latent."""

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

        for _ in range(self.iterations):
            normed = self.slot_norm(slots)
            logits = self.query(normed) @ features.mT / math.sqrt(D)  # (B, n, P)
            if pose is not None:
                logits = logits + self.compute_position_logits(normed, pose, cells)
            attention = torch.cat([logits, *background], 1).softmax(1)[:, :n]  # the slots compete for each cell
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
        return Encoding(normalize_logits(self.head(slots) if pose is None else self.pose_head(slots, pose)), attention)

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
        self.pose = nn.Linear(LATENT_SIZE, POSE_SIZE, bias=False) if args.invariant_slots else None
        if self.pose is not None:
            directions, levels = make_initial_code()
            self.pose.weight.data = LOGIT_GAIN * (directions.pinverse()[..., None] * levels).flatten(1)

    def forward(self, z: Tensor) -> Reconstruction:
        z, cells = z.flatten(-2), make_coordinate_grid(self.cells, z.device)
        with autocast_bfloat16(z):
            decoded = self.slot_decoder(self.latent_mlp(z)[:, :, None] + self.position_mlp(4 * cells))
        decoded = F.pixel_shuffle(decoded.float().mT.unflatten(-1, (self.cells, self.cells)), self.upsampling)
        rgb, m = 0.5 + decoded[:, :, :3], 4 * decoded[:, :, 3:]  # (B, n, channels, K, K)
        if self.pose is not None:  # departure: the latent gives a pose, around which an untrained mask is a blob
            m = m - 12 * make_coordinate_grid(m.shape[-1], z.device).square().sum(-1).view(m.shape[-2:])
            rgb, m = place_in_frame(torch.cat([rgb, m], 2), self.pose(z) / LOGIT_GAIN).split([3, 1], 2)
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


def match_slots(prior: Tensor, posterior: Tensor, permutations: Tensor, min_logit: float = -math.inf) -> Tensor:
    """Reorder the prior's slots by the one of `permutations` (n!, n) that minimises the L1 distance of the logits."""
    with torch.no_grad():
        distance = torch.cdist(posterior.flatten(-2).clamp_min(min_logit), prior.flatten(-2).clamp_min(min_logit), p=1)
        totals = distance.flatten(-2) @ F.one_hot(permutations, permutations.shape[1]).flatten(1).T.float()
    return prior.gather(-3, permutations[totals.argmin(-1)][..., None, None].expand_as(prior))


def compute_student_t_loss(residuals: Tensor, offset: float, weight: float) -> Tensor:
    """A multivariate Student-t's negative log-likelihood for each sample, up to `weight` and a constant."""
    return weight * (residuals.square().flatten(1).sum(1) / offset).log1p().mean()


CLUSTERING_UPDATES = 500  # the warm-up's first updates, after which eq. 3 maintains the attention


def compute_clustering_loss(attention: Tensor, images: Tensor) -> Tensor:
    """Departure: soft k-means. The attention must reconstruct each cell's mean colour from one colour per slot.

    Early on, the decoder's gradient teaches the attention to ignore any colour that it cannot draw yet.
    """
    colours = F.avg_pool2d(images, 4).flatten(2).mT  # (B, P, 3)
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

    def forward(
        self, last_reward: Tensor, z: Tensor, action: Tensor, episode: Tensor, memory: Memory | None = None
    ) -> tuple[Prediction, Memory]:
        """last_reward, episode: (B, T). z: (B, T, n, 16, 8). action: (B, T, A). `memory` holds the steps before."""
        reward_token, action_token = self.embed_reward(last_reward[..., None]), self.embed_action(action)
        tokens = torch.cat([reward_token[:, :, None], self.embed_slot(z.flatten(-2)), action_token[:, :, None]], 2)
        hidden, memory = self.aggregate(tokens, episode, memory)
        h, h_prime = hidden[:, :, 1:-1], hidden[:, :, -1]  # the outputs at the slots, and at the action
        skip = 0.7 * (z.flatten(-2) + 0.02).log()  # smoothed logits of z, so that the predictor learns a change
        logits = normalize_logits(skip + self.latent_predictor(h))
        reward, reward_logits = self.predict_reward(h_prime)
        correction = None if self.correction_predictor is None else 0.3 * self.correction_predictor(h_prime)[..., 0]
        return Prediction(logits, reward, self.discount_predictor(h_prime)[..., 0], reward_logits, correction), memory

    def aggregate(self, tokens: Tensor, episode: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        """f^h: tokens (B, T, n + 2, D) to hidden states of the same shape, and the memory for the next step."""
        x, keys, values = tokens.flatten(1, 2), [], []
        episode = episode if memory is None else torch.cat([memory.episode, episode], 1)
        mask, offset = make_time_mask(episode, tokens.shape[1], self.args.history_length)
        with autocast_bfloat16(x):
            for i, (block, position_keys) in enumerate(zip(self.blocks, self.encode_offsets(offset), strict=True)):
                q, k, v = block.project_qkv(x)
                if memory is not None:
                    k, v = torch.cat([memory.keys[i], k], 2), torch.cat([memory.values[i], v], 2)
                queries = q + self.content_bias, q + self.position_bias
                x = block.apply_residual_and_ffn(x, compute_relative_attention(*queries, k, position_keys, mask) @ v)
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


def compute_dynamics_loss(agent: "Agent", batch: TransitionBatch) -> tuple[Metrics, Tensor]:
    """Eq. 5 on windows of T + 1 steps. Also returns the matched predictions of the last T, which eq. 3 needs."""
    args, posterior = agent.args, batch.logits[:, 1:].detach()
    now = TransitionBatch(*(column[:, :-1].detach() for column in batch))
    prediction, _ = agent.dynamics(now.last_reward, agent.sample_latent(now.logits), now.action, now.episode)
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
    metrics = dict(dynamics_loss=loss, transition_loss=J_cross, reward_loss=J_rew, discount_loss=J_dis)
    if prediction.correction is not None:  # departure
        J_cor = (compute_correction_error(agent, prediction.correction, posterior, prior) * same_episode_mask).mean()
        metrics |= dict(dynamics_loss=loss + 10 * J_cor, correction_loss=J_cor)
    return metrics, prior


# ============================= Causal policy and value (eqs. 6 to 8) =============================


def compute_causal_influence(p: Tensor) -> Tensor:
    """W G Wᵀ (B, 1 + n, 1 + n) from causality scores p (B, n): how likely token j is to influence token i."""
    # Eq. 6: G[i, j] = 1 when role j influences role i. The roles: target, causal object, non-causal object.
    G = p.new_tensor([[1, 1, 0], [0, 1, 0], [0, 0, 1]])
    # Eq. 7: each token's distribution over the roles. Token 0 is the target.
    target_role = p.new_tensor([1, 0, 0]).expand(len(p), 1, 3)
    W = torch.cat([target_role, torch.stack([torch.zeros_like(p), p, 1 - p], -1)], 1)
    return W @ G @ W.mT


class CausalOutput(NamedTuple):
    output: Tensor  # (B, A): the action's logits or mean. (B, 1): the value.
    scores: Tensor  # (B, n), the causality scores p
    attention: Tensor  # (B, n), from the target token to each slot, averaged over layers and heads


class CausalTransformer(nn.Module):
    """The policy's or the value's network: a learnable target token reads the slots through causal attention."""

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

    def forward(self, z: Tensor) -> CausalOutput:
        """z: (B, n, 16, 8)."""
        z, target_attention = z.flatten(-2), []
        p = torch.ones_like(z[..., 0]) if self.causality is None else self.causality(z)[..., 0].sigmoid()
        x = torch.cat([self.target.expand(len(z), 1, -1), self.embed_slot(z)], 1)
        with autocast_bfloat16(x):
            for block in self.blocks:
                q, k, v = block.project_qkv(x)
                if block is self.blocks[-1]:  # only the target token's output is used
                    q, x = q[:, :, :1], x[:, :1]
                attention = self.compute_attention(q, k, p)
                x = block.apply_residual_and_ffn(x, attention @ v)
                target_attention.append(attention[:, :, 0, 1:].detach())
        return CausalOutput(self.head(self.norm(x[:, 0])), p, torch.cat(target_attention, 1).mean(1))

    def compute_attention(self, q: Tensor, k: Tensor, p: Tensor) -> Tensor:
        """Eq. 8's weights, Norm(softmax(Q Kᵀ / √d) ⊙ W G Wᵀ), for q and k of (B, nh, tokens, d)."""
        attention = softmax_short_axis(q @ k.mT / math.sqrt(q.shape[-1]))
        attention = attention * compute_causal_influence(p)[:, None, : q.shape[2]] + 1e-12  # no row underflows to 0
        return attention / attention.sum(-1, keepdim=True)


# ================================= Agent, replay, imagination and A2C =================================


class UserError(ValueError):
    """An error that the user can correct. It is shown as one message, without a traceback."""


class Agent(nn.Module):
    """STICA's networks. Inside the agent an action is a vector: one-hot, or scaled to [-1, 1]."""

    MIN_MATCHED_LOGIT = -4.0  # so that classes which both sides rule out do not decide how slots are matched
    action_std: Tensor
    slot_permutations: Tensor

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
        permutations = list(itertools.permutations(range(args.num_slots)))
        self.register_buffer("slot_permutations", torch.tensor(permutations), persistent=False)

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
        space: Any = self.action_space
        if self.discrete:
            return space.start + int(action.argmax())
        fraction = (action.numpy().reshape(space.shape) + 1) / 2
        return (space.low + fraction * (space.high - space.low)).astype(space.dtype).clip(space.low, space.high)

    def transform_reward(self, reward: float) -> float:
        return math.tanh(self.args.reward_scale * reward)


compile_once = functools.cache(functools.partial(torch.compile, fullgraph=True, dynamic=False, mode="reduce-overhead"))


def call_compiled(function: Callable[..., Any], agent: Agent, *inputs: Any) -> Any:
    """`function(agent, *inputs)`. With --compile it runs as one graph, which a GPU replays in one launch."""
    return (compile_once(function) if agent.args.compile else function)(agent, *inputs)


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
        self.count = state["count"]
        for column, saved in zip((self.obs, *self.transitions), state["columns"], strict=True):
            column[: len(saved)] = saved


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


def compute_warmup_loss(agent: Agent, obs: Tensor, clustering_weight: Tensor) -> Metrics:
    """Eq. 3 before the dynamics predicts anything, and so without J_cross."""
    frames = agent.preprocess_obs(obs)
    images = agent.center_frames(frames)
    posterior, attention = agent.encoder(images)
    metrics = compute_autoencoder_loss(agent, frames, posterior, J_cross=frames.new_zeros(()))
    clustering = compute_clustering_loss(attention, images)
    loss = metrics["autoencoder_loss"] + clustering_weight * clustering
    return metrics | dict(autoencoder_loss=loss, clustering_loss=clustering)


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
    return z[:, -1:].clone(), agent.dynamics(last_reward[:, :-1], z[:, :-1], action[:, :-1], episode[:, :-1])[1]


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
    if agent.paired:  # departure: each start has two independent pairs of rollouts, and a pair has opposite noise
        context = TransitionBatch(*(torch.cat(4 * [column]) for column in context))
    noise = torch.randn(len(context.action) // (1 + agent.paired), agent.action_size, device=agent.device)
    start, memory = call_compiled(prefill_memory, agent, context)
    z, reward, episode, steps = start, context.last_reward[:, -1:].clone(), context.episode[:, -1:].clone(), []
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


class Worker:
    """One training environment, and its episode in progress."""

    def __init__(self, agent: Agent, env: gym.Env, episode: int) -> None:
        self.agent, self.env = agent, env
        self.reset(episode)

    def reset(self, episode: int) -> None:
        self.obs, _ = self.env.reset(seed=get_episode_seed(self.agent.args.seed, episode, evaluation=False))
        self.episode, self.last_reward, self.totals = episode, 0.0, Counter[str]()
        self.actions: list[list[float]] = []

    def step(self, action: Tensor) -> tuple[float, bool, bool]:
        """Returns the transformed reward, `terminated` and `truncated`."""
        self.obs, reward, terminated, truncated, info = self.env.step(self.agent.to_env_action(action))
        self.actions.append(action.tolist())
        self.last_reward = self.agent.transform_reward(float(reward))
        self.totals.update(
            {"return": reward, "length": 1} | {key: info[key] for key in ("cost", "success") if key in info}
        )
        return self.last_reward, bool(terminated), bool(truncated)

    def sample_random_action(self) -> Tensor:
        repeat = self.actions and torch.rand(()) >= 1 / self.agent.args.random_hold
        return torch.tensor(self.actions[-1]) if repeat else self.agent.sample_random_action()

    def restore(self, episode: int, actions: list[list[float]]) -> None:
        """Replay a checkpoint's episode. An environment that may not repeat from its seed starts the next one."""
        if actions and not self.env.metadata.get("replayable"):
            episode, actions = episode + self.agent.args.num_envs, []
        self.reset(episode)
        for action in actions:
            self.step(torch.tensor(action))


@dataclass
class Progress:
    """A run's counters and scores. The step count is the replay's."""

    warmup_updates: int = 0
    updates: int = 0
    seconds: float = 0.0
    evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    training: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # mean return per CURVE_STEPS steps
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # the command, commit, hardware and versions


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
        self.set_learning_rates(1.0)

    @property
    def step(self) -> int:
        return self.replay.count

    def step_optimizers(self, metrics: Metrics, *names: str) -> None:
        """Descend the losses of the named networks. No loss reaches another network's parameters."""
        self.agent.zero_grad()
        torch.autograd.backward([metrics[f"{name}_loss"] for name in names])
        for name in names:
            parameters = self.optimizers[name].param_groups[0]["params"]
            metrics[f"{name}_grad_norm"] = nn.utils.clip_grad_norm_(parameters, self.MAX_GRAD_NORM[name])
        for name, value in zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True):
            if not math.isfinite(value):
                raise UserError(f"{name} is {value} at step {self.step}. The last checkpoint is untouched.")
            self.metrics[name] = value
        for name in names:
            self.optimizers[name].step()
        torch.compiler.cudagraph_mark_step_begin()

    def sample_batch(self, count: int, length: int, anchor: int) -> tuple[TransitionBatch, Tensor]:
        rows = self.replay.sample_sequence_indices(count, length, self.args.ending_share, anchor)
        if not self.args.reencode_every:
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
        names = ["autoencoder", "dynamics"] if with_autoencoder else ["dynamics"]
        self.step_optimizers(call_compiled(compute_world_model_loss, self.agent, batch, obs), *names)

    def update_actor_critic(self) -> None:
        metrics = call_compiled(compute_actor_critic_loss, self.agent, imagine(self.agent, self.sample_context()))
        self.step_optimizers(metrics, "policy", "value")

    def update_autoencoder(self) -> None:
        """One update of its warm-up. The learning rate rises for 100 updates, and falls in the last 40% of them."""
        args, done = self.args, self.progress.warmup_updates
        remaining = 1 - done / args.warmup_updates
        lr = args.autoencoder_lr + (args.warmup_lr - args.autoencoder_lr) * min(1, remaining / 0.4)
        self.optimizers["autoencoder"].param_groups[0]["lr"] = lr * min(1, (done + 1) / 100)
        count, length = args.autoencoder_windows or args.batch_size, args.autoencoder_frames or args.history_length + 1
        obs = self.replay.obs[self.replay.sample_sequence_indices(count, length).flatten()]
        clustering_weight = torch.tensor(
            float(args.mask_coef > 0 and done < CLUSTERING_UPDATES), device=self.agent.device
        )
        self.step_optimizers(call_compiled(compute_warmup_loss, self.agent, obs, clustering_weight), "autoencoder")

    def warm_up(self) -> None:
        """One update on the random steps: first of the autoencoder alone, then of the whole world model."""
        args, agent, done = self.args, self.agent, self.progress.warmup_updates
        if done == 0:
            agent.whitening.fit(agent.preprocess_obs(self.replay.obs[torch.randperm(len(self.replay))[:1000]]))
            if args.background_first:
                fit_background(agent)
        if done in (args.warmup_updates, args.warmup_updates + args.dynamics_warmup_updates - 1):
            self.replay.reencode(agent)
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
    args, agent, replay, progress = learner.args, learner.agent, learner.replay, learner.progress
    while learner.step < args.total_timesteps and not stop.is_set():
        previous_step, random_phase = learner.step, learner.step < args.learning_starts
        if not random_phase and progress.warmup_updates < args.warmup_updates + args.dynamics_warmup_updates:
            learner.warm_up()
            run.log_warmup()
            continue

        # Act. Only the last batch of a phase can have fewer than num_envs environments.
        phase_end = min(args.learning_starts, args.total_timesteps) if random_phase else args.total_timesteps
        first = learner.step % args.num_envs
        indices = slice(first, first + phase_end - learner.step)
        workers = learner.workers[indices]
        if random_phase:  # the warm-up fills in the logits
            logits, actions = torch.zeros(len(workers)), torch.stack([w.sample_random_action() for w in workers])
        else:
            learner.noise[indices] = agent.advance_noise(learner.noise[indices])
            logits, actions = agent.act(np.stack([worker.obs for worker in workers]), learner.noise[indices])

        # Step and store.
        for worker, worker_logits, action in zip(workers, logits, actions, strict=True):
            obs, last_reward = worker.obs, worker.last_reward
            reward, terminated, truncated = worker.step(action)
            replay.add(obs, worker_logits, last_reward, action, reward, terminated, worker.episode)
            if terminated or truncated:
                run.log_episode(worker.totals)
            if terminated or truncated or random_phase and len(worker.actions) == args.random_episode_steps:
                worker.reset(worker.episode + args.num_envs)

        # Update.
        if not random_phase:
            learner.anneal()
            if args.reencode_every and learner.step // args.reencode_every > previous_step // args.reencode_every:
                replay.reencode(agent)
            while progress.updates < int((learner.step - args.learning_starts) * args.updates_per_step):
                learner.update_world_model(progress.updates % args.autoencoder_every == 0)
                learner.update_actor_critic()
                progress.updates += 1
        run.log_and_save(previous_step)


# ======================================== Environment ========================================

# The tasks of Yoon et al. (2023), rebuilt because their packages no longer install. The tests replay recordings of
# the originals. Success gives reward 1, and touching a wrong object ends the episode with none.

ACTION_REPEAT, TIME_LIMIT = 1, 100  # Table 3
COLOURS = np.array([(0, 0, 255), (0, 128, 0), (255, 255, 0), (255, 0, 0)])  # blue, green, yellow, red
BLUE, RED = 0, 3
SQUARE, TRIANGLE, STAR, CIRCLE = range(4)


class Task(gym.Env):
    """What the three tasks share. `reset(options=layout)` takes a layout in place of the one that it would draw."""

    metadata = {"render_modes": [], "replayable": True}  # a seed and the actions repeat an episode exactly

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        layout = options or self.draw_layout()
        self.colours, self.target, self.steps = np.array(layout["colors"]), int(layout["target"]), 0
        self.arrange(layout)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        touched = self.move(action)
        self.steps += 1
        success, terminated = self.target in touched, len(touched) > 0
        truncated = self.steps >= TIME_LIMIT and not terminated
        return self.observe(), float(success), terminated, truncated, {"success": success}

    @abstractmethod
    def draw_layout(self) -> dict: ...

    @abstractmethod
    def arrange(self, layout: dict) -> None: ...

    @abstractmethod
    def move(self, action: Any) -> list[int]:
        """Act, and return the objects whose touch ends the episode."""

    @abstractmethod
    def observe(self) -> np.ndarray: ...


def polygon(vertices: int, first_angle: float, star: bool = False) -> np.ndarray:
    """An outline of area 1. Every second vertex of a star is twice as far out."""
    angles = math.radians(first_angle) + 2 * math.pi * np.arange(vertices) / vertices
    radii = np.resize([1, 1 + star], vertices) / math.sqrt((1 + star) * vertices * math.sin(2 * math.pi / vertices) / 2)
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)


class ObjectGoal(Task):
    """Move the red circle to the blue square. The arena is the unit square, with y up."""

    OUTLINES = (polygon(4, 45), polygon(3, 90), polygon(8, 45, star=True), polygon(30, 0))
    MOVES = ((1, 0.05), (0, -0.05), (1, -0.05), (0, 0.05))  # axis and distance: up, left, down, right
    SIZE, WALLS = 0.15, (0.075, 0.925)

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Discrete(4)

    def draw_layout(self) -> dict:
        return self.scatter(count=4, target=self.np_random.integers(4), shapes=3, margin=0.155, keep_off=(0, 0))

    def scatter(self, count: int, target: Any, shapes: int, margin: float, keep_off: tuple[float, float]) -> dict:
        taken, kinds = [np.array([0.5, 0.5]), np.array(keep_off)], np.zeros((count, 2), int)
        for i in range(count):
            while i != target and tuple(kinds[i]) == (BLUE, SQUARE):
                kinds[i] = self.np_random.integers([len(COLOURS), shapes])
            position = taken[0]
            while np.linalg.norm(taken - position, axis=1).min() < 0.23:
                position = self.np_random.uniform(margin, 1 - margin, 2)
            taken.append(position)
        return dict(colors=kinds[:, 0], shapes=kinds[:, 1], object_pos=taken[2:], target=target)

    def arrange(self, layout: dict) -> None:
        self.shapes, self.objects = np.array(layout["shapes"]), np.array(layout["object_pos"], float)
        self.agent = np.array([0.5, 0.5])

    def move(self, action: Any) -> list[int]:
        along, distance = self.MOVES[action]
        self.agent[along] = np.clip(self.agent[along] + distance, *self.WALLS)
        return np.flatnonzero(np.linalg.norm(self.objects - self.agent, axis=1) < self.SIZE).tolist()[:1]

    def sprites(self) -> list[tuple[Any, Any, np.ndarray]]:
        """Colour, shape and position of all that is drawn, from back to front."""
        return [*zip(self.colours, self.shapes, self.objects, strict=True), (RED, CIRCLE, self.agent)]

    def observe(self) -> np.ndarray:
        canvas = Image.new("RGB", (640, 640))
        for colour, shape, position in self.sprites():
            vertices = 640 * (self.SIZE * self.OUTLINES[shape] + position)
            ImageDraw.Draw(canvas).polygon(vertices.ravel().tolist(), tuple(COLOURS[colour]))
        return np.asarray(canvas.resize((64, 64), Image.Resampling.LANCZOS))[::-1].copy()


class ObjectInteraction(ObjectGoal):
    """Push the blue square onto the goal, another blue square in the bottom left corner."""

    GOAL = (0.075, 0.075)

    def draw_layout(self) -> dict:
        return self.scatter(count=3, target=0, shapes=1, margin=0.225, keep_off=self.GOAL)

    def overlapping(self, position: Any) -> list[int]:
        return np.flatnonzero(np.linalg.norm(self.objects - position, axis=1) + 1e-6 < self.SIZE).tolist()

    def move(self, action: Any) -> list[int]:
        along, distance = self.MOVES[action]
        shift, advances = distance * np.eye(2)[along], [distance]
        for i in self.overlapping(self.agent + shift):
            before = self.objects[i, along]
            if before in self.WALLS or set(self.overlapping(self.objects[i] + shift)) - {i}:  # no chain pushes
                advances.append(0.0)
                break
            self.objects[i, along] = np.clip(before + distance, *self.WALLS)
            advances.append(self.objects[i, along] - before)
        self.agent[along] = np.clip(self.agent[along] + min(advances, key=abs), *self.WALLS)
        return self.overlapping(self.GOAL)[:1]

    def sprites(self) -> list[tuple[Any, Any, np.ndarray]]:
        *objects, agent = super().sprites()
        return [*objects, (BLUE, SQUARE, np.array(self.GOAL)), agent]


def reaching_scene() -> str:
    """MJCF of the three-fingered robot over its table, in metres. Primitives stand in for the original's meshes."""
    fingers = walls = ""
    for i, yaw in enumerate(np.radians([-90, 150, 30])):
        paint = f'rgba="{" ".join(map(str, 0.6 * np.eye(3)[i]))} 1"'
        fingers += f"""
        <body pos="{-0.0455 * math.cos(yaw)} {-0.0455 * math.sin(yaw)} .34" euler="0 0 {yaw}">
          <geom pos="-.08925 0 .075" size=".11475 .02 .005" {paint}/>
          <geom pos="-.08925 .023 .06" size=".11475 .003 .02" {paint}/>
          <body><joint axis="-1 0 0" range="-1.5707963 1.5707963"/>
            <inertial mass=".14854" pos="-.079 0 0" euler="0 0 -.12866" diaginertia="94.304e-6 574.423e-6 604.357e-6"/>
            <geom pos="-.08025 0 0" size=".09975 .008 .018" {paint}/>
            <body pos="0 -.014 0"><joint axis="0 1 0" range="-1.5707963 1.5707963"/>
              <inertial mass=".14854" pos="0 -.019 -.079" euler=".12866 0 0"
                        diaginertia="593.485e-6 563.58e-6 92.791e-6"/>
              <geom type="capsule" fromto="0 -.02 0 0 -.02 -.164" size=".017" contype="1" {paint}/>
              <body pos="0 -.03745 -.16"><joint axis="0 1 0" range="-3.1415926 3.1415926"/>
                <inertial mass=".0307" pos="0 -.009 -.089" diaginertia="93.854e-6 94.822e-6 4.941e-6"/>
                <geom type="capsule" fromto="0 -.008 0 0 -.008 -.16" size=".01" contype="1" {paint}/>
                <body name="tip{i}" pos="0 -.008 -.16">
                  <inertial mass=".01" pos="0 0 0" diaginertia=".1667e-6 .1667e-6 .1667e-6"/>
        </body></body></body></body></body>"""
    for angle in np.linspace(0, 2 * math.pi, 48, endpoint=False):
        walls += f"""<geom pos="{0.2435 * math.cos(angle)} {0.2435 * math.sin(angle)} .135" euler="0 0 {angle}"
                           size=".0015 .0161 .125" rgba=".95 .95 .95 1" conaffinity="1"/>"""
    ground = "".join(
        f'<geom pos="{x - 0.5} {y - 0.5} -.01" size=".5 .5 .01" rgba="{".68 .78 .94" if (x + y) % 2 else "1 1 1"} 1"/>'
        for x, y in itertools.product(range(-1, 3), range(3))
    )
    cubes = "".join(f'<body mocap="true"><geom name="cube{i}" size=".0275 .0275 .0275"/></body>' for i in range(4))
    return f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep=".004" noslip_iterations="5"/>
      <statistic extent="1"/>
      <visual>
        <headlight active="0"/><global offwidth="320" offheight="240"/>
        <quality shadowsize="0" offsamples="0" numslices="12" numstacks="6" numquads="1"/>
      </visual>
      <default>
        <geom type="box" contype="0" conaffinity="0" friction=".25" solref=".008 1"/><joint solreflimit=".008 1"/>
      </default>
      <worldbody>
        <light directional="true" dir="5 -3 -10" ambient=".6 .6 .6" diffuse=".39 .39 .39"
               specular="0 0 0" castshadow="false"/>
        <camera name="view" pos="0 -.3 .5196" xyaxes="1 0 0 0 .5196 .3" fovy="60"/>
        <geom pos="0 0 .002" size=".355 .38 .01" rgba=".31 .27 .25 1" conaffinity="1"/>
        {ground}{walls}{fingers}{cubes}
      </worldbody>
    </mujoco>"""


class ObjectReaching(Task):
    """Touch the blue cube with the green finger's tip. An action gives the set points of its three joints."""

    START, PARKED = (-1.56, -0.08, -2.7), (-1.57, 0.0742, -3.0)  # radians, from the upper joint to the lower
    LOW, HIGH = np.array([-1.57, -1.2, -3.0]), np.array([1.0, 1.57, 3.0])
    KP, KD, KS, MAX_TORQUE = 10, np.tile([0.1, 0.3, 0.001], 3), np.tile([0.08, 0.08, 0.04], 3), 0.36

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(-1, 1, (3,), np.float32)
        self.mujoco = start_mujoco()
        self.model = self.mujoco.MjModel.from_xml_string(reaching_scene())
        self.data, self.renderer = self.mujoco.MjData(self.model), self.mujoco.Renderer(self.model, 240, 320)

    def draw_layout(self) -> dict:
        cubes: list[np.ndarray] = []
        while len(cubes) < 4:
            angle, radius = self.np_random.uniform(-3.14, 0.785), 0.15 * math.sqrt(self.np_random.random())
            position = np.array([radius * math.cos(angle), radius * math.sin(angle), 0.0435])
            if all(np.abs(position - cube).max() > 0.065 for cube in cubes):
                cubes.append(position)
        target, colours = self.np_random.integers(4), self.np_random.integers(1, len(COLOURS), 4)
        colours[target] = BLUE
        return dict(colors=colours, cube_pos=cubes, target=target)

    def arrange(self, layout: dict) -> None:
        self.mujoco.mj_resetData(self.model, self.data)
        self.data.qpos, self.data.mocap_pos = np.tile(self.START, 3), layout["cube_pos"]  # cubes are only drawn
        for i, colour in enumerate(self.colours):
            self.model.geom(f"cube{i}").rgba[:3] = COLOURS[colour] / 255
        self.mujoco.mj_forward(self.model, self.data)

    def move(self, action: Any) -> list[int]:
        model, data = self.model, self.data
        driven = self.LOW + (np.clip(action, -1, 1, dtype=float) + 1) / 2 * (self.HIGH - self.LOW)
        set_points, limits = np.concatenate([self.PARKED, driven, self.PARKED]), (-self.MAX_TORQUE, self.MAX_TORQUE)
        for _ in range(10):
            self.mujoco.mj_step1(model, data)
            torque = np.clip(self.KP * (set_points - data.qpos) - self.KD * data.qvel, *limits)
            data.qfrc_applied = np.clip(torque - self.KS * data.qvel, *limits)
            # The original's engine drags on every link, at its centre of mass.
            spin, axes = data.cvel[:, :3], data.ximat.reshape(-1, 3, 3)
            velocity = data.cvel[:, 3:] + np.cross(spin, data.xipos - data.subtree_com[model.body_rootid])
            linear = model.body_mass[:, None] * velocity
            angular = np.einsum("bij,bj,bkj,bk->bi", axes, model.body_inertia, axes, spin)
            drag = [
                -0.5 * (1 + np.linalg.norm(v, axis=1, keepdims=True)) * p
                for v, p in ((velocity, linear), (spin, angular))
            ]
            data.xfrc_applied = np.hstack(drag)
            self.mujoco.mj_step2(model, data)
        self.mujoco.mj_kinematics(model, data)
        return np.flatnonzero(np.abs(data.mocap_pos - data.body("tip1").xpos).sum(1) < 0.063).tolist()

    def observe(self) -> np.ndarray:
        self.renderer.update_scene(self.data, "view")
        return np.array(Image.fromarray(self.renderer.render()).resize((64, 64), Image.Resampling.BILINEAR))

    def close(self) -> None:
        self.renderer.close()


TASKS: dict[str, Callable[[], Task]] = {task.__name__: task for task in (ObjectGoal, ObjectInteraction, ObjectReaching)}
ENV_IDS = list(TASKS)


def prepare_opengl() -> None:
    importlib.import_module("torch._dynamo")  # a CUDA build of torch segfaults if its LLVM loads after Mesa's
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")


def start_mujoco() -> Any:
    """Import MuJoCo, and check that it can render without a window."""
    prepare_opengl()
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


class Pixels(gym.Wrapper):
    """A user's Gymnasium environment, seen as 64x64 frames: its observations if they are RGB, or else its renders."""

    STEP_LIMIT = 10_000  # if it registers none, since evaluation waits for an episode's end
    env: gym.Env

    def __init__(self, env_id: str) -> None:
        prepare_opengl()
        try:
            make = functools.partial(gym.make, env_id, gym.spec(env_id).max_episode_steps or self.STEP_LIMIT)
            super().__init__(make())
            self.renders = not self.is_rgb(self.env.observation_space)
            if self.renders:
                if "rgb_array" not in self.metadata.get("render_modes", ()):
                    raise UserError(f"{env_id} neither observes RGB frames nor has rgb_array among its render modes")
                self.env.close()
                self.env = make(render_mode="rgb_array")
            self.reset(seed=0)  # a missing renderer shows now, before a run begins
        except (gym.error.Error, ImportError) as error:
            raise UserError(f"{env_id} cannot be made: {error}") from error
        space: Any = self.action_space
        floats = isinstance(space, gym.spaces.Box) and space.dtype.kind == "f"
        if not (isinstance(space, gym.spaces.Discrete) or floats and np.abs([space.low, space.high]).max() < 1e30):
            raise UserError(f"{env_id}'s actions must be Discrete or a bounded Box of floats, not {space}")
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)

    @staticmethod
    def is_rgb(space: gym.Space) -> bool:
        """Bytes, or floats from 0 to 1, with three channels first or last."""
        if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 3 and 3 in space.shape[::2]):
            return False
        return bool(np.all(space.low == 0) and np.all(space.high == (1 if space.dtype.kind == "f" else 255)))

    def frame(self, observation: Any) -> np.ndarray:
        image = np.asarray(self.env.render() if self.renders else observation)
        image = (255 * image).round() if image.dtype.kind == "f" else image
        image = image if image.shape[-1] == 3 else np.moveaxis(image, 0, -1)
        return cv2.resize(np.ascontiguousarray(image, np.uint8), (64, 64), interpolation=cv2.INTER_AREA)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        return self.frame(self.env.reset(seed=seed, options=options)[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        kept: dict[str, Any] = {"cost": float(info["cost"])} if "cost" in info else {}
        if (terminated or truncated) and (success := info.get("success", info.get("is_success"))) is not None:
            kept["success"] = bool(success)
        return self.frame(observation), float(reward), bool(terminated), bool(truncated), kept


def clean_env_id(env_id: str) -> str:
    """One of our tasks, or else the id of a registered environment, after the module that registers it."""
    module, colon, name = (part.strip() for part in env_id.rpartition(":"))
    if module:
        prepare_opengl()
        sys.path.append(os.getcwd())  # where a user's own file is
        try:
            importlib.import_module(module := module.removesuffix(".py"))
        except (ImportError, TypeError) as error:  # the second is for a relative path
            raise UserError(f"cannot import {module!r} for --env-id {env_id}: {error}") from error
    specs = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)  # no version means the latest
    known = {text.lower(): module + colon + spec.id for spec in specs for text in (spec.id, spec.id.rsplit("-v", 1)[0])}
    if not module:
        known |= {task.lower() + suffix: task for task in ENV_IDS for suffix in ("", "-v0")}
    if name.lower() not in known:
        nearest = known[difflib.get_close_matches(name.lower(), known, 1, cutoff=0)[0]]
        raise UserError(
            f"unknown environment {env_id!r}. The nearest is {nearest}; ours are {', '.join(ENV_IDS)}; "
            "others take the form module:Name-v0"
        )
    return known[name.lower()]


def make_env(env_id: str, args: Args | None = None) -> gym.Env:
    env_id = clean_env_id(env_id)
    return TASKS[env_id]() if env_id in TASKS else Pixels(env_id.rpartition(":")[2])


# ==================================== Evaluation and figures ====================================


class Episode(NamedTuple):
    obs: Tensor  # (T, 64, 64, 3)
    actions: Tensor  # (T, A)
    rewards: list[float]
    cost: float | None
    success: bool | None


def run_eval_episode(agent: Agent, env: gym.Env, seed: int) -> Episode:
    """Continuous actions are the policy's mean, and discrete ones are sampled."""
    obs, _ = env.reset(seed=seed)
    observations, actions, rewards, costs, done = [], [], [], [], False
    while not done:
        observations.append(obs)
        actions.append(agent.act(obs[None], torch.zeros(1, agent.action_size))[1][0])
        obs, reward, terminated, truncated, info = env.step(agent.to_env_action(actions[-1]))
        rewards.append(float(reward))
        costs.append(info.get("cost", 0.0))
        done = terminated or truncated
    cost = sum(costs) if "cost" in info else None
    return Episode(torch.tensor(np.stack(observations)), torch.stack(actions), rewards, cost, info.get("success"))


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
        for j, image in enumerate((255 * images.clamp(0, 1)).byte().permute(0, 2, 3, 1).cpu().numpy()):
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
    rewards = actions.new_tensor([agent.transform_reward(reward) for reward in [0.0, *episode.rewards][first:]])
    logits, memory, seen = agent.encode(obs), None, min(agent.args.imagination_context + 1, (length + 1) // 2)
    for t in range(length - 1):
        inputs = rewards[None, [t]], agent.select_latent(logits[None, [t]]), actions[None, [t]]
        prediction, memory = agent.dynamics(*inputs, rewards.new_zeros(1, 1), memory)
        if t + 1 < seen:  # keep each object in its row
            matching = agent.slot_permutations, agent.MIN_MATCHED_LOGIT
            logits[t + 1] = match_slots(logits[t + 1], prediction.logits[0, 0], *matching)
        else:
            logits[t + 1], rewards[t + 1] = prediction.logits[0, 0], prediction.reward[0, 0]
    imagined = agent.decoder(agent.select_latent(logits))
    rows = {"real": agent.preprocess_obs(obs), "world model": imagined.frame} | get_slot_images(imagined)
    return make_image_grid(rows, [f"t={first + t} {'seen' if t < seen else 'imagined'}" for t in range(length)])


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


@torch.no_grad()
def evaluate(agent: Agent, env: gym.Env, output_directory: Path) -> dict[str, Any]:
    """Run whole episodes, and write figures into `output_directory`. Training's random state is left as it was."""
    args, scores, drawn = agent.args, [], []
    with torch.random.fork_rng([0] if agent.device.type == "cuda" else []):
        torch.manual_seed(args.seed)
        for index in tqdm(range(args.eval_episodes), "evaluation", leave=False, disable=None):
            episode = run_eval_episode(agent, env, get_episode_seed(args.seed, index, evaluation=True))
            scores.append((sum(episode.rewards), episode.success, episode.cost))
            if index < 8:
                drawn.append(episode)
        obs = torch.cat([episode.obs for episode in drawn])
        figures = draw_slots(agent, obs[torch.randperm(len(obs))[:10]])
        figures["imagination"] = draw_imagination(agent, max(drawn, key=lambda episode: len(episode.rewards)))
        first, *rest = draw_episode(agent, drawn[0])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.save(output_directory / f"{name}.png")
    milliseconds = 40 if len(rest) > 100 else 200
    first.save(output_directory / "episode.gif", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    returns, successes, costs = zip(*scores, strict=True)
    return {
        "episodes": len(returns),
        "return": float(np.mean(returns)),
        "returns": list(returns),
        "success": None if None in successes else float(np.mean(successes)),
        "cost": None if None in costs else float(np.mean(costs)),
    }


# ============================== Run directory, checkpoint and command line ==============================

VERSION, CHECKPOINT_FORMAT, CURVE_STEPS = "0.8.0", 5, 5_000
SALIENT_FLAGS = re.compile(
    "--(no-)?(salient-slots|saliency-threshold|connected-starts|ordinal-code|relative-slots|carry-reward"
    "|likeliest-latents|target-halo|ablation|slot-scenes)(=|$)"
)


class Variant(NamedTuple):
    """What a script in ablations/ replaces. `name` is that script's stem, and each checkpoint records it."""

    name: str = "stica"
    make_agent: Callable[[Any, gym.Space], Any] = Agent
    args_class: Any = Args
    presets: dict[str, dict[str, Any]] = PRESETS
    make_learner: Callable[[Any, Sequence[gym.Env]], Any] = Learner
    make_env: Callable[[str, Any], gym.Env] = make_env
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict  # a checkpoint of an earlier format, to the current


STICA = Variant()


def serialize_args(args: Args) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name not in ("resume", "evaluate", "compile")}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_command(variant_name: str, env_id: str, argv: Sequence[str]) -> str:
    """The command that runs a variant with `argv`: a script in a checkout, or else an installed command."""
    benchmark = "stica_safety_gym" if env_id.startswith("Safety") else "stica_ocvrl"
    path = Path(__file__).parent / (f"{benchmark}.py" if variant_name == "stica" else f"ablations/{variant_name}.py")
    if variant_name == "salient" and not path.exists():
        return shlex.join(["stica-salient", *argv])
    return shlex.join([sys.executable, str(path), *argv])


def validate_args(args: Args) -> None:
    """Refuse settings that cannot work, before anything is written."""
    int64_max, window = 2**63 - 1, max(args.history_length, args.imagination_context) + 1
    ranges: dict[str, tuple[float, float]] = dict(
        **dict.fromkeys(["seed", "warmup_updates", "reencode_every", "random_episode_steps"], (0, int64_max)),
        **dict.fromkeys(["total_timesteps", "eval_every", "eval_episodes", "checkpoint_every"], (1, int64_max)),
        **dict.fromkeys(["anneal_steps", "dynamics_warmup_updates"], (1, int64_max)),
        **dict.fromkeys(["learning_starts", "buffer_size"], ((window - 1) * args.num_envs + 1, int64_max)),
        **dict.fromkeys(["gamma", "gae_lambda", "noise_correlation", "ending_share"], (0, 1)),
        **dict.fromkeys(["action_std", "reward_scale", "updates_per_step"], (0.001, int64_max)),
        num_envs=(1, 256),
        num_slots=(1, 8),  # matching tries all n! permutations
        history_length=(2, 8192),
        encoder_layers=(min(2, type(args).encoder_layers), 8192),  # a variant's own encoder may have one
        autoencoder_windows=(0, 8192),
        autoencoder_frames=(0, args.history_length + 1),
        anneal_to=(0.001, 1),
        advantage_floor=(1e-12, int64_max),
    )
    for name, value in vars(args).items():
        if type(value) in (int, float):
            low, high = ranges.get(name, (1, 8192) if type(value) is int else (0, int64_max))
            if not low <= value <= high:
                expected = f"of at least {low}" if high == int64_max and value < low else f"from {low} to {high}"
                raise UserError(f"{format_flag(name)} must be a finite number {expected}, not {value}")
    for name in ("dynamics_dim", "policy_dim"):
        if getattr(args, name) % (unit := 2 * args.num_heads):
            raise UserError(f"{format_flag(name)} must be a multiple of {unit}, not {getattr(args, name)}")
    if not args.exp_name.isprintable() or set(args.exp_name) & set("/\\") or len(args.exp_name.encode()) > 150:
        raise UserError(f"--exp-name {args.exp_name!r} cannot be part of a directory's name")
    needed = min(args.buffer_size, args.total_timesteps) * (64 * 64 * 3 + 4 * args.num_slots * LATENT_SIZE) / 1e9
    free = psutil.virtual_memory().available / 1e9
    if needed > free and args.evaluate is None:
        raise UserError(f"the replay needs {needed:.1f} GB of memory, and {free:.1f} GB is free. Lower --buffer-size.")


def resolve_run_directory(path: Path) -> Path:
    return (path.parent if path.name == "checkpoint.pt" else path).expanduser()


def read_checkpoint(run_directory: Path) -> dict[str, Any]:
    path = resolve_run_directory(run_directory) / "checkpoint.pt"
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}")
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        version, _ = state["format"], state["args"]
    except Exception as error:  # torch has no one error for a damaged file
        raise UserError(f"{path} is cut off, damaged or not a STICA checkpoint") from error
    if version not in range(1, CHECKPOINT_FORMAT + 1):
        raise UserError(f"{path} has format {version}, and this script reads formats up to {CHECKPOINT_FORMAT}")
    return dict(variant="salient") | state  # formats 1 to 4 have no variant, and ablations/salient.py migrates them


def load_weights(agent: Agent, state: dict[str, Any]) -> None:
    try:
        agent.load_state_dict(state["agent"])
    except RuntimeError as error:
        command = state["progress"]["origin"]["command"]
        raise UserError(f"the checkpoint's weights do not match these networks. It comes from: {command}") from error


def parse_args(argv: Sequence[str] | None = None, variant: Variant = STICA) -> tuple[Args, dict[str, Any]]:
    """Flags on top of a preset, or on top of a saved run's settings. Also returns that run's checkpoint."""
    argv = sys.argv[1:] if argv is None else argv
    if variant.name != "salient" and any(SALIENT_FLAGS.match(flag.replace("_", "-")) for flag in argv):
        named = any(re.match("--(env.id|resume|evaluate)", flag) for flag in argv)
        command = format_command("salient", "", argv if named else ["--env-id", Args.env_id, *argv])
        raise UserError(f"these flags belong to the salient variant, the agent of release 0.7.0. Run: {command}")
    typed, state = tyro.cli(variant.args_class, args=argv), {}  # only to learn where the defaults come from
    preset, run_directory = typed.preset.strip().lower(), typed.resume or typed.evaluate
    if preset not in variant.presets:
        raise UserError(f"--preset must be {' or '.join(variant.presets)}, not {typed.preset!r}")
    if typed.resume and typed.evaluate:
        raise UserError("give --resume or --evaluate, not both")
    if run_directory:
        state = read_checkpoint(run_directory := resolve_run_directory(run_directory))
        name, env_id = state["variant"], state["args"]["env_id"]
        if name != variant.name or ("green_target" in state["args"]) != hasattr(Args, "green_target"):
            command = format_command(name, env_id, argv)
            raise UserError(f"{run_directory} was saved by another script ({name}, on {env_id}). Run: {command}")
        if typed.resume and "optimizers" not in state:
            raise UserError(f"{run_directory} holds weights alone, so it cannot be resumed. Use --evaluate.")
        state = variant.migrate(state)
        defaults = variant.args_class(**state["args"])
    else:
        defaults = variant.args_class(preset=preset, **variant.presets[preset])
        if clean_env_id(typed.env_id) not in ENV_IDS:  # a user's task, with unknown episodes and rewards
            defaults.eval_episodes, defaults.reward_scale, defaults.num_envs = 10, 1.0, 1
            defaults.background_first |= preset == "small"
    uses_gpu = typed.cuda and (defaults.cuda or "--cuda" in argv) and torch.cuda.is_available()
    defaults.compile = uses_gpu and not typed.evaluate
    args = tyro.cli(variant.args_class, args=argv, default=defaults)
    args.env_id, args.preset = clean_env_id(args.env_id), args.preset.strip().lower()
    args.resume, args.evaluate = args.resume and run_directory, args.evaluate and run_directory
    if run_directory:
        overridable = ["cuda", "threads", "eval_episodes"]
        overridable += ["total_timesteps", "eval_every", "checkpoint_every"] if args.resume else ["seed"]
        for name, saved in state["args"].items():
            if name not in overridable and getattr(args, name) != saved:
                raise UserError(f"{format_flag(name)} {getattr(args, name)} does not match the checkpoint's {saved}")
        if args.total_timesteps < (taken := state["replay"]["count"]):
            raise UserError(f"--total-timesteps {args.total_timesteps} is less than the {taken} already taken")
    validate_args(args)
    return args, state


def write_atomically(path: Path, write: Callable[[Any], object]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_checkpoint(learner: Learner, variant_name: str, run_directory: Path) -> None:
    state = dict(format=CHECKPOINT_FORMAT, variant=variant_name, args=serialize_args(learner.args))
    write_atomically(run_directory / "checkpoint.pt", lambda file: torch.save(state | learner.state_dict(), file))


def get_commit() -> str | None:
    """None for a script that git does not track, such as an installed one."""
    path = Path(__file__)
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = functools.partial(subprocess.check_output, cwd=path.parent, text=True, stderr=subprocess.DEVNULL)
        git(["git", "ls-files", "--error-unmatch", path.name])
        return git(["git", "describe", "--always", "--dirty"]).strip()
    return None


def create_run_directory(learner: Learner, variant_name: str) -> Path:
    """The directory takes its name only once it holds a checkpoint, so that it can always be resumed."""
    args, gpu = learner.args, f", {torch.cuda.get_device_name()}" if learner.agent.device.type == "cuda" else ""
    learner.progress.origin = dict(
        command=shlex.join(["python", *sys.argv]),
        commit=get_commit(),
        hardware=f"{torch.cpu.get_capabilities()['cpu_name']}{gpu}, {platform.system()}",
        threads=args.threads,
        versions={
            d.name: d.version for name in ("torch", "mujoco") for d in importlib.metadata.distributions(name=name)
        }
        | dict(stica=VERSION),
    )
    draft, now = Path("runs", f".draft-{os.getpid()}"), int(time.time())
    draft.mkdir(parents=True, exist_ok=True)
    save_checkpoint(learner, variant_name, draft)
    with filelock.FileLock(Path("runs", ".lock")):
        task = re.sub(r"[^\w.]", "-", args.env_id)
        names = (Path("runs", f"{task}__{args.exp_name}__{args.seed}__{t}") for t in itertools.count(now))
        return draft.rename(next(name for name in names if not name.exists()))


class Run:
    """Writes a run directory: TensorBoard events, evaluations, result.json and checkpoints."""

    def __init__(self, learner: Learner, variant_name: str, directory: Path, eval_env: gym.Env) -> None:
        self.learner, self.variant_name, self.directory, self.eval_env = learner, variant_name, directory, eval_env
        self.args, self.progress = learner.args, learner.progress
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

    def log_episode(self, totals: Counter[str]) -> None:
        self.log_scalars("charts", {f"episodic_{key}": value for key, value in totals.items()})
        self.bar.set_postfix(episodic_return=totals["return"], refresh=False)
        step, curve = math.ceil(self.learner.step / CURVE_STEPS) * CURVE_STEPS, self.progress.training
        if not curve or curve[-1]["step"] != step:
            curve.append({"step": step, "seconds": 0.0, "episodes": 0, "return": 0.0})
        curve[-1] |= dict(seconds=round(self.seconds, 1), episodes=curve[-1]["episodes"] + 1)
        curve[-1]["return"] += (totals["return"] - curve[-1]["return"]) / curve[-1]["episodes"]

    def log_and_save(self, previous_step: int) -> None:
        """Log, evaluate and save, each if a multiple of its interval lies in (previous_step, step]."""
        learner, args, step = self.learner, self.args, self.learner.step

        def is_due(interval: int) -> bool:
            return step // interval > previous_step // interval or step == args.total_timesteps

        self.bar.update(step - previous_step)
        if is_due(100):
            lr, memory = learner.optimizers["policy"].param_groups[0]["lr"], psutil.Process().memory_info().rss / 1e9
            self.log_scalars("charts", dict(SPS=step / self.seconds, learning_rate=lr, memory_gb=memory))
            self.log_scalars("charts", dict(simulator_steps=ACTION_REPEAT * step))
            self.log_scalars("losses", learner.metrics)
        if is_due(args.eval_every):
            self.evaluate()
        if is_due(args.eval_every) or is_due(args.checkpoint_every):
            self.save()

    def evaluate(self) -> None:
        step = self.learner.step
        output_directory = self.directory / "pictures" / f"{step:06d}"
        scores = evaluate(self.learner.agent, self.eval_env, output_directory)
        self.progress.evaluations.append(dict(step=step, seconds=round(self.seconds, 1)) | scores)
        self.log_scalars("eval", {f"episodic_{key}": scores[key] for key in ("return", "success", "cost")})
        for path in output_directory.iterdir():  # as encoded files, which lets a GIF play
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
    """Ctrl-C, SIGTERM and SIGHUP set an event, so that the loop can finish its step and save."""
    stop = threading.Event()
    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def configure_torch(args: Args) -> torch.device:
    """With --compile, fail before the random steps if there is no compiler, or no bfloat16 on the GPU."""
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # sharp softmaxes leave subnormal numbers, which are slow on a CPU
    if args.compile:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            torch.compile(lambda x: x.sin(), fullgraph=True)(torch.zeros(2, dtype=torch.bfloat16, device=device))
        except Exception as error:  # each backend fails in its own way
            raise UserError(f"torch.compile fails here ({str(error).splitlines()[0]}). Use --no-compile.") from error
    return device


def main(argv: Sequence[str] | None = None, variant: Variant = STICA) -> None:
    args, state = parse_args(argv, variant)
    device = configure_torch(args)
    with contextlib.ExitStack() as stack:
        eval_env = stack.enter_context(variant.make_env(args.env_id, args))
        torch.manual_seed(args.seed)
        agent = variant.make_agent(args, eval_env.action_space).to(device)
        if state:
            load_weights(agent, state)
        other = "--preset paper has the paper's sizes" if args.preset == "small" else "--preset small suits a CPU"
        print(f"{variant.name} on {args.env_id}: preset {args.preset} ({other})")
        print(f"device {device}, {sum(parameter.numel() for parameter in agent.parameters()):,} parameters")
        if args.evaluate:
            output_directory = args.evaluate / "pictures" / f"evaluate-seed-{args.seed}"
            print(f"pictures in {output_directory}")
            trained = dict(step=state["replay"]["count"], seconds=round(state["progress"]["seconds"], 1))
            print(json.dumps(trained | evaluate(agent, eval_env, output_directory)))
            return

        envs = [stack.enter_context(variant.make_env(args.env_id, args)) for _ in range(args.num_envs)]
        learner = variant.make_learner(agent, envs)
        if args.resume:
            learner.load_state_dict(state)
            state.clear()  # releases the memory-mapped file
        stop = stack.enter_context(stop_on_signals())
        run_directory = args.resume or create_run_directory(learner, variant.name)
        print(f"run directory {run_directory}", flush=True)
        if args.preset == "paper" and device.type == "cpu":  # docs/speed.md has the measurement
            print("An update of this preset takes minutes on a CPU core, so the run would take months.", flush=True)
        try:
            stack.enter_context(filelock.FileLock(run_directory / ".lock", blocking=False))
        except filelock.Timeout as error:
            raise UserError(f"another process is training in {run_directory}") from error
        run = stack.enter_context(contextlib.closing(Run(learner, variant.name, run_directory, eval_env)))
        run.save()  # a larger --total-timesteps must outlive a kill
        train(learner, run, stop)
        if learner.step < args.total_timesteps:
            run.save()
            command = shlex.join([sys.executable, sys.argv[0], "--resume", str(run_directory)])
            print(f"Stopped at step {learner.step}. Resume with:\n{command}")


def cli() -> None:
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # outside training, there is nothing to save
        sys.exit(130)


if __name__ == "__main__":
    cli()
