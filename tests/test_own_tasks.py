"""A user's own Gymnasium environment, in stica_ocvrl.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import own_tasks
import pytest
from conftest import TINY

import launch
import stica_ocvrl as stica

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("name", ["shelf/Bytes-v1", "Floats-v0"])
def test_observed_frames_equal_rendered_ones(name):
    rendered, observed = (stica.make_env(f"own_tasks:{env_id}").reset(seed=3)[0] for env_id in ("Fetch-v0", name))
    assert rendered.shape == (64, 64, 3) and tuple(rendered[0, 0]) == (70, 130, 140)
    np.testing.assert_array_equal(observed, rendered, strict=True)


@pytest.mark.parametrize(
    "typed", [" own_tasks:fetch-V0", "own_tasks:Fetch", "own_tasks.py:Fetch-v0", "./own_tasks.py:Fetch-v0"]
)
def test_an_id_is_cleaned(typed):
    assert stica.clean_env_id(typed) == "own_tasks:Fetch-v0"
    assert launch.select_benchmark_module(["--env-id", typed]) is stica


def test_an_id_without_a_module_or_version_is_gymnasiums_latest():
    assert stica.clean_env_id("cartpole") == "CartPole-v1"


def test_rewards_of_unknown_size_have_no_tanh_unless_asked():
    flags = ["--env-id", "own_tasks:Fetch"]
    assert [stica.parse_args(argv)[0].reward_scale for argv in (flags, [*flags, "--reward-scale", "20"])] == [0, 20]


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--env-id own_tasks:Fetch", True),
        ("--env-id own_tasks:Fetch --preset paper", False),
        ("--env-id own_tasks:Fetch --no-background-first", False),
    ],
)
def test_the_background_comes_first_on_a_users_task(flags, expected):
    assert stica.parse_args(flags.split())[0].background_first == expected


@pytest.mark.parametrize("name, directory_prefix", [("shelf/Bytes", "shelf-Bytes-v1"), ("Buttons", "Buttons-v0")])
def test_it_trains_and_resumes_within_the_action_space(name, directory_prefix):
    stica.main([*TINY.split(), "--env-id", f"own_tasks:{name}"])  # the task asserts that actions are in its space
    (run,) = Path("runs").glob(f"own_tasks-{directory_prefix}__*")
    stica.main(["--resume", str(run), "--env-id", f"own_tasks:{name}", "--total-timesteps", "90"])
    last = json.loads((run / "result.json").read_text())["evaluations"][-1]
    assert last["step"] == 90 and last["success"] == (last["return"] > 0)  # only success gives a positive reward


def test_a_resume_truncates_the_episodes_in_progress_and_starts_new_ones():
    stica.main([*TINY.split(), "--env-id", "own_tasks:Fetch", "--total-timesteps", "4"])  # too few steps to terminate
    (run,) = Path("runs").glob("*__*")
    stica.main(["--resume", str(run), "--env-id", "own_tasks:Fetch", "--total-timesteps", "8"])
    obs, *columns = stica.read_checkpoint(run)["replay"]["columns"]
    transitions = stica.TransitionBatch(*columns)
    assert transitions.episode.tolist() == [0, 1, 0, 1, 2, 3, 2, 3] and not transitions.terminated.any()
    assert (transitions.last_reward == 0).tolist() == [True, True, False, False] * 2
    first_obs, _ = stica.make_env("own_tasks:Fetch").reset(seed=stica.get_episode_seed(1, 2, evaluation=False))
    np.testing.assert_array_equal(obs[4], first_obs)


def test_a_users_task_has_one_environment_by_default():
    assert stica.parse_args(["--env-id", "own_tasks:Fetch"])[0].num_envs == 1


def test_a_module_in_the_working_directory_is_found():
    shutil.copy(own_tasks.__file__, "mine.py")
    flags = [*TINY.split(), "--total-timesteps", "1", "--env-id", "mine:Fetch-v0"]
    subprocess.run([sys.executable, stica.__file__, *flags], check=True)
    assert list(Path("runs").glob("mine-Fetch-v0__*/result.json"))


@pytest.mark.parametrize(
    "env_id, message",
    [
        ("own_tasks:Blind", "lack rgb_array"),
        ("own_tasks:Unbounded", "bounded Box"),
        ("own_tasks:Switches", "MultiBinary"),
        ("own_tasks:Uninstalled", "not_installed"),
        ("own_tasks:Fetch-v7", "nearest is own_tasks:Fetch-v0"),
        ("nowhere:Fetch-v0", "cannot import 'nowhere'"),
        ("./nowhere.py:Fetch-v0", "cannot import"),
        ("safetypointgoal1", "stica_safety_gym.py --env-id"),
        ("ObjectGaol", "nearest is ObjectGoal"),
    ],
)
def test_anything_else_is_refused_before_a_run_begins(env_id, message):
    with pytest.raises(stica.UserError, match=message):
        stica.main(["--env-id", env_id])
    assert not list(Path().iterdir())
