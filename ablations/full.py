"""STICA, the control: eqs. 2 and 8, restated from the main scripts so that each ablation is a short diff."""

import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from launch import launch, stica


class Decoder(stica.Decoder):
    def mix_layers(self, rgb: Tensor, m: Tensor) -> stica.Reconstruction:
        """Eq. 2, from the slots' images (B, n, 3, 64, 64) and mask logits (B, n, 1, 64, 64)."""
        background, m_bg = self.decode_background(), torch.zeros_like(m[:, :1])
        M, M_bg = torch.cat([m, m_bg], 1).softmax(1).split([m.shape[1], 1], 1)
        return stica.Reconstruction((M * rgb).sum(1) + M_bg[:, 0] * background, rgb, M, background)


class CausalTransformer(stica.CausalTransformer):
    def compute_attention(self, q: Tensor, k: Tensor, p: Tensor) -> Tensor:
        """Eq. 8's weights, for q and k of (B, nh, tokens, d) and causality scores p (B, n)."""
        attention = stica.softmax_short_axis(q @ k.mT / math.sqrt(q.shape[-1]))
        attention = attention * stica.compute_causal_influence(p, self.G)[:, None, : q.shape[2]] + 1e-12  # ⊙ W G Wᵀ
        return attention / attention.sum(-1, keepdim=True)


def make_agent(args: stica.Args, action_space: gym.Space, **networks: Any) -> stica.Agent:
    networks = dict(decoder=Decoder, actor_critic=CausalTransformer) | networks
    return stica.Agent(args, action_space, **networks)


def make_variant(script: Any) -> Any:
    return script.Variant(Path(__file__).stem, make_agent)


if __name__ == "__main__":
    launch(make_variant)
