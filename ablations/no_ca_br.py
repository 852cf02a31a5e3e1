"""STICA w/o CA+BR: plain attention, and no background."""

from pathlib import Path
from typing import Any

import gymnasium as gym

import no_br
import no_ca
from launch import launch, stica


def make_agent(args: stica.Args, action_space: gym.Space) -> stica.Agent:
    return no_br.make_agent(args, action_space, actor_critic=no_ca.CausalTransformer)


def make_variant(script: Any) -> Any:
    return script.Variant(Path(__file__).stem, make_agent)


if __name__ == "__main__":
    launch(make_variant)
