"""The Python API: loading an agent, its three methods, and the registered environments."""

import math
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import make_agent, train_run
from gymnasium.utils.env_checker import check_env

import stica_ocvrl
import stica_safety_gym as stica

ROOT = Path(stica.__file__).parent
FRAMES = np.random.default_rng(0).integers(256, size=(35, 64, 64, 3), dtype=np.uint8)
SPACES = [gym.spaces.Discrete(3, start=4), gym.spaces.Box(np.float32([[0, -30]]), np.float32([[10, -10]]))]


@pytest.fixture(scope="module")
def goal_agent():
    return stica_ocvrl.load_agent(str(ROOT / "pretrained/ObjectGoal"))


def test_the_documented_example_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.S)
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_loaded_agent_solves_its_task_and_predicts_the_reward(goal_agent):
    env, final_rewards, other_rewards = gym.make("stica_ocvrl:ObjectGoal-v0"), [], []
    for seed in range(8):
        frames, actions, done = [env.reset(seed=seed)[0]], [], False
        while not done:
            actions.append(goal_agent.get_action(frames[-1]))
            frame, reward, terminated, truncated, _ = env.step(actions[-1])
            frames.append(frame)
            done = terminated or truncated
        assert reward == 1
        final_rewards.append(goal_agent.predict_trajectory(frames[:-1], actions)["rewards"][0])
        other_rewards.append(goal_agent.predict_trajectory(frames[0], actions[:1])["rewards"][0])
    assert 0.5 < np.mean(final_rewards) <= 1 and abs(np.median(other_rewards)) < 0.2


def test_inspect_frame_gives_the_scores_with_which_the_agent_acts(goal_agent):
    frame, seen = gym.make("stica_ocvrl:ObjectGoal-v0").reset(seed=0)[0], []
    with goal_agent.policy.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output.scores))):
        goal_agent.act(frame[None], torch.zeros(1, 4))
    inspected = goal_agent.inspect_frame(frame)
    torch.testing.assert_close((inspected["latents"], inspected["policy_scores"]), [x[0].numpy() for x in seen[0]])
    assert {name: array.shape for name, array in inspected.items()} == dict(
        slots=(6, 48),
        latents=(6, 16, 8),
        masks=(7, 64, 64),
        reconstruction=(64, 64, 3),
        policy_scores=(6,),
        value_scores=(6,),
    )
    np.testing.assert_allclose(inspected["masks"].sum(0), 1, atol=1e-5)
    assert inspected["masks"][-1][frame.max(-1) == 0].mean() > 0.9  # the background is last
    assert np.abs(inspected["reconstruction"] - frame.astype(int)).mean() < frame.mean() / 2


@pytest.mark.parametrize("space", SPACES, ids=["discrete", "box"])
def test_a_batch_gives_each_frames_result(space):
    agent = make_agent(space)
    actions, inspected = agent.get_action(FRAMES[::-1])[::-1], agent.inspect_frame(list(FRAMES))
    assert all(action in space for action in actions)
    np.testing.assert_allclose(agent.get_action(FRAMES[33]), actions[33], atol=1e-3)
    for name, array in agent.inspect_frame(FRAMES[33]).items():
        np.testing.assert_allclose(array, inspected[name][33], atol=1 if name == "reconstruction" else 1e-3)
    plans = np.array([[space.sample() for _ in range(5)] for _ in range(3)])
    batch = agent.predict_trajectory(FRAMES[:6].reshape(3, 2, 64, 64, 3), plans)
    single = agent.predict_trajectory(FRAMES[4:6], plans[2].tolist())
    assert single["frames"].shape == (4, 64, 64, 3) and single["frames"].dtype == np.uint8
    np.testing.assert_allclose(batch["frames"][2], single["frames"], atol=1)


def test_the_trajectory_follows_the_dynamics_from_the_environments_actions():
    agent = make_agent(SPACES[1], reward_scale=0.0)
    agent.reward_range[1] = 50
    z, zeros = agent.select_latent(agent.encode(torch.tensor(FRAMES[:1])))[None], torch.zeros(1, 1)
    first, memory = agent.dynamics(zeros + 0.8, z, torch.tensor([[[-1, 0.5]]]), zeros)
    second, _ = agent.dynamics(first.reward, first.logits.exp(), torch.tensor([[[1.0, -1]]]), zeros, memory)
    rewards = agent.predict_trajectory(FRAMES[0], [[[0, -15]], [[10, -99]]], rewards=40)["rewards"]
    assert rewards.tolist() == pytest.approx([50 * first.reward.item(), 50 * second.reward.item()], rel=1e-4)


@pytest.mark.parametrize(
    "scale, reward_range, transformed, expected",
    [
        (0.0, (0.1, 200), -0.5, -100),
        (20.0, (0.001, 1.5), math.tanh(20 * 0.02), 0.02),
        (20.0, (0.001, 1.5), 1.01, 1.5),
        (1.0, (2, 2), 0.3 * math.tanh(2), 0.6),  # a reward of 2, with probability 0.3
        (20.0, (math.inf, 0), 0.1, 0),
    ],
)
def test_predicted_rewards_are_in_the_environments_units(scale, reward_range, transformed, expected):
    agent = make_agent(reward_scale=scale)
    agent.reward_range[:] = torch.tensor(reward_range)
    assert agent.invert_reward(torch.tensor(transformed)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda agent: agent.get_action(FRAMES[0] / 255), "float64"),
        (lambda agent: agent.inspect_frame(FRAMES[0].transpose(2, 0, 1)), r"\(3, 64, 64\)"),
        (lambda agent: agent.get_action(FRAMES[:0]), r"\(0, 64, 64, 3\)"),
        (lambda agent: agent.predict_trajectory(FRAMES[:3], [4, 5]), "3 or more actions"),
        (lambda agent: agent.predict_trajectory(FRAMES[:2], [4, 5], [1]), r"rewards of shape \(2,\)"),
        (lambda agent: agent.predict_trajectory(FRAMES[0], [0]), "not all in Discrete"),
        (lambda agent: agent.predict_trajectory(FRAMES[0], np.eye(3)), r"not \(3, 3\)"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_agent(SPACES[0]))


@pytest.mark.usefixtures("working_directory")
def test_an_agent_loads_without_its_environment_or_a_change_of_the_random_state():
    run = train_run("--env-id", "own_tasks:Buttons", "--total-timesteps", "1")
    code = (
        f"import stica_ocvrl, sys; print(stica_ocvrl.load_agent({str(run)!r}).action_space, 'own_tasks' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "Discrete(3, start=4) False\n"
    state = torch.get_rng_state()
    stica_ocvrl.load_agent(run / "checkpoint.pt")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("env_id", [f"{s.__name__}:{name}-v0" for s in (stica, stica_ocvrl) for name in s.ENV_IDS])
def test_every_task_is_registered_renders_and_passes_gymnasiums_check(env_id):
    with gym.make(env_id, render_mode="rgb_array") as env:
        np.testing.assert_array_equal(env.reset(seed=0)[0], env.render())
        if re.search("Object|Property|PointButton1|CarGoal2", env_id):  # the Safety Gym tasks share their class
            check_env(env.unwrapped)
