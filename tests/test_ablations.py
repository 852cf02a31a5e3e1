"""The control, and the five variants of Figure 5."""

import difflib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import BASE_SETTINGS, BOX, TINY, make_random_latents

import launch
import stica_ocvrl
import stica_safety_gym as stica
from tools import diagnose

ABLATIONS = Path(launch.__file__).parent
VARIANTS = ["no_ca", "no_br", "no_ca_br", "no_ca_br_tp_tv", "twm"]
CA = ("policy.causality.", "value.causality.")
BR = ("decoder.z_bg", "decoder.background_", "encoder.background_")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_agent(name, **settings):
    return importlib.import_module(name).make_agent(stica.Args(**BASE_SETTINGS | settings), BOX)


def get_shapes(agent):
    return {(name, parameter.shape) for name, parameter in agent.named_parameters()}


def train_variant(name, *flags):
    argv, before = [*TINY.split(), "--total-timesteps", "50", "--eval-every", "50", *flags], set(Path().glob("runs/*"))
    script = launch.select_benchmark_module(argv)
    script.main(argv, importlib.import_module(name).make_variant(script) if name else script.STICA)
    (run,) = set(Path().glob("runs/*__*")) - before
    return run, stica.read_checkpoint(run)


def test_the_control_trains_bit_for_bit_like_the_main_script():
    (_, control), (_, expected) = (train_variant(name, "--env-id", "ObjectGoal") for name in ("full", None))
    torch.testing.assert_close(control["agent"], expected["agent"], rtol=0, atol=0)


@pytest.mark.parametrize("name, max_removed_lines", [("no_ca", 3), ("no_br", 6)])
def test_a_single_ablation_keeps_the_controls_other_lines(name, max_removed_lines):
    control, variant = ((ABLATIONS / f"{stem}.py").read_text("utf-8").splitlines() for stem in ("full", name))
    assert sum(line.startswith("-") for line in difflib.ndiff(control, variant)) <= max_removed_lines


@pytest.mark.parametrize("name, removed", [("no_ca", CA), ("no_br", BR), ("no_ca_br", CA + BR)])
def test_a_variant_lacks_exactly_the_parameters_of_its_idea(name, removed):
    control, variant = (get_shapes(make_agent(script)) for script in ("full", name))
    assert variant == {entry for entry in control if not entry[0].startswith(removed)} != control


@pytest.mark.parametrize("name", ["no_ca", "no_ca_br"])
def test_plain_attention_equals_causal_attention_with_unit_influence(name, monkeypatch):
    control, variant, z = make_agent("full").policy, make_agent(name).policy, make_random_latents(4)
    variant.load_state_dict(control.state_dict(), strict=False)
    monkeypatch.setattr(stica, "compute_causal_influence", lambda p, G: torch.ones(4, 6, 6))
    expected = control(z)
    monkeypatch.undo()
    torch.testing.assert_close(variant(z)[::2], expected[::2])


def test_without_a_background_the_slots_share_every_cell_and_pixel():
    agent = make_agent("no_br")
    attention = agent.encoder(torch.randn(2, 3, 64, 64)).attention
    torch.testing.assert_close(attention.sum(1), torch.ones_like(attention[:, 0]))
    frame, rgb, masks, _ = agent.decoder(make_random_latents(2))
    torch.testing.assert_close(masks.sum(1), torch.ones(2, 1, 64, 64))
    torch.testing.assert_close(frame, (masks * rgb).sum(1))


@pytest.mark.parametrize("name", VARIANTS[1:])
def test_without_a_background_the_median_is_one_colour_and_nothing_fits_it(name):
    agent, colour = make_agent(name, background_first=True), torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    frames = colour.repeat(4, 1, 64, 64)
    frames[..., :20, :] = 1  # a static sky, which a median frame would keep
    agent.whitening.fit(frames)
    assert torch.equal(agent.whitening.median, colour.expand(3, 64, 64)) and not agent.args.background_first


def test_the_mlp_variant_changes_only_the_policy_and_value():
    agent = make_agent("no_ca_br_tp_tv")
    assert {name.split(".")[0] for name, _ in get_shapes(agent) ^ get_shapes(make_agent("no_br"))} == {
        "policy",
        "value",
    }
    assert {type(layer) for layer in agent.policy.layers} == {torch.nn.Linear, torch.nn.SiLU}


def test_twm_has_one_latent_token_whose_parts_are_never_reordered():
    agent, z, zeros = make_agent("twm"), make_random_latents(2, 1), torch.zeros(2, 1)
    prediction, memory = agent.dynamics(zeros, z, torch.zeros(2, 1, 2), zeros)
    assert prediction.logits.shape == z.shape
    assert memory.keys[0].shape[2] == 3 * memory.episode.shape[1]  # reward, latent and action
    assert torch.equal(stica.match_slots(z.flip(2), z, agent.slot_permutations), z.flip(2))
    assert not [name for name, _ in get_shapes(agent) if name.startswith(("encoder.gru", *CA, *BR))]


@pytest.mark.parametrize("env_id", ["SafetyPointGoal1", "objectgoal-v0"])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_trains_draws_and_is_diagnosed_on_both_benchmarks(name, env_id):
    run, state = train_variant(name, "--env-id", env_id, "--background-first", "--max-episode-steps", "24")
    assert state["variant"] == name and state["progress"]["updates"] == 2
    assert len(list(run.glob("pictures/000050/*"))) == 4
    assert "next_latent_accuracy_predicted" in diagnose.diagnose(run, steps=1)


def test_a_saved_run_selects_its_benchmark_and_another_variant_refuses_it():
    run, _ = train_variant("no_ca", "--env_id=ObjectGoal", "--total-timesteps", "31")
    assert launch.select_benchmark_module(["--resume", str(run / "checkpoint.pt")]) is stica_ocvrl
    command = [sys.executable, ABLATIONS / "no_ca_br.py", "--evaluate", run]
    refusal = subprocess.run(command, capture_output=True, text=True)
    assert refusal.returncode == 1 and "Traceback" not in refusal.stderr
    assert f"no_ca.py --evaluate {run}" in refusal.stderr
