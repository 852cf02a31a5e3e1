"""The salient variant: release 0.7.0's agent, whose slots start at unusual colours and encode position and size.

    python ablations/salient.py --env-id SafetyPointButton1   # or any task of stica_ocvrl.py
    python ablations/salient.py --resume runs/NAME            # also any run that 0.7.0 or an earlier release saved

A fixed rule finds its objects, so it is not STICA. The installed command is `stica-salient`. It has none of the
scripts' UNUSED_FLAGS, and has these departures of its own:

--salient-slots      need almost no training. --saliency-threshold is 1 for Safety Gym's translucent goal, and 2 on
                     OCVRL, where the blur around an object would pass 1.
--connected-starts   keep Object Reaching's finger from claiming the green cubes, and cubes of one colour from merging.
--whitened-loss      keeps the horizon from outweighing small objects.
--ordinal-code       gives similar states similar latents. Twelve of the 16 categoricals are moments of the attention.
--relative-slots     expose the offsets on which contact depends, which absolute positions teach slowly.
--likeliest-latents  remove the sampling noise that hides the effect of steering.
--carry-reward       lowers the return, and is off except in saved runs.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    from launch import launch
else:  # installed, as part of stica_ablations
    from .launch import launch

import stica_safety_gym as stica  # both scripts have the same agent
from stica_safety_gym import CLASSES, LATENT_SIZE, Metrics, make_coordinate_grid, make_coordinates, make_mlp

# ============================================ Settings ============================================


@dataclasses.dataclass
class SalientArgs:
    """The flags that this variant adds or redefines. `make_args_class` combines them with a script's `Args`."""

    encoder_layers: int = 1  # convolutions in the encoder; the first has stride 2
    whitened_loss: bool = True  # J_rec is a Charbonnier loss on the whitened error, in place of the squared error
    salient_slots: bool = True  # initialise slots at unusual colours, and bias their attention to similar pixels nearby
    saliency_threshold: float = 1.0  # standard deviations from the median frame at which a pixel becomes foreground
    connected_starts: bool = False  # initialise a slot on connected pixels only, to separate neighbours of one colour
    ordinal_code: bool = True  # the categoricals quantise a slot's position, size and appearance
    relative_slots: bool = False  # rotary embedding of the slots' positions; needs --ordinal-code
    carry_reward: bool = False  # the reward predictor adds a change to a fraction of the last reward
    likeliest_latents: bool = True  # imagination takes the mode of the next latent, in place of a sample
    target_halo: bool = False  # 0.7.0's scene: a cylinder around the painted target, and finely tessellated spheres
    ablation: Literal["full", "no_ca", "no_br", "no_ca_br", "no_ca_br_tp_tv", "twm"] = "full"  # 0.7.0's ablations
    slot_scenes: bool = True  # in an ablation without BR, each slot also decodes the scene, as from release 0.6


# The scripts' flags that have no effect here. They are refused, and inherited code reads these values.
UNUSED_FLAGS = dict(invariant_slots=False, soft_latents=False, mask_coef=0.0, actor_critic_soap=False)
UNUSED_FLAGS |= dict(noiseless_dynamics=False, rotary_slots=False, outlier_scale=0.0, merge_threshold=0.0)
UNUSED_FLAGS |= dict.fromkeys(["decoder_cells", "decoder_upsampling", "warmup_lr"], math.nan)

# Release 0.7.0's values, which do not follow the scripts' defaults.
# fmt: off
FORMAT_5_SETTINGS: dict[str, Any] = dict(num_envs=1, random_episode_steps=0, anneal_steps=100_000, soap=False)
DEFAULTS: dict[str, Any] = FORMAT_5_SETTINGS | dict(
    total_timesteps=100_000, learning_starts=5_000, random_hold=8, warmup_updates=1_200, dynamics_warmup_updates=1_201,
    updates_per_step=0.125, autoencoder_every=2, reencode_frames=32, anneal_to=0.3, buffer_size=100_000,
    eval_every=25_000, eval_episodes=10, checkpoint_every=5_000,
    num_slots=5, slot_iterations=4, slot_size=32, encoder_channels=16, decoder_channels=32, autoencoder_units=64,
    autoencoder_windows=16, autoencoder_frames=1, autoencoder_lr=2e-3, latent_entropy_coef=5.0, latent_cross_coef=0.03,
    dynamics_dim=64, dynamics_layers=2, dynamics_feedforward=64, num_heads=4, predictor_layers=1, predictor_units=64,
    batch_size=48, history_length=4, dynamics_lr=1e-3, reward_coef=2000.0, discount_coef=50.0, weight_decay=0.05,
    policy_dim=48, policy_layers=2, policy_feedforward=48, causality_units=32,
    imagination_batch=64, imagination_horizon=10, imagination_context=2, gamma=0.97, gae_lambda=0.95,
    norm_adv=True, advantage_floor=1e-6, ent_coef=0.03, action_std=0.5, policy_lr=1e-3, value_lr=1e-3,
    background_first=False, two_hot_reward=False, ending_share=0.0, noise_correlation=0.9, paired_rollouts=True,
    reward_scale=20.0, entropy_hinge=True, value_correction=True, habit_coef=0.1,
)
OCVRL_DEFAULTS: dict[str, Any] = DEFAULTS | dict(
    random_hold=3, updates_per_step=0.1, anneal_to=0.2, eval_episodes=200, num_slots=6,
    batch_size=40, history_length=5, reward_coef=100.0, discount_coef=100.0, weight_decay=0.3,
    imagination_batch=96, imagination_horizon=6, imagination_context=3, gamma=0.95, advantage_floor=0.01, ent_coef=0.1,
    saliency_threshold=2.0, connected_starts=True, relative_slots=True, two_hot_reward=True, ending_share=0.25,
    value_correction=False, habit_coef=0.0,
)
PAPER: dict[str, Any] = dict(
    random_hold=1, warmup_updates=12_000, dynamics_warmup_updates=12_001, updates_per_step=1.4, autoencoder_every=1,
    reencode_frames=0, anneal_to=1.0,
    num_slots=5, slot_size=128, encoder_channels=64, encoder_layers=4, decoder_channels=128, autoencoder_units=2048,
    autoencoder_windows=0, autoencoder_frames=0, autoencoder_lr=1e-4,
    dynamics_dim=256, dynamics_layers=10, dynamics_feedforward=1024, predictor_layers=4, predictor_units=256,
    batch_size=64, history_length=16, dynamics_lr=1e-4, reward_coef=10.0, discount_coef=50.0, weight_decay=1e-6,
    policy_dim=256, policy_layers=10, policy_feedforward=512, causality_units=512,
    imagination_batch=400, imagination_horizon=15, imagination_context=1, gamma=0.99,
    norm_adv=False, advantage_floor=1e-6, ent_coef=0.01, policy_lr=1e-4, value_lr=1e-5,
    salient_slots=False, saliency_threshold=2.0, connected_starts=False, whitened_loss=False, ordinal_code=False,
    relative_slots=False, two_hot_reward=False, ending_share=0.0, likeliest_latents=False, value_correction=False,
    habit_coef=0.0, noise_correlation=0.0, paired_rollouts=False, reward_scale=1.0, background_first=False,
)
# fmt: on


def make_args_class(script: Any) -> type:
    """A subclass of `script.Args`. A class variable overrides a field, and is neither a flag nor a saved setting."""
    is_safety_gym = script is stica
    defaults = DEFAULTS if is_safety_gym else OCVRL_DEFAULTS
    constants = UNUSED_FLAGS if is_safety_gym else UNUSED_FLAGS | dict(target_halo=False)

    class Args(SalientArgs, script.Args):  # with `make_dataclass`, tyro would not find the help comments
        """Train the salient variant, release 0.7.0's agent. Any flag overrides its preset."""

    Args.__annotations__ = {name: type(value) for name, value in defaults.items()} | dict.fromkeys(constants, ClassVar)
    for name, value in (defaults | constants).items():
        setattr(Args, name, value)
    return dataclasses.dataclass(Args)


# ============================================ Latents ============================================


class CategoricalLatent(nn.Module):
    """The paper's latent: all 128 logits are learned, and networks read the one-hot vectors."""

    embedding_size = prediction_size = LATENT_SIZE

    def compute_posterior(self, output: Tensor) -> Tensor:
        return stica.normalize_logits(output)

    def compute_prior(self, prediction: Tensor, z: Tensor) -> Tensor:
        return self.compute_posterior(prediction)

    def embed(self, z: Tensor) -> Tensor:
        return z.flatten(-2)


class QuantizedLatent(nn.Module):
    """The ordinal code: the categoricals quantise x, y, log size and four appearance attributes, each in [-1, 1].

    Several categoricals of one attribute have offset bins, so that their mean has a finer resolution.
    """

    CATEGORICAL_COUNTS = (5, 5, 2, 1, 1, 1, 1)  # of each attribute
    APPEARANCE_SIZE = len(CATEGORICAL_COUNTS) - 3
    embedding_size, prediction_size = 2 + 5 * (1 + APPEARANCE_SIZE), 3 * len(CATEGORICAL_COUNTS)
    attribute_to_categorical: Tensor  # (7, 16)
    bins: Tensor  # (8, 16)
    dequantization_matrix: Tensor  # (128, 7)

    def __init__(self) -> None:
        super().__init__()
        assignment = torch.block_diag(*(torch.ones(1, count) for count in self.CATEGORICAL_COUNTS))
        offsets = torch.cat([make_coordinates(count) / CLASSES for count in self.CATEGORICAL_COUNTS])
        bins = make_coordinates(CLASSES) + offsets[:, None]
        matrix = (F.normalize(assignment, p=1)[..., None] * bins).flatten(1).T
        self.register_buffer("attribute_to_categorical", assignment, persistent=False)
        self.register_buffer("bins", bins.T.contiguous(), persistent=False)
        self.register_buffer("dequantization_matrix", matrix, persistent=False)

    def dequantize(self, z: Tensor) -> Tensor:
        return z.flatten(-2) @ self.dequantization_matrix

    def compute_logits(self, mean: Tensor, std: Tensor, unimix: Tensor) -> Tensor:
        """A Gaussian over each categorical's bins, mixed with a fraction `unimix` of the uniform distribution."""
        mean, std, unimix = ((x @ self.attribute_to_categorical)[..., None, :] for x in (mean, std, unimix))
        gaussian_probs = (-0.5 * ((self.bins - mean) / std).square()).softmax(-2)
        return ((1 - unimix) * gaussian_probs + unimix / CLASSES).log().mT.contiguous()

    def compute_posterior(self, output: Tensor) -> Tensor:
        std = (2 / CLASSES) / 3 * self.attribute_to_categorical.sum(1).rsqrt()  # at most a third of a bin
        return self.compute_logits(output, std, torch.full_like(std, 0.002))

    def compute_prior(self, prediction: Tensor, z: Tensor) -> Tensor:
        shift, std, unimix = prediction.chunk(3, -1)
        std, unimix = 0.03 + F.softplus(std) / 8, 0.001 + 0.998 * (unimix - 3).sigmoid()
        return self.compute_logits(self.dequantize(z) + shift / 4, std, unimix)

    def embed(self, z: Tensor) -> Tensor:
        attributes = self.dequantize(z)
        angles = math.pi * torch.cat([attributes[..., 2:], 2 * attributes[..., 2:]], -1)  # sinusoids of x, y overfit
        return torch.cat([2 * attributes, angles.sin(), angles.cos()], -1)


def make_latent_code(args: Any) -> Any:
    return QuantizedLatent() if args.ordinal_code else CategoricalLatent()


# ========================================== Autoencoder ==========================================


def get_resampling_weights(attributes: Tensor, cells: int) -> tuple[Tensor, ...]:
    """Interpolation from a slot's own grid to the frame, along x and along y, each (B, n, 64, cells)."""
    centre, size = attributes[..., :2, None], (1.5 * attributes[..., 2:3, None] - 2.4).exp()  # inverts AttributeHead
    source = ((make_coordinates(64, size.device) - centre) / (3 * size)).tanh() * (1 - 1 / cells)
    return F.relu(1 - (source[..., None] - make_coordinates(cells, size.device)).abs() * cells / 2).unbind(2)


class AttributeHead(nn.Module):
    """A slot's seven attributes: three moments of its attention mask, and four learned."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        inputs = args.slot_size + 8 * 8 + 3
        self.appearance = make_mlp(inputs, args.autoencoder_units, 1, QuantizedLatent.APPEARANCE_SIZE)

    def forward(self, slots: Tensor, masks: Tensor, frames: Tensor) -> Tensor:
        """masks: (B, n, 64, 64). An empty mask gives the minimum size, at the centre."""
        pixels = make_coordinates(64, masks.device)
        marginals = torch.stack([masks.sum(-2), masks.sum(-1)], -2)  # (B, n, 2, 64): along x and along y
        area = marginals[:, :, 0].sum(-1, keepdim=True)
        marginals = marginals / (area[..., None] + 0.02)
        centre = marginals @ pixels
        variance = (marginals * (pixels - centre[..., None]).square()).sum(-1).mean(-1, keepdim=True)
        size = (variance + 0.02**2).sqrt()
        geometry = torch.cat([centre, (size.log() + 2.4) / 1.5], -1)  # sizes of 0.6 to 13 pixels span [-1, 1]
        with torch.no_grad():
            along_x, along_y = (F.normalize(weights, p=1, dim=-2) for weights in get_resampling_weights(geometry, 8))
            outline = (along_y.mT @ masks @ along_x).flatten(2)  # (B, n, 8 * 8): the mask on the slot's own grid
            colour = masks.flatten(2) @ frames.flatten(2).mT / (area + 0.02)
        appearance = self.appearance(torch.cat([slots, 2 * outline, 4 * colour - 2], -1))
        appearance = F.normalize(appearance, dim=-1)  # a tanh would saturate, and merge shapes
        return torch.cat([geometry, appearance * area / (area + 0.1)], -1)


def compute_squared_distance(points: Tensor) -> Tensor:
    """From points (B, n, 2) to the cells of the 32x32 feature map: (B, n, P)."""
    dx, dy = (points[..., None] - make_coordinates(32, points.device)).square().unbind(-2)
    return (dy[..., :, None] + dx[..., None, :]).flatten(-2)


def find_connected_component(start: Tensor, allowed: Tensor) -> Tensor:
    """The cells within 8 steps of `start` through `allowed` ones, and their neighbours. All are (B, 1, P)."""
    indices = torch.arange(32, device=start.device)
    adjacent = ((indices[:, None] - indices).abs() <= 1).float()
    reached, allowed = start.view(-1, 32, 32), allowed.view(-1, 32, 32)
    for _ in range(8 + 1):
        reached = reached * allowed
        reached = adjacent @ reached + reached @ adjacent
    return reached.view_as(start) > 0


def find_salient_regions(frames: Tensor, whitening: stica.Whitening, args: Any) -> tuple[Tensor, ...]:
    """For each slot in turn, select the most unusual remaining pixel and the pixels of similar hue around it.

    Returns the slots' initial attention weights (B, n, P), radii (B, n, 1) and attention biases (B, n, P), and the
    foreground mask (B, 1, 64, 64).
    """
    min_radius = 0.3  # the frame is 2 wide
    saliency = whitening(frames - whitening.median).square().sum(1, keepdim=True).sqrt()
    foreground = (2 * (saliency - args.saliency_threshold)).clamp(0, 1)
    saliency = F.avg_pool2d(saliency, 2)
    score = (0.7 * saliency + 0.3 * F.avg_pool2d(saliency, 3, 1, 1)).flatten(2)  # (B, 1, P), highest inside objects
    hue = whitening(F.avg_pool2d(frames, 2) - whitening.median.mean((1, 2), keepdim=True)).flatten(2)
    hue = hue * (hue.square().sum(1, keepdim=True) + 1e-6).rsqrt()  # (B, 3, P)

    cells, weights, radii, biases = make_coordinate_grid(32, frames.device), [], [], []
    for _ in range(args.num_slots):
        peak, index = score.max(-1, keepdim=True)
        similarity = 10 * (hue.take_along_dim(index, -1).mT @ hue - 1)  # (B, 1, P): 0 for the same hue
        similar = similarity > -2.5
        candidates = (similar & (score > 0.4 * peak)).float()
        if args.connected_starts:
            start = torch.zeros_like(score).scatter(-1, index, 1.0)
            connected = find_connected_component(start, candidates * (score > 0.5 * peak))
            candidates, similar, similarity = candidates * connected, similar & connected, similarity - 4 * ~connected
            score = score * (1 - 0.6 * connected)  # or the blended colours at an object's edge take the next slot
        centre, radius = cells[index[..., 0]], torch.full_like(peak, min_radius)
        for _ in range(2):  # mean shift, with a radius that grows with the area
            region = candidates * (compute_squared_distance(centre) < radius.square())
            area = region.sum(-1, keepdim=True).clamp_min(1)
            centre, radius = region @ cells / area, (area / 100).clamp(min_radius, 1.2)
        score = score.masked_fill(similar & (compute_squared_distance(centre) < radius.square()), 0)
        weights.append(region / area)
        radii.append(radius)
        biases.append(similarity - 20 * (peak < args.saliency_threshold))  # below the threshold, the slot is empty
    return torch.cat(weights, 1), torch.cat(radii, 1), torch.cat(biases, 1), foreground


class Whitening(stica.Whitening):
    MIN_STD = 0.06  # the unit of --saliency-threshold depends on it

    def compute_loss(self, error: Tensor) -> Tensor:
        """A Charbonnier loss on each pixel."""
        return ((1 + self(error).square().sum(1)).sqrt() - 1).sum((1, 2)).mean()


class Encoder(nn.Module):
    """Eq. 1, with Slot Attention that is initialised and biased by saliency."""

    whitening: Whitening  # the agent's

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.args, self.code, channels, D = args, make_latent_code(args), args.encoder_channels, args.slot_size
        self.convolutions = nn.Sequential(nn.Conv2d(3, channels, 4, 2, 1), nn.ReLU())
        for _ in range(args.encoder_layers - 1):
            self.convolutions.extend([nn.Conv2d(channels, channels, 3, 1, 1), nn.ReLU()])
        if args.salient_slots:
            self.start = nn.Linear(channels, D)
        else:
            self.position = nn.Linear(2, channels)
            mlp = make_mlp(channels, channels, 1, channels)
            self.pixel_mlp = nn.Sequential(nn.LayerNorm(channels), mlp, nn.LayerNorm(channels))
            self.start_mean, self.start_log_std = nn.Parameter(torch.zeros(D)), nn.Parameter(torch.zeros(D))
        self.query = nn.Sequential(nn.LayerNorm(D), nn.Linear(D, D, bias=False))
        self.key, self.value = nn.Linear(channels, D, bias=False), nn.Linear(channels, D, bias=False)
        self.gru = nn.GRUCell(D, D)
        self.slot_mlp = nn.Sequential(nn.LayerNorm(D), make_mlp(D, args.autoencoder_units, 1, D))
        linear_head = nn.Identity() if D == LATENT_SIZE else nn.Linear(D, LATENT_SIZE)
        self.head = AttributeHead(args) if args.ordinal_code else linear_head

    def forward(self, frames: Tensor) -> stica.Encoding:
        """frames: (B, 3, 64, 64), in [0, 1]."""
        args, cells = self.args, make_coordinate_grid(32, frames.device)
        B, n, D = len(frames), args.num_slots, args.slot_size
        with stica.autocast_bfloat16(frames):
            features = self.convolutions((4 * frames - 2).contiguous(memory_format=torch.channels_last))
        features = features.float().flatten(2).mT  # (B, P, channels)
        if args.salient_slots:
            weights, radius, bias, foreground = find_salient_regions(frames, self.whitening, args)
            cell_weights, slots = F.avg_pool2d(foreground, 2).flatten(2), self.start(weights @ features)
        else:
            features = self.pixel_mlp(features + self.position(cells))
            slots = self.start_mean + self.start_log_std.exp() * torch.randn(B, n, D, device=frames.device)

        for _ in range(args.slot_iterations):  # keys and values are projected on the slots' side: n in place of P
            logits = (self.query(slots) @ self.key.weight / math.sqrt(D)) @ features.mT  # (B, n, P)
            if args.salient_slots:
                logits = logits + bias - compute_squared_distance(weights @ cells) * (1.5 / radius.square())
                attention = F.pad(logits, (0, 0, 0, 1), value=-5.0).softmax(1)[:, :n]  # a constant takes excess objects
                weights = attention * cell_weights
            else:
                weights = attention = logits.softmax(1)
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-6)
            slots = self.gru(self.value(weights @ features).flatten(0, 1), slots.flatten(0, 1)).view(B, n, D)
            slots = slots + self.slot_mlp(slots)

        if args.ordinal_code:
            masks = F.interpolate(attention.unflatten(-1, (32, 32)), scale_factor=2)
            output = self.head(slots, masks * foreground if args.salient_slots else masks, frames)
        else:
            output = self.head(slots)
        return stica.Encoding(self.code.compute_posterior(output), attention)


class Decoder(nn.Module):
    """Eqs. 1 and 2. A broadcast cell decodes 4x4 pixels of the frame, or one point of a quantised slot's own grid."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.args, self.code, D = args, make_latent_code(args), args.decoder_channels
        inputs, points = (1 + QuantizedLatent.APPEARANCE_SIZE, 1) if args.ordinal_code else (LATENT_SIZE, 4 * 4)
        self.latent_mlp, self.position_mlp = make_mlp(inputs, args.autoencoder_units, 2, D), make_mlp(2, D, 1, D)
        self.slot_decoder = nn.Sequential(nn.ReLU(), nn.Linear(D, D), nn.ReLU(), nn.Linear(D, 4 * points))
        self.z_bg = nn.Parameter(torch.zeros(D))
        self.background_position = nn.Parameter(0.1 * torch.randn(16 * 16, D))
        self.background_decoder = make_mlp(D, 4 * D, 1, 3 * 4 * 4)

    def forward(self, z: Tensor) -> stica.Reconstruction:
        (rgb, m), background = self.decode_slots(z), self.decode_background(self.z_bg)
        M, M_bg = torch.cat([m, torch.zeros_like(m[:, :1])], 1).softmax(1).split([m.shape[1], 1], 1)
        return stica.Reconstruction((M * rgb).sum(1) + M_bg[:, 0] * background, rgb, M, background)

    def embed_latent(self, z: Tensor) -> Tensor:
        return self.latent_mlp(3 * self.code.dequantize(z)[..., 2:] if self.args.ordinal_code else z.flatten(-2))

    def decode_slots(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, n, 3, 64, 64) and mask logits (B, n, 1, 64, 64)."""
        cells, embedding = make_coordinate_grid(16, z.device), self.embed_latent(z)
        with stica.autocast_bfloat16(z):
            decoded = self.slot_decoder(embedding[:, :, None] + self.position_mlp(4 * cells))
        decoded = decoded.float().mT.unflatten(-1, (16, 16))
        if not self.args.ordinal_code:
            rgb, m = F.pixel_shuffle(decoded, 4).split([3, 1], 2)
            return rgb + 0.5, m
        initial_mask = 1 - 3 * cells.square().sum(-1).view(16, 16)
        along_x, along_y = get_resampling_weights(self.code.dequantize(z), 16)
        rgb, m = (
            ((along_y[:, :, None] @ images).flatten(2, 3) @ along_x.mT).unflatten(2, (-1, 64))
            for images in (decoded[:, :, :3] + 0.5, 4 * (decoded[:, :, 3:] + initial_mask))
        )
        return rgb, m

    def decode_background(self, latent: Tensor) -> Tensor:
        """(..., D) to (..., 3, 64, 64). The factor 10 raises the position code's effective learning rate."""
        decoded = self.background_decoder(latent[..., None, :] + 10 * self.background_position)
        return 0.5 + F.pixel_shuffle(decoded.mT.unflatten(-1, (16, 16)), 4)


# ========================================== Transformers ==========================================


def make_rotary_embedding(args: Any, code: Any, z: Tensor, padding: tuple[int, int], d: int) -> Callable[..., Tensor]:
    if not args.relative_slots:
        return stica.skip_rotary
    return stica.make_rotary_embedding(code.dequantize(z)[..., :2], padding, d)


class Dynamics(stica.Dynamics):
    """Eq. 4, with the latent code, the rotary embedding and the carried reward."""

    args: Any

    def __init__(self, args: Any, action_size: int, make_code: Callable[[Any], Any] = make_latent_code) -> None:
        super().__init__(args, action_size)
        self.code, D, units, layers = make_code(args), args.dynamics_dim, args.predictor_units, args.predictor_layers
        self.embed_slot = make_mlp(self.code.embedding_size, D, 1, D)
        self.latent_predictor = make_mlp(D, 2 * units, layers, self.code.prediction_size)
        if args.carry_reward:
            self.reward_predictor = make_mlp(D, units, layers, 2)

    def forward(
        self, last_reward: Tensor, z: Tensor, action: Tensor, episode: Tensor, memory: stica.Memory | None = None
    ) -> tuple[stica.Prediction, stica.Memory]:
        args = self.args
        reward_token, action_token = self.embed_reward(last_reward[..., None]), self.embed_action(action)
        tokens = torch.cat([reward_token[:, :, None], self.embed_slot(self.code.embed(z)), action_token[:, :, None]], 2)
        apply_rotary = make_rotary_embedding(args, self.code, z, (1, 1), args.dynamics_dim // args.num_heads)
        hidden, memory = self.aggregate(tokens, episode, memory, apply_rotary)
        h, h_prime = hidden[:, :, 1:-1], hidden[:, :, -1]
        if args.carry_reward:  # initially near the last reward
            change, gate = self.reward_predictor(h_prime).unbind(-1)
            reward, reward_logits = 0.1 * change + (gate + 4).sigmoid() * last_reward, None
        else:
            reward, reward_logits = self.predict_reward(h_prime)
        predictor = self.correction_predictor
        correction = None if predictor is None else 0.3 * predictor(h_prime)[..., 0]
        logits = self.code.compute_prior(self.latent_predictor(h), z)
        discount_logit = self.discount_predictor(h_prime)[..., 0]
        return stica.Prediction(logits, reward, discount_logit, reward_logits, correction), memory


class CausalTransformer(stica.CausalTransformer):
    """Eqs. 6 to 8, with the latent code, and the rotary embedding in every block but the last."""

    def __init__(self, args: Any, outputs: int) -> None:
        super().__init__(args, outputs)
        self.args, self.code = args, make_latent_code(args)
        self.causality: nn.Module | None = make_mlp(self.code.embedding_size, args.causality_units, 2, 1)
        self.embed_slot = make_mlp(self.code.embedding_size, args.policy_dim, 1, args.policy_dim)

    def forward(self, z: Tensor) -> stica.CausalOutput:
        head_size = self.args.policy_dim // self.args.num_heads
        return self.attend(self.code.embed(z), make_rotary_embedding(self.args, self.code, z, (1, 0), head_size))


# ======================================= Agent and updates =======================================


class Agent(stica.Agent):
    MIN_MATCHED_LOGIT = -math.inf  # a quantised latent's small logits still measure distance
    args: Any

    def __init__(self, args: Any, action_space: gym.Space, **replacements: Any) -> None:
        if args.relative_slots and not args.ordinal_code:
            raise stica.UserError("slots have no position without --ordinal-code: add --no-relative-slots")
        if args.carry_reward and args.two_hot_reward:
            raise stica.UserError("a two-hot reward cannot be carried: add --no-carry-reward or --no-two-hot-reward")
        networks = dict(encoder=Encoder, decoder=Decoder, dynamics=Dynamics, actor_critic=CausalTransformer)
        super().__init__(args, action_space, whitening=Whitening, **networks | replacements)
        self.encoder.whitening = self.whitening

    def center_frames(self, frames: Tensor) -> Tensor:
        return frames  # the encoder needs the original colours, and centres them itself

    def imagine_latent(self, logits: Tensor) -> Tensor:
        return stica.argmax_one_hot(logits) if self.args.likeliest_latents else self.sample_latent(logits)


def make_agent(args: Any, action_space: gym.Space) -> Agent:
    if args.ablation == "full":
        return Agent(args, action_space)
    if TYPE_CHECKING or not __package__:  # here, since that module imports this one
        from salient_ablations import make_ablated_agent
    else:
        from .salient_ablations import make_ablated_agent
    return make_ablated_agent(args, action_space)


def compute_warmup_loss(agent: Agent, obs: Tensor) -> Metrics:
    frames = agent.preprocess_obs(obs)
    return stica.compute_autoencoder_loss(agent, frames, agent.encode(obs), J_cross=frames.new_zeros(()))


def fit_background(agent: Agent) -> None:
    decoder, optimizer = agent.decoder, torch.optim.Adam(agent.decoder.parameters(), 2e-3)
    for _ in range(300):
        optimizer.zero_grad()
        (decoder.decode_background(decoder.z_bg) - agent.whitening.median).square().sum().backward()
        optimizer.step()


class Learner(stica.Learner):
    agent: Agent

    def update_autoencoder(self) -> None:
        args = self.args
        count, length = args.autoencoder_windows or args.batch_size, args.autoencoder_frames or args.history_length + 1
        obs = self.replay.obs[self.replay.sample_sequence_indices(count, length).flatten()]
        self.step_optimizers(self.compute_gradients(compute_warmup_loss, obs))

    def warm_up(self) -> None:
        """The scripts' warm-up, at constant learning rates."""
        args, agent, replay, done = self.args, self.agent, self.replay, self.progress.warmup_updates
        if done == 0 and (args.warmup_updates or not args.init_from):
            agent.whitening.fit(agent.preprocess_obs(replay.obs[replay.sample_sequence_indices(1000, 1)[:, 0]]))
            if args.background_first and hasattr(agent.decoder, "z_bg"):  # some ablations have no background
                fit_background(agent)
        if done in (args.warmup_updates, args.warmup_updates + args.dynamics_warmup_updates - 1):
            stica.call_interruptibly(replay.reencode, agent)
        if done < args.warmup_updates:
            self.update_autoencoder()
        else:
            self.update_world_model(done % args.autoencoder_every == 0)
        self.progress.warmup_updates += 1


class SafetyGymWithHalo(stica.SafetyGym):
    def simplify_scene(self, model: Any) -> None:
        """Keep the stock scene, on which runs of release 0.7.0 and earlier trained."""


# ===================================== Checkpoint formats 1 to 4 =====================================

ADDED_IN_FORMAT: dict[int, dict[str, Any]] = {  # settings, with the values that an earlier run trained with
    2: dict(advantage_floor=1e-6, connected_starts=False, two_hot_reward=False, ending_share=0.0),
    3: dict(saliency_threshold=2.0, value_correction=False, habit_coef=0.0),
    4: dict(background_first=False),
    5: FORMAT_5_SETTINGS,
}
RENAMED_WEIGHTS = {  # the order of the parameters is unchanged, and the optimisers' states rely on it
    r"^encoder\.saliency\.median": "whitening.median",
    r"^encoder\.saliency\.whitening": "whitening.matrix",
    r"^decoder\.(latent|position)\.": r"decoder.\1_mlp.",
    r"^decoder\.draw\.": "decoder.slot_decoder.",
    r"^decoder\.draw_background": "decoder.background_decoder",
    r"^dynamics\.embed_age": "dynamics.embed_offset",
    r"^dynamics\.age_bias": "dynamics.position_bias",
    r"layers\.(\d+)\.project": r"blocks.\1.in_proj",
    r"layers\.(\d+)\.merge": r"blocks.\1.out_proj",
    r"layers\.(\d+)\.expand": r"blocks.\1.ffn_in",
    r"layers\.(\d+)\.contract": r"blocks.\1.ffn_out",
}


def detect_ablation(weights: dict[str, Tensor]) -> str:
    """Formats 1 to 4 do not record the script, so infer it from the names of the weights."""
    if "policy.target" not in weights:
        return "twm" if "encoder.layers.0.weight" in weights else "no_ca_br_tp_tv"
    if "policy.causality.0.weight" not in weights:
        return "no_ca" if "decoder.z_bg" in weights else "no_ca_br"
    return "full" if "decoder.z_bg" in weights else "no_br"


def migrate_weights(saved_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in saved_weights.items():
        for pattern, replacement in RENAMED_WEIGHTS.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return weights | {f"encoder.{name}": weights[name] for name in weights if name.startswith("whitening.")}


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    if state["format"] >= 5:
        return state
    args, progress, weights = dict(state["args"]), dict(state["progress"]), migrate_weights(state["agent"])
    for version in range(state["format"] + 1, 6):
        args |= ADDED_IN_FORMAT[version]
    args |= dict(dynamics_warmup_updates=args["warmup_updates"] + 1, ablation=detect_ablation(weights))
    args["slot_scenes"] = "decoder.background_position" in weights or not args["ordinal_code"]
    if "green_target" in args:
        args["target_halo"] = True
    workers = [dict(episode=progress.pop("episodes"), actions=[])]  # these formats were saved between episodes
    action_size = weights["dynamics.embed_action.0.weight"].shape[1]
    noise = torch.randn(1, action_size, generator=torch.Generator().manual_seed(args["seed"]))
    return state | dict(format=5, args=args, agent=weights, progress=progress, workers=workers, noise=noise)


@functools.cache
def make_variant(script: Any) -> Any:
    def make_env(env_id: str, args: Any) -> gym.Env:
        if args.target_halo:
            settings = args.green_target, args.action_repeat, args.max_episode_steps
            return SafetyGymWithHalo(env_id, *settings, floor_reflection=args.floor_reflection)
        return script.make_env(env_id, args)

    args_class = make_args_class(script)
    small = {name: getattr(args_class, name) for name in ("random_hold", "policy_lr")}  # on a user's task too
    return script.Variant(
        name="salient",
        make_agent=make_agent,
        args_class=args_class,
        presets={"small": small, "paper": PAPER},
        make_learner=Learner,
        make_env=make_env,
        migrate=migrate_checkpoint,
    )


def cli() -> None:
    launch(make_variant)


if __name__ == "__main__":
    cli()
