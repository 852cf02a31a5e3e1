"""Environments such as a user might bring: python stica_ocvrl.py --env-id tests.own_tasks:Fetch-v0"""

import cv2
import gymnasium as gym
import numpy as np


class Fetch(gym.Env):
    """Steer a white disc to the orange one, and miss the purple one. Colours, size and action bounds are not ours."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, observes="state", actions=None):
        self.render_mode, self.observes = render_mode, observes
        self.action_space = actions or gym.spaces.Box(np.float32([0, -30]), np.float32([10, -10]))
        self.observation_space = dict(
            state=gym.spaces.Box(0, 1, (3, 2)),
            bytes=gym.spaces.Box(0, 255, (90, 120, 3), np.uint8),
            floats=gym.spaces.Box(0, 1, (3, 90, 120)),
        )[observes]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.discs = np.zeros((3, 2))
        while np.linalg.norm(self.discs - np.roll(self.discs, 1, 0), axis=1).min() < 0.3:
            self.discs = self.np_random.uniform(0.1, 0.9, (3, 2))
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.discs[0] = np.clip(self.discs[0] + 0.05 * (action - np.array([5, -20])) / [5, 10], 0.05, 0.95)
        won, lost = np.linalg.norm(self.discs[1:] - self.discs[0], axis=1) < 0.14
        return self.observe(), 5.0 * won - 0.01, won or lost, False, {"is_success": won}

    def observe(self):
        if self.observes == "state":
            return np.float32(self.discs)
        return self.render() if self.observes == "bytes" else np.float32(self.render().transpose(2, 0, 1) / 255)

    def render(self):
        image = np.full((90, 120, 3), (70, 130, 140), np.uint8)
        for disc, colour in zip(self.discs, [(255, 255, 255), (250, 140, 20), (120, 20, 160)], strict=True):
            cv2.circle(image, np.int32(disc * (120, 90)).tolist(), 7, colour, -1)
        return image


class Blind(Fetch):
    metadata = {"render_modes": []}


gym.register("Fetch-v0", Fetch, max_episode_steps=50)
gym.register("shelf/Bytes-v1", Blind, max_episode_steps=50, kwargs=dict(observes="bytes"))
gym.register("Floats-v0", Blind, kwargs=dict(observes="floats"))
gym.register("Blind-v0", Blind)
gym.register("Buttons-v0", Fetch, max_episode_steps=9, kwargs=dict(actions=gym.spaces.Discrete(3, start=4)))
gym.register("Unbounded-v0", Fetch, kwargs=dict(actions=gym.spaces.Box(-np.inf, 1, (2,))))
gym.register("Switches-v0", Fetch, kwargs=dict(actions=gym.spaces.MultiBinary(2)))
gym.register("Uninstalled-v0", "not_installed:Env")
