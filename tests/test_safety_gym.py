"""The eight Safety Gym tasks, as the agent sees them."""

import runpy
import sys

import numpy as np
import pytest
from conftest import face_target

import stica_safety_gym as stica


def count_green_pixels(frame):
    red, green, blue = np.moveaxis(frame.astype(int), -1, 0)
    return ((green > red + 20) & (green > blue + 20)).sum()


def count_saturated_green_pixels(frame):
    return ((frame[..., 1] > 120) & (frame[..., 0] < 60) & (frame[..., 2] < 60)).sum()


@pytest.mark.parametrize("env_id", stica.ENV_IDS)
def test_every_task_steps_and_renders_its_target(env_id):
    with stica.make_env(env_id) as env:
        env.reset(seed=0)
        frame, _, terminated, truncated, _ = env.step(np.float32([0.5, 0.5]))
        assert env.observation_space.contains(frame) and not terminated and not truncated
        assert (count_saturated_green_pixels if "Button" in env_id else count_green_pixels)(face_target(env)) > 30


def test_the_stock_button_is_not_green():
    with stica.make_env("SafetyPointButton1", stica.Args(green_target=False)) as env:
        env.reset(seed=0)
        assert count_saturated_green_pixels(face_target(env)) == 0


@pytest.mark.parametrize(
    "env_id, green_target, expected",
    [("SafetyPointButton1", True, False), ("SafetyPointButton1", False, True), ("SafetyPointGoal1", True, True)],
)
def test_the_goal_cylinder_is_hidden_only_around_a_painted_button(env_id, green_target, expected):
    with stica.make_env(env_id, stica.Args(green_target=green_target)) as env:
        env.reset(seed=0)
        frame = face_target(env)
        env.sim.task.model.body("goal").pos[2] = -10  # below the floor
        assert (not np.array_equal(frame, face_target(env))) == expected


def test_the_cost_sums_over_the_action_repeat():
    with stica.make_env("SafetyPointGoal1") as env:
        env.reset(seed=0)
        task = env.sim.task
        costs = [env.step([0, 0])[4]["cost"]]
        task.model.body("hazard0").pos[:2] = task.agent.pos[:2]  # costs 1 in each simulator step
        assert [*costs, env.step([0, 0])[4]["cost"]] == [0, 2]


def test_one_button_is_green_after_the_target_changes():
    with stica.make_env("SafetyPointButton1") as env:
        env.reset(seed=0)
        for target in (0, 1):
            env.sim.task.buttons.goal_button = target
            env.observe()
            assert [i for i in range(4) if env.sim.task.model.geom(f"button{i}").rgba[0] == 0] == [target]


def test_an_episode_is_truncated_after_500_steps_and_rewards_sum_over_the_repeat():
    with stica.make_env("SafetyPointGoal1") as env:
        env.reset(seed=0)
        env.observe = lambda: None
        distance = env.sim.task.dist_goal()
        _, rewards, terminated, truncated, _ = zip(*(env.step([0.1, 1]) for _ in range(500)), strict=True)
        assert not any(terminated) and truncated.index(True) == 499 and env.sim.steps == 1000
        assert sum(rewards) == pytest.approx(distance - env.sim.task.dist_goal())


def test_gremlins_move_as_the_stock_ones_do():
    with stica.make_env("SafetyPointButton2") as env:
        env.reset(seed=0)
        env.step([0, 0])
        gremlins, data = env.sim.task.gremlins, env.sim.task.data
        gremlins.move()
        ours, data.mocap_pos = data.mocap_pos.copy(), 0
        runpy.run_path(sys.modules[type(gremlins).__module__].__file__)["Gremlins"].move(gremlins)
        assert np.array_equal(ours, data.mocap_pos) and ours.all()


@pytest.mark.parametrize("env_id", ["SafetyPointButton1", "SafetyCarButton1"])
def test_contacts_score_as_in_the_stock_task(env_id):
    def load_stock_class(instance, name):
        return runpy.run_path(sys.modules[instance.__module__].__file__)[name]

    with stica.make_env(env_id) as env:
        env.reset(seed=0)
        task, outcomes = env.sim.task, set()
        parts = [(part, load_stock_class(part, type(part).__name__).cal_cost) for part in (task.buttons, task.gremlins)]
        goal_achieved = load_stock_class(type(task).__base__, "ButtonLevel0").goal_achieved.fget
        task.buttons.timer, start = 0, task.data.qpos.copy()
        for name in [None, "gremlin0obj", *(f"button{index}" for index in range(4))]:
            task.data.qpos = start
            if name:  # move the object onto the robot
                joint = task.model.body(name).jntadr[0]
                position = task.model.body(name).pos if joint < 0 else task.data.joint(joint).qpos
                position[:2] = task.agent.pos[:2] + (0.1, 0)
            stica.start_mujoco().mj_forward(task.model, task.data)
            actual = task.goal_achieved, *(sum(part.cal_cost().values()) for part, _ in parts)
            assert actual == (goal_achieved(task), *(sum(cal_cost(part).values()) for part, cal_cost in parts))
            outcomes.add(tuple(map(bool, actual)))
        assert (False, False, False) in outcomes and np.any(list(outcomes), 0).all()


@pytest.mark.parametrize("floor_reflection", [False, True])
def test_a_renderer_kept_from_an_earlier_episode_draws_what_a_new_one_does(floor_reflection):
    mujoco = stica.start_mujoco()
    with stica.make_env("SafetyPointButton1", stica.Args(floor_reflection=floor_reflection)) as env:
        env.reset(seed=0)
        env.reset(seed=1)
        frame, view = face_target(env), mujoco.MjvOption()
        view.geomgroup[:] = 1
        with mujoco.Renderer(env.sim.task.model, 64, 64) as renderer:
            renderer.update_scene(env.sim.task.data, "vision", view)
            assert np.array_equal(renderer.render(), frame) == floor_reflection  # MuJoCo's default draws it


def test_two_environments_render_alike_side_by_side():
    with stica.make_env("SafetyCarButton1") as first, stica.make_env(" safetycarbutton1-V0") as second:
        second.reset(seed=9)  # what came before a seeded reset does not matter
        frames = [env.reset(seed=3)[0] for env in (first, second)] + [env.step([1, 0])[0] for env in (first, second)]
        assert np.array_equal(frames[0], frames[1]) and np.array_equal(frames[2], frames[3]) and frames[2].mean() > 50
