"""TWM: one holistic latent in place of slots, and MLPs for the policy and value.

The latent has as many categoricals as n slots, and keeps their shape (n, 16, 8), but it is one token.
"""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

import no_br
from launch import launch, stica
from no_ca_br_tp_tv import MLP


class Encoder(nn.Module):
    """TWM's encoder: four strided convolutions and an MLP."""

    def __init__(self, args: stica.Args) -> None:
        super().__init__()
        self.layers, c = nn.Sequential(), args.encoder_channels
        for inputs, outputs in itertools.pairwise([3, c, 2 * c, 4 * c, 8 * c]):
            self.layers.extend([nn.Conv2d(inputs, outputs, 4, 2), nn.SiLU()])
        self.layers.extend([nn.Flatten(), stica.make_mlp(8 * c * 2 * 2, 8 * c, 2, args.num_slots * stica.LATENT_SIZE)])

    def forward(self, images: Tensor) -> stica.Encoding:
        logits = stica.normalize_logits(self.layers(images).unflatten(1, (-1, stica.LATENT_SIZE)))
        return stica.Encoding(logits)


class Decoder(nn.Module):
    """TWM's decoder: four transposed convolutions. The figures show its frame as the only slot."""

    def __init__(self, args: stica.Args) -> None:
        super().__init__()
        c = args.encoder_channels
        self.layers = nn.Sequential(nn.Linear(args.num_slots * stica.LATENT_SIZE, 16 * c), nn.Unflatten(1, (-1, 1, 1)))
        for inputs, outputs, kernel in [(16 * c, 4 * c, 5), (4 * c, 2 * c, 5), (2 * c, c, 6), (c, 3, 6)]:
            self.layers.extend([nn.SiLU(), nn.ConvTranspose2d(inputs, outputs, kernel, 2)])

    def forward(self, z: Tensor) -> stica.Reconstruction:
        frame = 0.5 + self.layers(z.flatten(1))
        masks, background = torch.ones_like(frame[:, None, :1]), torch.zeros_like(frame[0])
        return stica.Reconstruction(frame, frame[:, None], masks, background)


class Dynamics(stica.Dynamics):
    def __init__(self, args: stica.Args, action_size: int) -> None:
        super().__init__(args, action_size)
        n, D, size = args.num_slots, args.dynamics_dim, args.num_slots * stica.LATENT_SIZE
        self.embed_slot = nn.Sequential(nn.Flatten(-2), stica.make_mlp(size, D, 1, D), nn.Unflatten(-1, (1, D)))
        predictor = stica.make_mlp(D, 2 * args.predictor_units, args.predictor_layers, size)
        self.latent_predictor = nn.Sequential(nn.Flatten(-2), predictor, nn.Unflatten(-1, (n, -1)))


def make_agent(args: stica.Args, action_space: gym.Space) -> stica.Agent:
    networks = dict(encoder=Encoder, decoder=Decoder, dynamics=Dynamics, actor_critic=MLP)
    args = dataclasses.replace(args, mask_coef=0.0, rotary_slots=False, outlier_scale=0.0)  # these need slots
    agent = no_br.make_agent(args, action_space, **networks)
    agent.slot_permutations = torch.arange(args.num_slots)[None]  # the identity: the latent's parts keep their order
    return agent


def make_variant(script: Any) -> Any:
    return script.Variant(Path(__file__).stem, make_agent)


if __name__ == "__main__":
    launch(make_variant)
