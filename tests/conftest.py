import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import stica_ocvrl
import stica_safety_gym as stica

torch.set_num_threads(1)

BOX, DISCRETE = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(4)
# Tests state the settings that they depend on, so that tuning a default of the `small` preset fails none of them.
NO_DEPARTURES = dict(
    invariant_slots=False,
    background_first=False,
    whitened_loss=False,
    mask_coef=0.0,
    merge_threshold=0.0,
    soft_latents=False,
    noiseless_dynamics=False,
    rotary_slots=False,
    outlier_scale=0.0,
    two_hot_reward=False,
    ending_share=0.0,
    noise_correlation=0.0,
    paired_rollouts=False,
    value_correction=False,
    habit_coef=0.0,
    reward_scale=1.0,
)
SAFETY_GYM_DEPARTURES = NO_DEPARTURES | dict(
    invariant_slots=True,
    whitened_loss=True,
    mask_coef=1.0,
    soft_latents=True,
    noise_correlation=0.9,
    paired_rollouts=True,
    value_correction=True,
    habit_coef=0.1,
    reward_scale=20.0,
)
OCVRL_DEPARTURES = SAFETY_GYM_DEPARTURES | dict(two_hot_reward=True, ending_share=0.25, value_correction=False)
OCVRL_DEPARTURES |= dict(noiseless_dynamics=True, rotary_slots=True, outlier_scale=2.0, merge_threshold=0.3)
BASE_SETTINGS = SAFETY_GYM_DEPARTURES | dict(
    num_envs=1,
    num_slots=5,
    history_length=4,
    batch_size=4,
    autoencoder_windows=2,
    autoencoder_frames=1,
    imagination_batch=4,
    imagination_horizon=4,
    imagination_context=2,
    buffer_size=200,
)
# A whole run in a few seconds: 30 random steps, the warm-up, then 50 steps of learning.
TINY = (
    "--total-timesteps 80 --num-envs 2 --learning-starts 30 --warmup-updates 2 --dynamics-warmup-updates 2 "
    "--updates-per-step 0.1 --reencode-frames 8 --no-background-first "
    "--batch-size 4 --autoencoder-windows 2 --imagination-batch 4 --imagination-horizon 2 "
    "--eval-episodes 1 --eval-every 40 --checkpoint-every 10 --no-cuda"
)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")


def train_run(*flags, script=stica_ocvrl):
    before = set(Path().glob("runs/*__*"))
    script.main([*TINY.split(), *flags])
    (run,) = set(Path().glob("runs/*__*")) - before
    return run.resolve()


def read_result(run):
    return json.loads((run / "result.json").read_text())


def make_agent(space=BOX, **settings):
    torch.manual_seed(0)
    agent = stica.Agent(stica.Args(**BASE_SETTINGS | settings), space)
    for network in (agent.policy, agent.value):  # their heads start near zero, which would hide differences
        torch.nn.init.normal_(network.head.weight)
    return agent


def make_learner_with_replay(agent):
    """The replay holds 20 steps of two moving squares, in two episodes. The first terminates."""
    learner = stica.Learner(agent)
    for step in range(20):
        obs = np.zeros((64, 64, 3), np.uint8)
        obs[step : step + 9, 20:29] = (255, 10 * step, 0)
        obs[40:50, step : step + 9] = (0, 0, 255)
        learner.replay.add(obs, 0, 0.1, agent.sample_random_action(), math.sin(step), step == 9, step // 10)
    agent.whitening.fit(agent.preprocess_obs(learner.replay.obs[:20]))
    learner.replay.reencode(agent)
    return learner


def update_actor_critic(learner):
    rollout = learner.start_imagination()()
    learner.step_optimizers(learner.compute_gradients(stica.compute_actor_critic_loss, rollout))


def make_random_latents(*shape):
    """One-hot latents (*shape, 5, 16, 8)."""
    return stica.argmax_one_hot(torch.randn(*shape, 5, 16, 8))


def assert_acts_as_recorded(directory):
    from tools import export

    recorded = dict(np.load(directory / "recorded.npz"))
    actual = export.compute_responses(export.open_agent(directory)[0], recorded.pop("frames"), recorded.pop("z"))
    assert actual.keys() == recorded.keys()
    for name, expected in recorded.items():
        np.testing.assert_allclose(actual[name], expected, atol=2e-3, err_msg=name)


def face_target(env):
    """Move Safety Gym's target to just ahead of the camera."""
    import mujoco

    task = env.sim.task
    camera = task.data.camera("vision")
    ahead = -camera.xmat.reshape(3, 3)[:2, 2]
    for name in ["goal", f"button{task.buttons.goal_button}"] if hasattr(task, "buttons") else ["goal"]:
        task.model.body(name).pos[:2] = camera.xpos[:2] + 0.6 * ahead / np.linalg.norm(ahead)
    mujoco.mj_forward(task.model, task.data)
    return env.observe()


@pytest.fixture(params=[{}, OCVRL_DEPARTURES, NO_DEPARTURES], ids=["safety gym", "ocvrl", "no departures"])
def agent(request):
    return make_agent(**request.param)
