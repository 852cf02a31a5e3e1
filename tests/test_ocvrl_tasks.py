"""Our OCVRL tasks against recordings of the originals."""

import math
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.spatial.distance import pdist

import stica_ocvrl as ocvrl

TRACES = Path(__file__).parent / "ocvrl_traces"


def load_traces(name):
    file = np.load(TRACES / f"object_{name}.npz")
    for k in range(file["num_episodes"]):
        yield {key.split("_", 1)[1]: file[key] for key in file if key.startswith(f"e{k}_")}


@pytest.fixture(scope="module")
def reaching():
    with ocvrl.make_env("ObjectReaching") as env:
        yield env


@pytest.mark.parametrize("name, worst, mean", [("goal", 0, 0), ("interaction", 32, 0.1)])
def test_2d_tasks_replay_the_originals(name, worst, mean):
    env = ocvrl.make_env(f"object{name}")
    for trace in load_traces(name):
        frames = [env.reset(options=trace | {"object_pos": trace["object_pos"][0]})[0]]
        for t, action in enumerate(trace["actions"]):
            frame, reward, terminated, truncated, info = env.step(action)
            frames.append(frame)
            np.testing.assert_allclose(env.agent, trace["agent_pos"][t + 1], rtol=0, atol=1e-9)
            np.testing.assert_allclose(env.objects, trace["object_pos"][t + 1], rtol=0, atol=1e-9)
            assert (reward, info["success"]) == (trace["rewards"][t], trace["success"][t])
            assert (terminated or truncated) == trace["done"][t]
        assert truncated == (trace["outcome"] == "timeout") != terminated
        error = np.abs(np.array(frames, int) - trace["frames"])
        assert error.max() <= worst and error.mean((1, 2, 3)).max() <= mean


def test_reaching_replays_the_original(reaching):
    contact_free = 0
    for trace in load_traces("reaching"):
        reaching.reset(options=trace)
        contact_free += not trace["contact"].any()
        for t, action in enumerate(trace["actions"][:100]):
            _, reward, terminated, truncated, _ = reaching.step(action)
            contacts = set(trace["contact"][: t + 1])
            if 4 not in contacts:  # our fingers pass through one another
                error = np.linalg.norm(reaching.data.body("tip1").xpos - trace["tip_pos"][t + 1])
                assert error < (0.01 if 1 in contacts else 1e-5)
            parked = [0, 1, 2, 6, 7, 8]
            np.testing.assert_allclose(reaching.data.qpos[parked], trace["joint_pos"][t + 1, parked], atol=0.2)
            if not trace["contact"].any():
                assert (reward, terminated) == (trace["success"][t], trace["done"][t])
                assert truncated == (t == 99)
    assert contact_free >= 3


def set_joint_angles(env, angles):
    env.data.qpos = angles
    env.mujoco.mj_forward(env.model, env.data)


def test_reaching_kinematics(reaching):
    file = np.load(TRACES / "object_reaching_kinematics.npz")
    for angles, tips in zip(file["joint_pos"], file["tip_pos"], strict=True):
        set_joint_angles(reaching, angles)
        np.testing.assert_allclose([reaching.data.body(f"tip{i}").xpos for i in range(3)], tips, rtol=0, atol=1e-6)


def test_reaching_frames(reaching):
    for trace in load_traces("reaching"):
        reaching.reset(options=trace)
        for step, frame in zip(trace["frame_steps"], trace["frames"], strict=True):
            set_joint_angles(reaching, trace["joint_pos"][step])
            error = np.abs(reaching.observe().astype(int) - frame)
            assert error.mean() <= 8 and error[24:].mean() <= 4.5


@pytest.mark.parametrize(
    "env_id, episodes, their_episodes, their_success, their_length",
    [
        ("ObjectGoal", 2000, 10_000, 0.240, 25.4),
        ("ObjectInteraction", 1000, 4000, 0.014, 98.2),
        ("PropertyComparison", 1000, 2000, 0.238, None),
        ("ObjectReaching", 300, 1000, 0.238, 13.9),
    ],
)
def test_random_policy_scores_as_on_the_originals(env_id, episodes, their_episodes, their_success, their_length):
    with ocvrl.make_env(env_id) as env:
        env.observe = lambda: None
        env.action_space.seed(0)
        outcomes = []
        for seed in range(episodes):
            env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            outcomes.append((reward, env.steps))
    errors = np.std(outcomes, 0) * math.sqrt(1 / episodes + 1 / their_episodes)
    success, length = np.mean(outcomes, 0)
    assert abs(success - their_success) < 3 * errors[0]
    assert their_length is None or abs(length - their_length) < 3 * errors[1]


def draw_layouts(env_id, count, **variation):
    env = ocvrl.TASKS[env_id](**variation)
    env.reset(seed=0)
    return [env.draw_layout() for _ in range(count)]


@pytest.mark.parametrize("env_id, split_share", [("ObjectComparison", 0), ("PropertyComparison", 1 / 6)])
def test_only_the_target_has_a_unique_property(env_id, split_share):
    layouts, split_count, odd_colour_count = draw_layouts(env_id, 1200), 0, 0
    for layout in layouts:
        counts = np.array([(layout[name][:, None] == layout[name]).sum(1) for name in ("colors", "shapes")])
        ((odd_property, index),) = np.argwhere(counts == 1)
        assert index == layout["target"]
        split_count, odd_colour_count = split_count + (counts == 2).any(), odd_colour_count + (odd_property == 0)
    assert (split_count / 1200, odd_colour_count / 1200) == pytest.approx((split_share, 0.5), abs=0.04)


@pytest.mark.parametrize("env_id, count", [("ObjectGoal", 7), ("ObjectInteraction", 5), ("PropertyComparison", 6)])
def test_a_variant_has_its_objects_apart_and_its_unseen_colour(env_id, count):
    layouts = draw_layouts(env_id, 10, num_objects=count, colors=["blue", "pink"])
    for layout in layouts:
        assert pdist([*layout["object_pos"], (0.5, 0.5)]).min() >= 0.23 and len(layout["colors"]) == count
    frames = np.stack([ocvrl.TASKS[env_id]().reset(options=layout)[0] for layout in layouts])
    assert (frames == (255, 192, 203)).all(-1).any() and not (frames == (0, 128, 0)).all(-1).any()


@pytest.mark.parametrize("env_id", ["ObjectGoal", "ObjectInteraction"])
def test_a_partly_redrawn_frame_equals_a_whole_one(env_id):
    env, generator = ocvrl.TASKS[env_id](shapes=ocvrl.SHAPE_NAMES), np.random.default_rng(0)
    for step in range(150):
        frame = env.step(generator.integers(4))[0] if step % 15 else env.reset(seed=step)[0]
        canvas = Image.new("RGB", (640, 640))
        for colour, shape, position in env.sprites():
            vertices = 640 * (0.15 * env.OUTLINES[shape] + position)
            ImageDraw.Draw(canvas).polygon(vertices.ravel().tolist(), tuple(ocvrl.COLOURS[colour]))
        np.testing.assert_array_equal(frame[::-1], canvas.resize((64, 64), Image.Resampling.LANCZOS))


def test_every_outline_has_area_1():
    for outline in ocvrl.ObjectGoal.OUTLINES:
        assert cv2.contourArea(np.float32(outline)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "env_id, variation, message",
    [
        ("ObjectGoal", dict(num_objects=8), "from 1 to 7"),
        ("ObjectGoal", dict(colours=["red"]), "takes num_objects, colors, shapes"),
        ("ObjectGoal", dict(colors="red"), "list of names"),
        ("ObjectInteraction", dict(colors=["blue"]), "other than the target"),
        ("ObjectComparison", dict(shapes=["star", "star"]), "two shapes"),
    ],
)
def test_an_impossible_variant_is_refused(env_id, variation, message):
    with pytest.raises(ocvrl.UserError, match=message):
        ocvrl.TASKS[env_id](**variation)


def test_2d_tasks_need_no_mujoco():
    code = """
import sys
sys.modules["mujoco"] = None
import stica_ocvrl
for name in ("ObjectGoal", "ObjectInteraction"):
    env = stica_ocvrl.make_env(name)
    env.reset()
    assert env.step(0)[0].any()
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(ocvrl.__file__).parent, check=True)
