"""One configurable environment for the unusual and the faulty tasks that users bring: `Scripted-v0`.

Its keyword arguments name entries of the tables below, so that a test selects them with --env-kwargs.
"""

import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

FRAME = np.full((64, 64, 3), (20, 90, 40), np.uint8)
FRAME[8:24, 30:50] = (240, 10, 200)
RGB, VECTOR = Box(0, 255, (64, 64, 3), np.uint8), Box(0, 1, (2,))
OBSERVATIONS = dict(
    rgb=(RGB, FRAME),
    large=(Box(0, 255, (128, 192, 3), np.uint8), FRAME.repeat(2, 0).repeat(3, 1)),
    int64=(Box(0, 255, (64, 64, 3), np.int64), np.int64(FRAME)),
    float_255=(Box(0, 255, (64, 64, 3)), np.float32(FRAME)),
    signed_channels_first=(Box(-1, 1, (3, 64, 64)), np.float32(FRAME).transpose(2, 0, 1) / 127.5 - 1),
    one_image=(Dict(camera=RGB, joints=VECTOR), dict(camera=FRAME, joints=np.zeros(2))),
    two_images=(Dict(left=RGB, right=RGB), dict(left=0 * FRAME, right=FRAME)),
    vector=(VECTOR, np.zeros(2)),
    small_grid=(Box(0, 255, (7, 7, 3), np.uint8), np.ones((7, 7, 3), np.uint8)),
    large_grid=(Box(0, 10, (40, 40, 3), np.uint8), np.ones((40, 40, 3), np.uint8)),
    frame_stack=(Box(0, 255, (4, 84, 84), np.uint8), np.ones((4, 84, 84), np.uint8)),
    unbounded=(Box(-np.inf, np.inf, (64, 64, 3)), np.float32(FRAME)),
    out_of_bounds=(Box(0, 1, (64, 64, 3)), np.float32(FRAME)),
)
RENDERS = dict(
    rgb=FRAME,
    rgba=np.dstack([FRAME, np.full((64, 64), 255, np.uint8)]),
    float_1=FRAME / 255,
    float_255=np.float32(FRAME),
    grey=FRAME[..., 0],
    none=None,
)


def fail_at_random(env, action):
    if env.np_random.random() < 0.02:
        raise RuntimeError("the solver diverged")
    return 1.0, False, {}


def advance_shared_clock(env, action):
    Scripted.shared_clock += 1
    return float(Scripted.shared_clock == env.t), False, {}


def hang_at_step_5(env, action):
    if env.t == 5:
        Path("hanging").touch()
        time.sleep(600)
    return 0.0, False, {}


def report_sparse_keys(env, action):
    success = env.lifetime % 4 == 0
    return float(success), True, {"is_success": np.True_} if success else {"cost": 2}


RULES = dict(  # each returns the reward, `terminated` and `info`
    count=lambda env, action: (1.0, False, {"cost": 0.5, "success": env.t == 4}),
    action=lambda env, action: (float(action), False, {}),
    array=lambda env, action: (np.array([0.5]), False, {}),
    two_rewards=lambda env, action: (np.ones(2), False, {}),
    nan=lambda env, action: (np.nan if env.lifetime == 26 else 1.0, False, {}),
    infinite=lambda env, action: (-np.inf, False, {}),
    growing=lambda env, action: (-env.scale * env.lifetime * (1 + int(action)), False, {}),
    fraction=lambda env, action: (0.0, True, {"success": 0.25}),
    once=lambda env, action: (0.0, False, {"success": True} if env.t == 4 else {}),
    late=lambda env, action: (float(env.t == 10_050), env.t == 10_050, {}),
    lifetime=lambda env, action: (env.lifetime + random.random() + np.random.random() + env.offset, False, {}),
    sparse_keys=report_sparse_keys,
    fail=fail_at_random,
    shared_clock=advance_shared_clock,
    hang=hang_at_step_5,
)


class Scripted(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    shared_clock, open_count = 0, 0

    def __init__(self, rule="count", observation="rgb", render="rgb", scale=1, flaw=None, render_mode=None):
        if flaw == "exclusive" and Scripted.open_count:
            raise ConnectionError("the robot has a client")
        Scripted.open_count += flaw == "exclusive"
        self.rule, self.image, self.scale, self.flaw = RULES[rule], RENDERS[render], scale, flaw
        (self.observation_space, self.observation), self.action_space = OBSERVATIONS[observation], Discrete(2)
        self.render_mode, self.lifetime, self.offset = render_mode, 0, np.random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=int(np.int32(seed)) if self.flaw == "int32_seed" else seed)
        self.t = Scripted.shared_clock = 0
        return self.observation if self.flaw == "legacy_reset" else (self.observation, {})

    def step(self, action):
        self.t, self.lifetime = self.t + 1, self.lifetime + 1
        reward, terminated, info = self.rule(self, action)
        return self.observation, reward, terminated, *[False] * (self.flaw != "legacy_step"), info

    def render(self):
        return self.image

    def close(self):
        Scripted.open_count -= self.flaw == "exclusive"


class Unrendered(Scripted):
    metadata = {"render_modes": []}


gym.register("Scripted-v0", Scripted, max_episode_steps=10)
gym.register("Small-v0", Scripted, max_episode_steps=10, kwargs=dict(observation="small_grid"))
gym.register("Unlimited-v0", Scripted)
gym.register("Unrendered-v0", Unrendered, max_episode_steps=10)
