"""The tools open an ablation's run with that ablation's networks."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY

import stica_ocvrl
from tools import compare

PRETRAINED = Path(__file__).parents[1] / "pretrained/salient"


def get_tile(picture, row, column):
    return np.asarray(picture)[22 + 132 * row :, 130 + 132 * column :][:128, :128]


@pytest.mark.parametrize("name", ["no_ca_br", "twm"])
def test_a_variant_is_drawn_on_the_same_frames_as_another_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stica_ocvrl.main(
        [*TINY.split(), "--total-timesteps", "31"], importlib.import_module(name).make_variant(stica_ocvrl)
    )
    (run,) = Path().glob("runs/*__*")
    picture = compare.compare([PRETRAINED / "ObjectGoal", run], seed=0)
    assert np.array_equal(get_tile(picture, 0, 0), get_tile(picture, 1, 0))
    assert not np.array_equal(get_tile(picture, 0, 1), get_tile(picture, 1, 1))


def test_runs_of_different_tasks_are_refused():
    with pytest.raises(compare.UserError, match="one task"):
        compare.compare([PRETRAINED / "ObjectGoal", PRETRAINED / "ObjectReaching"], seed=0)


def test_a_users_task_needs_its_env_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stica_ocvrl.main([*TINY.split(), "--total-timesteps", "31", "--env-id", "own_tasks:Buttons-v0"])
    (run,) = Path().glob("runs/*__*")
    with pytest.raises(stica_ocvrl.UserError, match="add: --env-id own_tasks:Buttons-v0"):
        compare.compare([run], seed=0)
    frame = get_tile(compare.compare([run], seed=0, env_id="own_tasks:Buttons-v0"), 0, 0)
    assert np.median(frame, (0, 1)).tolist() == [70, 130, 140]  # the task's background
