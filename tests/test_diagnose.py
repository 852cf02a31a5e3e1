from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import TINY, face_target, make_agent, make_random_latents

import stica_ocvrl
import stica_safety_gym
from tools import diagnose, truth


def test_adjusted_rand_index_by_hand():
    labels = np.array([0, 0, 1, 1])
    assert diagnose.compute_adjusted_rand_index(labels, np.array([3, 3, 0, 0])) == 1
    assert diagnose.compute_adjusted_rand_index(labels, np.array([0, 0, 0, 0])) == 0
    expected = (1 - 1 / 3) / (1.5 - 1 / 3)
    assert diagnose.compute_adjusted_rand_index(labels, np.array([0, 0, 1, 2])) == pytest.approx(expected)


def test_pixels_assigned_to_the_background_lower_only_the_stricter_ari():
    labels, masks = np.full((64, 64), truth.BACKGROUND), np.zeros((2, 64, 64))
    labels[:10, :10], labels[20:30, :10] = 0, 1
    masks[0, :10, :10] = masks[1, 20:30, :10] = 1
    masks[:, :, 9] = 0.3 * masks[:, :, 9]
    with_background, among_slots = diagnose.compute_foreground_ari(labels, masks)
    assert among_slots == 1 and 0.8 < with_background < 0.85


def test_the_attention_and_the_masks_each_have_their_own_ari():
    agent, labels, attention = make_agent(), np.full((64, 64), truth.BACKGROUND), torch.zeros(1, 2, 16, 16)
    labels[4:12, 44:52], labels[24:32, 44:52] = 0, 1
    attention[0, 0, :4, 10:14] = attention[0, 1, 5:9, 10:14] = 1
    agent.encoder.forward = lambda images: (torch.zeros(1, 2, 16, 8), attention.flatten(2), None)
    agent.decoder.forward = lambda z: SimpleNamespace(masks=torch.full((1, 2, 1, 64, 64), 0.5))
    samples, frame = defaultdict(list), diagnose.LabelledFrame(np.zeros((64, 64, 3), np.uint8), labels, None, {})
    diagnose.measure_segmentation(agent, [frame], samples)
    assert samples["foreground_ari_attention"] == [1] and samples["foreground_ari_masks"] == [0]


@pytest.mark.parametrize("env_id, agent_channel", [("ObjectGoal", 0), ("ObjectInteraction", 0), ("ObjectReaching", 1)])
def test_ocvrl_labels_kinds_and_background_match_the_frame(env_id, agent_channel):
    with stica_ocvrl.make_env(env_id) as env:
        frame, _ = env.reset(seed=0)
        labels, background = truth.render_labels(env), truth.render_background(env)
        target, agent = frame[labels == truth.TARGET].mean(0), frame[labels == truth.AGENT].mean(0)
        assert target[2] > 3 * target[:2].max() and agent[agent_channel] > 0.7 * agent.sum()
        assert truth.get_object_kinds(env)[truth.TARGET] == ["blue", "cube" if "Reaching" in env_id else "square"]
        changed, foreground = np.abs(frame.astype(int) - background).max(-1) > 20, labels != truth.BACKGROUND
        assert changed[foreground].mean() > 0.9 and changed[~diagnose.dilate_mask(foreground)].mean() < 0.01
        assert np.array_equal(env.observe(), frame)


@pytest.mark.parametrize(
    "env_id, kinds",
    [
        ("SafetyPointButton2", {"target", "other_buttons", "hazards", "gremlins"}),
        ("SafetyCarGoal1", {"target", "hazards", "vases"}),
    ],
)
def test_safety_gym_target_label_is_where_the_frame_is_greener_than_the_background(env_id, kinds):
    with stica_safety_gym.make_env(env_id) as env:
        env.reset(seed=0)
        frame = face_target(env)
        labels, difference = truth.render_labels(env), frame.astype(int) - truth.render_background(env)
        greener = difference[..., 1] - difference[..., 0] > (60 if "Button" in env_id else 30)
        target = labels == truth.TARGET
        assert (target & greener).sum() > 0.75 * (target | greener).sum() > 30
        assert (labels == truth.BACKGROUND).mean() > 0.2
        assert kinds <= {kind for (kind,) in truth.get_object_kinds(env).values()}
        assert np.array_equal(env.observe(), frame)


def test_an_objects_slot_lies_on_it_and_draws_enough_of_it():
    object_mask, masks = np.zeros((64, 64), bool), np.zeros((3, 64, 64))
    object_mask[10:14, 10:14] = True
    masks[0], masks[1, 10, 10] = 0.5, 1  # one slot covers the frame, and one draws a single pixel
    assert diagnose.find_object_slot(object_mask, masks) is None
    masks[2, 12:16, 12:16] = 1  # displaced by 2 pixels
    assert diagnose.find_object_slot(object_mask, masks) == 2


@pytest.mark.parametrize(
    "colour, expected",
    [((0, 200, 0), True), ((40, 160, 40), True), ((70, 130, 70), False), ((200, 100, 0), False), ((0, 60, 0), False)],
    ids=["exact", "faint", "too faint", "another hue", "darker background"],
)
def test_an_object_is_recalled_only_in_its_own_colour_whatever_its_neighbour(colour, expected):
    background, labels = np.full((64, 64, 3), 100, np.uint8), np.full((64, 64), truth.BACKGROUND)
    background_with_neighbour = background.copy()
    background_with_neighbour[8:10, 8:14], labels[8:10, 8:14] = (0, 200, 0), truth.OTHERS
    obs, reconstruction = background_with_neighbour.copy(), background_with_neighbour.copy()
    obs[10:12, 10:12], labels[10:12, 10:12], reconstruction[11:13, 11:13] = (0, 200, 0), truth.TARGET, colour
    frame = diagnose.LabelledFrame(obs, labels, background, {})
    assert diagnose.is_recalled(frame, truth.TARGET, reconstruction) is expected


def test_the_causality_auc_counts_a_tie_as_half_and_omits_a_role_without_samples():
    scores = dict(policy_causality_target=[0.9, 0.5], policy_causality_others=[0.1, 0.5, 0.7])
    scores |= dict(policy_causality_empty=[1.0], value_causality_target=[0.3])
    aucs = diagnose.compute_causality_aucs(defaultdict(list, scores))
    assert aucs == dict(policy_auc_others=pytest.approx(4.5 / 6), policy_auc_empty=0)


def test_each_causality_score_is_filed_under_what_its_slot_draws():
    agent, labels, masks = make_agent(), np.full((64, 64), truth.BACKGROUND), torch.zeros(1, 4, 1, 64, 64)
    labels[:4, :4], labels[20:24, :4] = truth.TARGET, truth.OTHERS
    masks[0, 0, 0, 20:24, :4] = masks[0, 2, 0, :4, :4] = masks[0, 3, 0, 50:, 50:] = 1  # the last slot has no object
    agent.decoder.forward = lambda z: SimpleNamespace(frame=torch.zeros(1, 3, 64, 64), masks=masks)
    agent.policy.forward = agent.value.forward = lambda z: SimpleNamespace(scores=torch.tensor([[1, 2, 3, 4]]) / 4)
    samples, black = defaultdict(list), np.zeros((64, 64, 3), np.uint8)
    diagnose.measure_objects(agent, None, [diagnose.LabelledFrame(black, labels, black, defaultdict(list))], samples)
    assert [samples[f"policy_causality_{role}"] for role in ("others", "empty", "target")] == [[0.25], [0.5], [0.75]]


def test_the_untrained_agent_shares_the_whitening_and_no_weights():
    agent = make_agent()
    agent.whitening.fit(torch.rand(4, 3, 64, 64))
    untrained = diagnose.make_untrained_agent(stica_safety_gym.STICA, agent)
    torch.testing.assert_close(untrained.whitening.state_dict(), agent.whitening.state_dict())
    assert not torch.equal(untrained.encoder.initial_slots, agent.encoder.initial_slots)


def test_the_salient_variants_fixed_rule_finds_objects_without_training():
    figures = diagnose.diagnose(Path(__file__).parents[1] / "pretrained/salient/ObjectGoal", steps=1)
    assert figures["foreground_ari_attention_among_slots_untrained"] > 0.9
    assert figures["foreground_ari_masks_among_slots"] > 0.9 and figures["recall_agent"] > 0.9


def train_run(script, *flags):
    script.main([*TINY.split(), "--total-timesteps", "31", *flags])
    (run,) = Path().glob("runs/*__*")
    return run


def test_a_safety_gym_run_reports_recall_by_the_targets_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_run(stica_safety_gym, "--action-repeat", "20")  # short episodes
    counts = diagnose.diagnose(run, steps=50)["sample_counts"]
    by_size = [count for name, count in counts.items() if name.startswith("recall_target_of_")]
    assert 0 < sum(by_size) == counts["recall_target"] < 50  # the target is often out of view


def test_an_object_goal_run_reports_each_kind_and_both_autoencoders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figures = diagnose.diagnose(train_run(stica_ocvrl, "--seed", "7", "--exp-name", "trial"), steps=50)
    assert figures["args"] == dict(env_id="ObjectGoal", exp_name="trial", seed=7)
    counts = figures["sample_counts"]
    for kinds in (truth.COLOUR_NAMES, truth.SHAPE_NAMES):
        assert sum(counts.get(f"recall_{kind}", 0) for kind in kinds) == 4 * counts["recall_agent"]
    assert {"foreground_ari_attention", "foreground_ari_masks_untrained", "reward_correlation"} <= figures.keys()


def test_a_comparison_task_with_repeated_actions_and_unseen_attributes_has_true_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_run(stica_ocvrl, "--env-id", "PropertyComparison", "--action-repeat", "2")
    kwargs = '{"num_objects": 5, "colors": ["pink", "cyan"], "shapes": ["cross", "star5"]}'
    counts = diagnose.diagnose(run, steps=10, env_id="ObjectComparison", env_kwargs=kwargs)["sample_counts"]
    for kinds in (("pink", "cyan"), ("cross", "star5")):
        assert sum(counts.get(f"recall_{kind}", 0) for kind in kinds) == 5 * counts["recall_agent"]


ENDLESS_TASK = """
import gymnasium as gym
from own_tasks import Fetch

class Endless(Fetch):
    def step(self, action):
        return super().step(action)[0], float(action[0]), False, False, {}

gym.register("Endless-v0", Endless)
"""


def test_a_users_task_is_imported_only_when_typed_and_its_endless_episodes_are_cut(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("endless_task.py").write_text(ENDLESS_TASK)
    monkeypatch.setattr(stica_ocvrl, "DEFAULT_TIME_LIMIT", 5)  # during training alone
    run = train_run(stica_ocvrl, "--env-id", "endless_task:Endless-v0", "--num-slots", "9", "--random-hold", "20")
    monkeypatch.setattr(stica_ocvrl, "DEFAULT_TIME_LIMIT", 1_000)
    with pytest.raises(stica_ocvrl.UserError, match="add: --env-id endless_task:Endless-v0"):
        diagnose.diagnose(run)
    figures = diagnose.diagnose(run, steps=41, episode_steps=40, env_id="endless_task:Endless-v0")
    assert (figures["episodes"], figures["cut_episodes"], figures["sample_counts"]) == (2, 2, {})
    assert figures["reward_correlation_copied"] > 0.3  # the noise and the random actions persist, and set the reward
    assert figures["reward_correlation"] is not None and "next_latent_accuracy_predicted" in figures


def test_dynamics_accuracy_compares_each_step_with_the_next_across_chunks():
    agent, step_count = make_agent(), 2 * diagnose.CHUNK_SIZE + 1
    z, zeros = make_random_latents(step_count + 1), torch.zeros(step_count)
    following = iter(z[None, 1:].flip(2).split(diagnose.CHUNK_SIZE, 1))  # the next latents, with the slots reversed
    agent.dynamics.forward = lambda reward, *_: ((next(following), reward, reward), None)
    episode, samples = diagnose.TransitionBatch(z[:-1], zeros, zeros, zeros, zeros.bool(), zeros), defaultdict(list)
    diagnose.measure_dynamics(agent, episode, samples)
    assert samples["next_latent_accuracy_predicted"] == [1] * (step_count - 1)
    assert max(samples["next_latent_accuracy_copied"]) < 0.5
