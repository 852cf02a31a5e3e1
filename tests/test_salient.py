"""The salient variant, and the checkpoints of release 0.7.0 and earlier. Those files are never replaced."""

import json
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BOX, TINY, face_target, make_learner_with_replay, make_random_latents

import salient
import stica_ocvrl
import stica_safety_gym as stica
from launch import select_benchmark_module
from tools import export

TESTS = Path(__file__).parent
ABLATIONS = ["full", "no_ca", "no_br", "no_ca_br", "no_ca_br_tp_tv", "twm"]
TRAINED_RUNS = [*ABLATIONS, "safety_gym", "paper", "own_task"]  # in checkpoint_0_7/runs.tar.xz, with the next two
RUNS = [*TRAINED_RUNS, "random_phase", "warmup", "no_br_0_5", *(f"format_{version}" for version in range(1, 5))]
DEFAULTS = json.loads((TESTS / "checkpoint_0_7/defaults.json").read_text())
Args = salient.make_variant(stica).args_class


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = stica.SafetyGym.step
    monkeypatch.setattr(
        stica.SafetyGym, "step", lambda env, action: (*step(env, action)[:3], env.sim.steps >= 10, {})
    )  # short episodes
    torch.manual_seed(0)


def copy_run(name):
    if (TESTS / f"checkpoint_{name}").exists():
        return shutil.copytree(TESTS / f"checkpoint_{name}", Path(name))
    with tarfile.open(TESTS / "checkpoint_0_7/runs.tar.xz") as tar:
        tar.extractall(members=(member for member in tar if member.name.startswith(f"{name}/")))
    return Path(name)


def load_checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def call_script(function_name, *flags):
    argv = [str(flag) for flag in flags]
    script = select_benchmark_module(argv)
    return getattr(script, function_name)(argv, salient.make_variant(script))


def make_agent(**settings):
    torch.manual_seed(0)
    agent = salient.make_agent(Args(buffer_size=20, **settings), BOX)
    for network in (agent.policy, agent.value):  # their heads start near zero, which would hide differences
        torch.nn.init.normal_(network.head.weight)
    return agent


def make_batch(logits, **columns):
    zeros = torch.zeros(logits.shape[:2])
    return stica.TransitionBatch(logits, zeros, torch.zeros(*zeros.shape, 2), zeros, zeros > 0, zeros)._replace(
        **columns
    )


# ======================================== Earlier checkpoints ========================================


@pytest.mark.parametrize("name", [*TRAINED_RUNS, "no_br_0_5"])
def test_migrated_networks_give_the_recorded_outputs(name):
    recorded = dict(np.load((run := copy_run(name)) / "recorded.npz"))
    actual = export.compute_responses(export.open_agent(run)[0], recorded.pop("frames"), recorded.pop("z"))
    torch.testing.assert_close(actual, recorded, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("name", TRAINED_RUNS)
def test_migrated_agent_gives_the_recorded_world_model_losses(name):
    agent, state = export.open_agent(run := copy_run(name))
    obs, *columns = (column[:4] for column in state["replay"]["columns"])
    batch = stica.TransitionBatch(*(column[None] for column in columns))
    torch.manual_seed(0)
    metrics = stica.compute_world_model_loss(agent, batch, obs[stica.get_autoencoder_slices(agent.args)[1]])
    expected = json.loads((run / "losses.json").read_text())
    assert {key: metrics[key].item() for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_migration_keeps_settings_replay_and_each_parameters_moments(name):
    saved = load_checkpoint(run := copy_run(name))
    variant, agent, state = export.open_run(run)
    with variant.make_env(agent.args.env_id, agent.args) as env:
        learner = salient.Learner(agent, [env])
        learner.load_state_dict(state)
    assert bool(saved["args"].pop("reencode_every")) == bool(agent.args.reencode_frames)
    assert saved["args"].items() <= vars(agent.args).items()
    assert agent.args.ablation == (name if name in ABLATIONS else "no_br" if name == "no_br_0_5" else "full")
    assert learner.workers[0].episode == saved["progress"].pop("episodes")
    assert saved["progress"].items() <= vars(learner.progress).items()
    torch.testing.assert_close(learner.replay.state_dict(), saved["replay"], rtol=0, atol=0)
    for network, optimizer in learner.optimizers.items():  # a state_dict lists parameters in the optimiser's order
        prefixes = ("encoder.", "decoder.") if network == "autoencoder" else f"{network}."
        weights = [value for key, value in saved["agent"].items() if key.startswith(prefixes) and "saliency" not in key]
        moments = [saved["optimizers"][network]["state"].get(index, {}) for index in range(len(weights))]
        parameters = optimizer.param_groups[0]["params"]
        actual = parameters, [optimizer.state[parameter] for parameter in parameters]
        torch.testing.assert_close(actual, (weights, moments), rtol=0, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_an_earlier_run_resumes_twice(name):
    before = saved = load_checkpoint(run := copy_run(name))
    for added_steps in (5, 10):  # the second time, it opens the current format
        step_count = saved["args"]["total_timesteps"] + added_steps
        call_script("main", "--resume", run, "--env-id", saved["args"]["env_id"], "--total-timesteps", step_count)
        state = load_checkpoint(run)
        assert (state["format"], state["variant"], state["replay"]["count"]) == (8, "salient", step_count)
        assert state["progress"]["updates"] > before["progress"]["updates"]
        assert state["progress"]["evaluations"][:-1] == before["progress"]["evaluations"]
        before = state
    assert state["progress"]["warmup_updates"] == 2 * saved["args"]["warmup_updates"] + 1
    assert torch.equal(state["replay"]["columns"][0][: saved["replay"]["count"]], saved["replay"]["columns"][0])


def test_format_1_gets_the_settings_that_it_trained_with():
    args = vars(call_script("parse_args", "--evaluate", copy_run("format_1"))[0])
    added = dict(advantage_floor=1e-6, connected_starts=False, two_hot_reward=False, ending_share=0.0)
    assert args == args | added | dict(saliency_threshold=2.0, value_correction=False, background_first=False)


def test_the_main_script_prints_a_command_that_evaluates_an_ablations_run():
    with pytest.raises(stica_ocvrl.UserError, match="salient.py") as error:
        stica_ocvrl.main(["--evaluate", str(copy_run("no_ca_br"))])
    output = subprocess.check_output(shlex.split(str(error.value).split("Run: ")[1]), text=True)
    assert json.loads(output.splitlines()[-1])["step"] == 8


def test_an_earlier_export_evaluates_and_cannot_be_resumed(capsys):
    run = shutil.copytree(TESTS.parent / "pretrained/salient/ObjectGoal", "export")
    call_script("main", "--evaluate", run, "--eval-episodes", 3)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["success"] == 1
    with pytest.raises(stica_ocvrl.UserError, match="weights alone"):
        call_script("main", "--resume", run)


def test_only_a_migrated_run_keeps_the_earlier_scene():
    def render_frames(*flags):
        args = call_script("parse_args", *flags)[0]
        with salient.make_variant(stica).make_env(args.env_id, args) as env:
            return env.reset(seed=stica.get_episode_seed(1, 0, evaluation=False))[0], face_target(env)

    run = copy_run("safety_gym")
    (first_frame, with_halo), (_, without_halo) = render_frames("--evaluate", run), render_frames()
    assert np.abs(first_frame - load_checkpoint(run)["replay"]["columns"][0][0].int().numpy()).mean() < 0.5
    assert (with_halo != without_halo).any(-1).sum() > 100


# ============================================ Settings ============================================


@pytest.mark.parametrize("flags", DEFAULTS)
def test_defaults_and_presets_are_those_of_release_0_7(flags):
    expected = DEFAULTS[flags] | dict(num_envs=1, soap=False, random_episode_steps=0, anneal_steps=100_000)
    expected |= dict(dynamics_warmup_updates=expected["warmup_updates"] + 1, ablation="full", slot_scenes=True)
    expected |= dict(init_from=None, max_episode_steps=0, action_repeat=1 + ("Safety" in flags))
    expected |= (
        dict(target_halo=False, floor_reflection=False)
        if "Safety" in flags
        else dict(env_kwargs="{}", frame_source="auto")
    )
    del expected["reencode_every"]
    expected |= dict(reencode_frames=0 if "paper" in flags else 32)
    expected |= dict(reward_scale=0, ending_share=0) if ":" in flags else {}
    assert stica.serialize_args(call_script("parse_args", *flags.split())[0]) == expected


def test_help_describes_inherited_and_added_flags(capsys):
    with pytest.raises(SystemExit):
        call_script("parse_args", "--help")
    assert {"GAE", "Charbonnier"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("flags", ["--mask-coef 1", "--soft-latents", "--env-id ObjectGoal --target-halo"])
def test_a_flag_without_effect_is_refused(flags):
    with pytest.raises(SystemExit):
        call_script("parse_args", *flags.split())


@pytest.mark.parametrize("flags", ["--no-ordinal-code", "--carry-reward"])
def test_conflicting_flags_are_refused_before_anything_is_written(flags):
    with pytest.raises(stica.UserError, match="add --no-"):
        call_script("main", "--env-id", "ObjectGoal", flags)
    assert not list(Path().iterdir())


def test_a_new_run_resumes_to_the_same_bits():
    for name, step_count in dict(whole=50, interrupted=44).items():
        flags = "--env-id", "ObjectGoal", "--exp-name", name, "--total-timesteps", step_count
        call_script("main", *TINY.split(), *flags)
    interrupted, whole = sorted(Path().glob("runs/*__*"))
    call_script("main", "--resume", interrupted, "--total-timesteps", 50)
    torch.testing.assert_close(load_checkpoint(interrupted)["agent"], load_checkpoint(whole)["agent"], rtol=0, atol=0)


# ======================================== Networks and losses ========================================


def test_quantized_latent_dequantizes_to_within_half_a_bin():
    code, attributes = salient.QuantizedLatent(), 1.6 * torch.rand(500, 7) - 0.8
    error = (code.dequantize(stica.argmax_one_hot(code.compute_posterior(attributes))) - attributes).abs().amax(0)
    assert (error <= 0.125 / torch.tensor(code.CATEGORICAL_COUNTS) + 1e-5).all()


RED, PINK, BLUE, FAINT_GREEN = (1.0, 0, 0), (0.9, 0.1, 0.5), (0.1, 0.6, 0.9), (0, 1.8 * 0.06, 0)
THREE_SQUARES = [(10, 12, 3, PINK), (40, 44, 13, BLUE), (52, 10, 4, PINK)]  # x, y, half the side, colour
NEIGHBOURS = [(27, 23, 3, RED), (37, 23, 3, RED)]


@pytest.mark.parametrize(
    "settings, background, squares, expected",
    [
        ({}, 0.0, THREE_SQUARES, [(10, 12), (40, 44), (52, 10)]),
        ({}, 0.8, THREE_SQUARES, [(10, 12), (40, 44), (52, 10)]),
        ({}, 0.0, [(29, 25, 5, FAINT_GREEN)], []),
        (dict(saliency_threshold=1.0), 0.0, [(29, 25, 5, FAINT_GREEN)], [(29, 25)]),
        ({}, 0.0, NEIGHBOURS, [(32, 23)]),
        (dict(connected_starts=True), 0.0, NEIGHBOURS, [(27, 23), (37, 23)]),
    ],
)
def test_saliency_assigns_slots_to_objects(settings, background, squares, expected):
    agent, frames = make_agent(**dict(saliency_threshold=2.0) | settings), torch.full((1, 3, 64, 64), background)
    agent.whitening.fit(frames)
    for x, y, half, colour in squares:
        frames[0, :, y - half : y + half, x - half : x + half] = torch.tensor(colour)[:, None, None]
    attributes = agent.encoder.code.dequantize(stica.argmax_one_hot(agent.encoder(frames).logits))[0]
    centres = sorted((32 + 32 * attributes[attributes[:, 2] > -0.8, :2]).tolist())
    assert centres == [pytest.approx(centre, abs=1.9) for centre in expected]


def test_rotary_attention_depends_only_on_offsets():
    args, code = Args(relative_slots=True), salient.QuantizedLatent()
    attributes, (q, k, v) = torch.rand(1, 5, 7) - 0.5, torch.randn(3, 1, 2, 5, 12)

    def compute_attention(attributes):
        z = stica.argmax_one_hot(code.compute_posterior(attributes))
        apply_rotary = salient.make_rotary_embedding(args, code, z, (0, 0), 12)
        return apply_rotary((apply_rotary(q) @ apply_rotary(k).mT).softmax(-1) @ apply_rotary(v), -1)

    torch.testing.assert_close(compute_attention(attributes + 0.25), compute_attention(attributes), atol=1e-4, rtol=0)
    assert not torch.allclose(compute_attention(-attributes), compute_attention(attributes), atol=0.01)


def test_imagination_equals_one_pass_and_the_correction_is_not_an_input():
    agent, z = make_agent(relative_slots=True, carry_reward=True, paired_rollouts=False), make_random_latents(3, 3)
    context = make_batch(z.log(), last_reward=torch.randn(3, 3), action=torch.rand(3, 3, 2))
    rollout = stica.imagine(agent, context)
    z = torch.cat([z[:, :-1], rollout.z[:, :-1]], 1)
    actions = torch.cat([context.action[:, :-1], rollout.action.clamp(-1, 1)], 1)
    rewards = context.last_reward
    for length in range(3, z.shape[1] + 1):
        prediction, _ = agent.dynamics(rewards, z[:, :length], actions[:, :length], torch.zeros_like(rewards))
        rewards = torch.cat([rewards, prediction.reward[:, -1:]], 1)
    correction = (prediction.discount_logit.sigmoid() * prediction.correction)[:, 2:]
    assert correction.abs().max() > 0.01
    torch.testing.assert_close(rollout.reward, rewards[:, 3:] + correction)


@pytest.mark.parametrize("background_first", [False, True])
def test_background_first_fits_the_median_frame_in_the_first_warmup_update(background_first):
    agent = make_agent(background_first=background_first, autoencoder_lr=0.0, autoencoder_windows=1)
    learner = salient.Learner(agent)
    learner.replay = make_learner_with_replay(agent).replay
    learner.warm_up()
    error = agent.decoder(make_random_latents(1)).background - agent.whitening.median
    assert (error.abs().mean() < 0.02) == background_first
