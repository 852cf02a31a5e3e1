"""Evaluating on another task, and starting from another run's weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import read_result, train_run

import stica_ocvrl as stica

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def trained():
    return str(shutil.copytree(Path(stica.__file__).parent / "pretrained/ObjectGoal", "trained"))


def test_evaluation_takes_another_task_and_keeps_its_figures_apart(trained, capsys):
    def evaluate(*flags):
        stica.main(["--evaluate", trained, "--eval-episodes", "4", *flags])
        return json.loads(capsys.readouterr().out.splitlines()[-1])["success"]

    assert evaluate("--env-kwargs", '{"num_objects": 2}', "--output-dir", "two") == 1
    assert evaluate("--env-id", "ObjectInteraction", "--max-episode-steps", "5") == 0
    assert Path("two/slots.png").exists()
    assert [path.name for path in Path("trained/pictures").glob("*ObjectInteraction*")] == [
        "evaluate-ObjectInteraction-seed-1"
    ]


@pytest.mark.parametrize("mode", ["--evaluate", "--init-from"])
def test_a_task_with_other_actions_is_refused(trained, mode):
    with pytest.raises(stica.UserError, match=r"actions are Discrete\(4\), and .* are Discrete\(3, start=4\)"):
        stica.main([mode, trained, "--env-id", "own_tasks:Buttons"])
    assert not Path("runs").exists()


def test_a_new_run_starts_from_the_weights_and_keeps_the_fitted_whitening(trained):
    before = stica.load_agent(trained).state_dict()
    flags = ["--init-from", trained, "--env-id", "ObjectComparison", "--warmup-updates", "0"]
    run = train_run(*flags, "--total-timesteps", "32", "--background-first")
    after = stica.load_agent(run).state_dict()
    for name in ("whitening.median", "whitening.matrix", "policy.head.weight"):
        assert torch.equal(before[name], after[name])
    torch.testing.assert_close(after["decoder.z_bg"], before["decoder.z_bg"], atol=0.01, rtol=0)
    assert read_result(run)["args"]["init_from"] == trained
    shutil.rmtree(trained)
    stica.main(["--init-from", trained, "--resume", str(run), "--total-timesteps", "50"])
    assert not torch.equal(stica.load_agent(run).policy.head.weight, before["policy.head.weight"])


def test_init_from_takes_the_runs_settings_but_not_its_tasks():
    run = train_run("--seed", "3", "--total-timesteps", "1", "--gamma", "0.5", "--env-kwargs", '{"num_objects": 7}')
    same, other, own = (
        stica.parse_args(["--init-from", str(run), *flags])[0]
        for flags in ([], ["--env-id", "ObjectInteraction"], ["--env-id", "own_tasks:Fetch"])
    )
    assert (same.gamma, same.seed, same.total_timesteps, same.env_kwargs) == (0.5, 1, 100_000, '{"num_objects": 7}')
    assert (other.env_kwargs, other.warmup_updates, other.reward_scale) == ("{}", 0, 20)
    assert (own.gamma, own.warmup_updates, own.reward_scale, own.num_envs) == (0.5, 2, 0, 1)


def test_a_users_task_has_the_plain_dynamics_unless_it_starts_from_weights_that_need_the_other():
    flags = ["--env-id", "own_tasks:Fetch", "--total-timesteps", "1"]
    args = stica.parse_args(flags)[0]
    assert not (args.noiseless_dynamics or args.outlier_scale or args.rotary_slots or args.merge_threshold)
    source = train_run("--env-id", "ObjectGoal", "--rotary-slots", "--merge-threshold", "0.3", "--total-timesteps", "1")
    args, state = stica.parse_args(["--init-from", str(source), *flags])
    stica.load_weights(stica.Agent(args, stica.ACTION_SPACES["ObjectGoal"]), state)
    assert args.rotary_slots and args.merge_threshold and not args.outlier_scale
