"""STICA w/o CA+BR+TP+TV: no background, and TWM's MLPs for the policy and value."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

import no_br
from launch import launch, stica


class MLP(nn.Module):
    """TWM's policy or value: four hidden layers on the concatenated slots, 512 wide at the paper's sizes."""

    def __init__(self, args: stica.Args, outputs: int) -> None:
        super().__init__()
        self.layers = stica.make_mlp(args.num_slots * stica.LATENT_SIZE, 2 * args.policy_dim, 4, outputs)
        *_, head_weight, head_bias = self.layers.parameters()
        nn.init.zeros_(head_bias)
        nn.init.normal_(head_weight, std=0.01)

    def forward(self, z: Tensor) -> stica.CausalOutput:
        scores = torch.ones_like(z[..., 0, 0])
        return stica.CausalOutput(self.layers(z.flatten(1)), scores, attention=torch.zeros_like(scores))


def make_agent(args: stica.Args, action_space: gym.Space) -> stica.Agent:
    return no_br.make_agent(args, action_space, actor_critic=MLP)


def make_variant(script: Any) -> Any:
    return script.Variant(Path(__file__).stem, make_agent)


if __name__ == "__main__":
    launch(make_variant)
