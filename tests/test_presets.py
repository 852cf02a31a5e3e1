"""The paper's preset, and the text that the two scripts share."""

import dataclasses
from pathlib import Path

import pytest
from conftest import BOX, NO_DEPARTURES

import stica_ocvrl
import stica_safety_gym

SCRIPTS = [stica_safety_gym, stica_ocvrl]
TABLE_3 = dict(
    num_slots=5,
    slot_size=128,
    slot_iterations=4,
    dynamics_dim=256,
    dynamics_layers=10,
    num_heads=4,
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
    latent_entropy_coef=5,
    latent_cross_coef=0.03,
    reward_coef=10,
    discount_coef=50,
    autoencoder_lr=1e-4,
    dynamics_lr=1e-4,
    imagination_batch=400,
    imagination_horizon=15,
    policy_lr=1e-4,
    value_lr=1e-5,
    gae_lambda=0.95,
    total_timesteps=100_000,
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_paper_preset_is_table_3_without_departures(script):
    args, _ = script.parse_args(["--preset", "Paper"])
    assert vars(args) == vars(args) | TABLE_3 | NO_DEPARTURES | dict(preset="paper", soap=False, entropy_hinge=True)


def test_paper_preset_has_table_4s_sizes():
    agent = stica_safety_gym.Agent(stica_safety_gym.parse_args(["--preset", "paper"])[0], BOX)
    size = {name: sum(p.numel() for p in network.parameters()) / 1e6 for name, network in agent.named_children()}
    actual = [size["encoder"] + size["decoder"], size["dynamics"], size["policy"], size["value"]]
    assert actual == pytest.approx([6.5, 15, 6.5, 6.5], rel=0.15)


def test_a_flag_overrides_its_preset_even_with_the_other_presets_value():
    small = stica_safety_gym.Args()
    args, _ = stica_safety_gym.parse_args(
        ["--batch_size", str(small.batch_size), "--preset", "paper", "--soft-latents"]
    )
    assert (args.batch_size, args.soft_latents, args.history_length) == (small.batch_size, True, 16)


def read_shared_source(script):
    """All from the autoencoder's section on, except the environment's section."""
    source = Path(script.__file__).read_text("utf-8").split("= Slot autoencoder (eqs.")[1]
    agent_and_loop, rest = source.split("= Environment =")
    return (agent_and_loop + rest.split("= Evaluation and figures =")[1]).splitlines()


def test_the_scripts_are_identical_but_for_their_defaults_and_environments():
    assert read_shared_source(stica_safety_gym) == read_shared_source(stica_ocvrl)


def test_the_scripts_share_their_flags_and_the_paper_preset():
    safety, ocvrl = (dataclasses.asdict(script.parse_args(["--preset", "paper"])[0]) for script in SCRIPTS)
    differing = {name for name, _ in safety.items() ^ ocvrl.items()}
    scene_flags = {"green_target", "floor_reflection", "env_kwargs", "frame_source"}
    assert differing == {"env_id", "eval_episodes", "action_repeat"} | scene_flags
