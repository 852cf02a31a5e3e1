"""The networks of release 0.7.0's ablations, which ablate the salient variant. `salient.py --ablation` selects one."""

import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import salient
else:  # installed, as part of stica_ablations
    from . import salient

from stica_safety_gym import LATENT_SIZE, CausalOutput, Encoding, Reconstruction, make_mlp, softmax_short_axis


class PlainTransformer(salient.CausalTransformer):
    """Without CA: plain attention, and no causality scores."""

    def __init__(self, args: Any, outputs: int) -> None:
        super().__init__(args, outputs)
        self.causality = None

    def compute_attention(self, q: Tensor, k: Tensor, p: Tensor) -> Tensor:
        return softmax_short_axis(q @ k.mT / math.sqrt(q.shape[-1]))


class SlotsOnlyDecoder(salient.Decoder):
    """Without BR: no background latent. A grid that moves with its slot cannot hold a static scene, so with
    --slot-scenes each quantised slot also runs the background decoder on its own latent."""

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.decodes_scenes = args.ordinal_code and args.slot_scenes
        del self.z_bg
        if not self.decodes_scenes:
            del self.background_position, self.background_decoder

    def forward(self, z: Tensor) -> Reconstruction:
        rgb, m = self.decode_slots(z)
        if self.decodes_scenes:  # the scene's mask logit is 0
            rgb, m = self.decode_background(self.embed_latent(z)).lerp(rgb, m.sigmoid()), F.softplus(m)
        M = m.softmax(1)
        return Reconstruction((M * rgb).sum(1), rgb, M, torch.zeros_like(rgb[0, 0]))


class MLP(nn.Module):
    """Without TP and TV: TWM's policy or value, four hidden layers on the whole latent."""

    def __init__(self, args: Any, outputs: int) -> None:
        super().__init__()
        self.code = salient.make_latent_code(args)
        self.layers = make_mlp(args.num_slots * self.code.embedding_size, 2 * args.policy_dim, 4, outputs)
        *_, head_weight, head_bias = self.layers.parameters()
        nn.init.zeros_(head_bias)
        nn.init.normal_(head_weight, std=0.01)

    def forward(self, z: Tensor) -> CausalOutput:
        slots = self.code.embed(z)
        ones = torch.ones_like(slots[..., 0])  # for the figures
        return CausalOutput(self.layers(slots.flatten(1)), ones, ones)


class HolisticLatent(salient.CategoricalLatent):
    """TWM's latent: as many categoricals as n slots have, in the same shape, but one token to the dynamics."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.embedding_size = self.prediction_size = args.num_slots * LATENT_SIZE

    def compute_posterior(self, output: Tensor) -> Tensor:
        return super().compute_posterior(output.reshape(*output.shape[:-2], -1, LATENT_SIZE))

    def embed(self, z: Tensor) -> Tensor:
        return z.flatten(-3)[..., None, :]


class HolisticEncoder(nn.Module):
    """TWM's encoder: four strided convolutions and an MLP."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.code, self.layers, c = HolisticLatent(args), nn.Sequential(), args.encoder_channels
        for inputs, outputs in itertools.pairwise([3, c, 2 * c, 4 * c, 8 * c]):
            self.layers.extend([nn.Conv2d(inputs, outputs, 4, 2), nn.SiLU()])
        self.layers.extend([nn.Flatten(), make_mlp(8 * c * 2 * 2, 8 * c, 2, self.code.prediction_size)])

    def forward(self, frames: Tensor) -> Encoding:
        logits = self.code.compute_posterior(self.layers(4 * frames - 2)[:, None])
        return Encoding(logits, frames.new_ones(len(frames), 1, 32 * 32))


class HolisticDecoder(nn.Module):
    """TWM's decoder: four transposed convolutions. The figures show its frame as the only slot."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        c = args.encoder_channels
        self.layers = nn.Sequential(nn.Linear(args.num_slots * LATENT_SIZE, 16 * c), nn.Unflatten(1, (-1, 1, 1)))
        for inputs, outputs, kernel in [(16 * c, 4 * c, 5), (4 * c, 2 * c, 5), (2 * c, c, 6), (c, 3, 6)]:
            self.layers.extend([nn.SiLU(), nn.ConvTranspose2d(inputs, outputs, kernel, 2)])

    def forward(self, z: Tensor) -> Reconstruction:
        frame = 0.5 + self.layers(z.flatten(1))
        return Reconstruction(frame, frame[:, None], torch.ones_like(frame[:, None, :1]), torch.zeros_like(frame[0]))


HolisticDynamics = functools.partial(salient.Dynamics, make_code=HolisticLatent)
NETWORKS: dict[str, dict[str, Any]] = dict(
    no_ca=dict(actor_critic=PlainTransformer),
    no_br=dict(decoder=SlotsOnlyDecoder),
    no_ca_br=dict(decoder=SlotsOnlyDecoder, actor_critic=PlainTransformer),
    no_ca_br_tp_tv=dict(decoder=SlotsOnlyDecoder, actor_critic=MLP),
    twm=dict(encoder=HolisticEncoder, decoder=HolisticDecoder, dynamics=HolisticDynamics, actor_critic=MLP),
)


def make_ablated_agent(args: Any, action_space: gym.Space) -> salient.Agent:
    if args.ablation != "twm":
        return salient.Agent(args, action_space, **NETWORKS[args.ablation])
    args = dataclasses.replace(args, ordinal_code=False, relative_slots=False)  # both describe an object
    agent = salient.Agent(args, action_space, **NETWORKS["twm"])
    agent.slot_permutations = torch.arange(args.num_slots)[None]  # the identity alone
    return agent
