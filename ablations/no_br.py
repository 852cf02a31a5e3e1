"""STICA w/o BR: there is no background, so the slots must encode and draw the whole frame."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from launch import launch, stica


class Whitening(stica.Whitening):
    def compute_median(self, frames: Tensor) -> Tensor:
        """One colour (3, 1, 1), since a median frame is a background."""
        return frames.transpose(0, 1).flatten(1).median(1).values[:, None, None]


class Encoder(stica.Encoder):
    def __init__(self, args: stica.Args) -> None:
        super().__init__(args)
        self.background_logit = None


class Decoder(stica.Decoder):
    def __init__(self, args: stica.Args) -> None:
        super().__init__(args)
        del self.z_bg, self.background_position, self.background_decoder

    def mix_layers(self, rgb: Tensor, m: Tensor) -> stica.Reconstruction:
        """Eq. 2, from the slots' images (B, n, 3, 64, 64) and mask logits (B, n, 1, 64, 64)."""
        M = m.softmax(1)
        return stica.Reconstruction((M * rgb).sum(1), rgb, M, background=torch.zeros_like(rgb[0, 0]))


class CausalTransformer(stica.CausalTransformer):
    def compute_attention(self, q: Tensor, k: Tensor, p: Tensor) -> Tensor:
        """Eq. 8's weights, for q and k of (B, nh, tokens, d) and causality scores p (B, n)."""
        attention = stica.softmax_short_axis(q @ k.mT / math.sqrt(q.shape[-1]))
        attention = attention * stica.compute_causal_influence(p, self.G)[:, None, : q.shape[2]] + 1e-12  # ⊙ W G Wᵀ
        return attention / attention.sum(-1, keepdim=True)


def make_agent(args: stica.Args, action_space: gym.Space, **networks: Any) -> stica.Agent:
    networks = dict(whitening=Whitening, encoder=Encoder, decoder=Decoder, actor_critic=CausalTransformer) | networks
    return stica.Agent(dataclasses.replace(args, background_first=False), action_space, **networks)


def make_variant(script: Any) -> Any:
    return script.Variant(Path(__file__).stem, make_agent)


if __name__ == "__main__":
    launch(make_variant)
