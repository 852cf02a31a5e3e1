"""Rewards, scores, frames and simulator faults of users' tasks, through the command line."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import faulty_tasks
import numpy as np
import pytest
import torch
from conftest import TINY, read_result, train_run
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stica_ocvrl as stica

pytestmark = pytest.mark.usefixtures("working_directory")
RANDOM_ONLY = ["--total-timesteps", "60", "--learning-starts", "60"]


def make_flags(name="Scripted", **kwargs):
    return ["--env-id", f"faulty_tasks:{name}-v0", "--num-envs", "1", "--env-kwargs", json.dumps(kwargs)]


def open_env(*flags):
    args, _ = stica.parse_args(flags)
    return stica.make_env(args.env_id, args)


def read_chart(run, name):
    return [event.value for event in EventAccumulator(str(run)).Reload().Scalars(f"charts/episodic_{name}")]


def read_transitions(run):
    return stica.TransitionBatch(*stica.read_checkpoint(run)["replay"]["columns"][1:])


# ============================================ Rewards ============================================


def test_training_is_the_same_at_any_scale_of_the_rewards():
    small, large = (train_run(*make_flags(rule="growing", scale=scale)) for scale in (2**-20, 2**20))
    weights = [stica.read_checkpoint(run)["agent"] for run in (small, large)]
    assert weights[1].pop("reward_range").tolist() == (2**40 * weights[0].pop("reward_range")).tolist()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_replayed_rewards_stay_proportional_to_the_environments_as_their_range_grows():
    transitions = read_transitions(train_run(*make_flags(rule="growing"), *RANDOM_ONLY))
    rewards = -torch.arange(2, 62) * (1 + transitions.action.argmax(1))  # the start-up check takes step 1
    torch.testing.assert_close(transitions.reward, rewards / rewards.abs().max())
    torch.testing.assert_close(transitions.last_reward, transitions.reward.roll(1) * (torch.arange(60) % 10 > 0))


def test_the_replay_shows_terminal_steps_at_their_true_rate():
    args, _ = stica.parse_args([*make_flags(), "--buffer-size", "1000"])
    learner = stica.Learner(stica.Agent(args, faulty_tasks.Discrete(2)))
    for step in range(1000):
        learner.replay.add(faulty_tasks.FRAME, 0, 0, 0, 0, step % 200 == 99, (step + 100) // 200)
    batch, _ = learner.sample_batch(4000, args.history_length + 1, anchor=-2)
    assert batch.terminated.float().mean().item() == pytest.approx(1 / 200, rel=0.4)


# ============================================ Scores ============================================


@pytest.mark.parametrize(
    "rule, expected",
    [
        ("count", {"return": 10, "success": 0, "success_once": 1, "cost": 5}),
        ("once", {"return": 0, "success": 1, "success_once": 1, "cost": None}),
        ("fraction", {"return": 0, "success": 0.25, "success_once": 0.25, "cost": None}),
        ("sparse_keys", {"return": 0.25, "success": 0.25, "success_once": 0.25, "cost": 1.5}),
        ("array", {"return": 5, "success": None, "success_once": None, "cost": None}),
    ],
)
def test_training_and_evaluation_give_the_same_scores(rule, expected):
    run = train_run(*make_flags(rule=rule), *RANDOM_ONLY, "--eval-episodes", "4", "--eval-every", "60")
    (evaluation,) = read_result(run)["evaluations"]
    assert {name: evaluation[name] for name in expected} == expected
    reported = {name: value for name, value in expected.items() if value is not None}
    assert {name: np.mean(read_chart(run, name)) for name in reported} == reported


def test_a_score_that_only_training_reported_is_zero_in_evaluation(capsys):
    run = train_run(*make_flags(rule="sparse_keys"), *RANDOM_ONLY, "--eval-every", "60")
    stica.main(["--evaluate", str(run), "--env-id", "faulty_tasks:Scripted-v0"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["success"] == 0
    assert read_result(run)["evaluations"][-1]["success"] == 0


def test_an_action_repeat_keeps_every_simulator_steps_scores():
    run = train_run(*make_flags(), *RANDOM_ONLY, "--action-repeat", "3", "--max-episode-steps", "7")
    evaluation = read_result(run)["evaluations"][-1]
    assert (evaluation["return"], evaluation["cost"], evaluation["success_once"]) == (7, 3.5, 1)
    assert set(read_chart(run, "length")) == {3}


@pytest.mark.parametrize("flaw", [None, "exclusive"])
def test_evaluation_does_not_interrupt_an_episode_of_a_shared_simulator(flaw):
    run = train_run(*make_flags(rule="shared_clock", flaw=flaw), *RANDOM_ONLY, "--eval-every", "25")
    assert read_chart(run, "return") == [10] * 6
    assert [(entry["step"], entry["return"]) for entry in read_result(run)["evaluations"]] == [
        (30, 10),
        (50, 10),
        (60, 10),
    ]


@pytest.mark.parametrize("num_envs", ["1", "2"])
def test_global_generators_and_instance_state_give_one_result_whenever_evaluation_runs(num_envs):
    flags = [*make_flags(rule="lifetime"), *RANDOM_ONLY, "--num-envs", num_envs]
    rare, frequent = (read_transitions(train_run(*flags, "--eval-every", interval)) for interval in ("60", "25"))
    assert torch.equal(rare.reward, frequent.reward)


def test_a_long_episode_is_scored_whole_and_recorded_in_part(monkeypatch):
    monkeypatch.setattr(stica.Agent, "act", lambda *_: (None, torch.eye(2)[:1]))
    monkeypatch.setattr(stica, "RECORDED_STEPS", 7)
    monkeypatch.setattr(
        stica, "draw_episode", lambda _, episode: (Image.new("L", (2, 2), t) for t in range(len(episode.obs)))
    )
    run = train_run(*make_flags("Unlimited", rule="late"), *RANDOM_ONLY)
    assert read_result(run)["evaluations"][-1]["return"] == 1
    assert Image.open(run / "pictures/000060/episode.gif").n_frames == 7


@pytest.mark.parametrize("flags, warns", [([], True), (["--max-episode-steps", "12"], False)])
def test_only_the_default_time_limit_is_announced_when_it_truncates(flags, warns, monkeypatch, capsys):
    monkeypatch.setattr(stica, "DEFAULT_TIME_LIMIT", 12)
    run = train_run(*make_flags("Unlimited"), *RANDOM_ONLY, *flags)
    assert read_result(run)["evaluations"][-1]["return"] == 12
    assert ("truncated at 12 steps" in capsys.readouterr().err) == warns


# ============================================ Frames ============================================


@pytest.mark.parametrize(
    "kwargs, flags, source",
    [
        *((dict(observation=name, render="none"), [], "the observation") for name in ("rgb", "large", "int64")),
        (dict(observation="float_255", render="none"), [], "the observation"),
        (dict(observation="signed_channels_first", render="none"), [], "the observation"),
        (dict(observation="one_image", render="none"), [], "observation['camera']"),
        (dict(observation="two_images"), ["--frame-source", "right"], "observation['right']"),
        (dict(observation="out_of_bounds"), ["--frame-source", "render"], "render()"),
        *(
            (dict(observation=name), [], "render()")
            for name in ("small_grid", "large_grid", "frame_stack", "unbounded")
        ),
        *((dict(observation="vector", render=name), [], "render()") for name in ("rgba", "float_1")),
    ],
)
def test_each_kind_of_image_gives_the_true_frame(kwargs, flags, source):
    with open_env(*make_flags(**kwargs, flaw="int32_seed"), *flags) as env:
        for frame in (env.reset(seed=2**32 - 1)[0], env.step(0)[0]):
            np.testing.assert_array_equal(frame, faulty_tasks.FRAME, strict=True)
        assert env.metadata["description"].startswith(f"frames from {source} ")


@pytest.mark.parametrize(
    "flags, message",
    [
        (make_flags(observation="vector", render="float_255"), r"\(64, 64, 3\), dtype float32 and range \[10.0, 240"),
        (make_flags(observation="vector", render="grey"), r"shape \(64, 64\), dtype uint8"),
        (make_flags(observation="vector", render="none"), r"render\(\) returned None"),
        (make_flags(observation="out_of_bounds"), r"range \[10.0, 240.0\], not .* \[0, 1\]"),
        (make_flags(observation="two_images"), "--frame-source from left, right"),
        (make_flags("Unrendered", observation="small_grid"), r"Box\(0, 255, \(7, 7, 3\), uint8\)"),
        (make_flags(flaw="legacy_step"), "5-tuple"),
        (make_flags(flaw="legacy_reset"), r"\(observation, info\)"),
        (make_flags(rule="infinite"), "reward must be one finite number, not -inf"),
        (make_flags(rule="two_rewards"), "reward must be one finite number"),
        (make_flags(colour="red"), "unexpected keyword argument 'colour'"),
        ([*make_flags(), "--env-kwargs", "size=5"], "JSON object"),
        ([*make_flags(), "--env-kwargs", "[1]"], "JSON object"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_a_run_begins(flags, message):
    with pytest.raises(stica.UserError, match=message):
        stica.main(flags)
    assert not list(Path().iterdir())


def test_env_kwargs_have_one_form():
    forms = ['{"b": true, "a": [1]}', " {'a': [1], 'b': True,} "]
    assert {stica.parse_args(["--env-kwargs", form])[0].env_kwargs for form in forms} == {'{"a": [1], "b": true}'}


# ============================================ Simulator faults ============================================


@pytest.mark.parametrize("rule, error", [("nan", stica.UserError), ("fail", RuntimeError)])
def test_a_failing_simulator_loses_no_step_and_resumes_reach_the_end(rule, error, capsys):
    argv = [*TINY.split(), *make_flags(rule=rule), "--learning-starts", "120", "--total-timesteps", "120"]
    argv += ["--checkpoint-every", "1000", "--eval-every", "1000", "--eval-episodes", "12"]
    step_counts = []
    for _ in range(10):
        try:
            stica.main(argv)
            break
        except error:
            argv = shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]
            step_counts.append(len(read_transitions(Path(argv[1])).reward))
    assert step_counts == [24, 48, 72, 96] if rule == "nan" else 0 < step_counts[0] < 120
    (evaluation,) = read_result(Path(argv[1]))["evaluations"]
    assert evaluation["step"] == 120 and evaluation["returns"] == [10] * 12 and evaluation["failed_episodes"] > 0
    assert "an evaluation episode failed" in capsys.readouterr().err
    assert read_transitions(Path(argv[1])).reward.tolist() == [1] * 120


def test_a_signal_interrupts_a_hanging_simulator_and_saves():
    flags = [*make_flags(rule="hang"), "--env-id", f"{faulty_tasks.__file__}:Scripted-v0"]
    with subprocess.Popen([sys.executable, stica.__file__, *TINY.split(), *flags]) as process:
        while not Path("hanging").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    (run,) = Path("runs").glob("faulty_tasks-Scripted-v0__*")
    assert process.returncode == 0 and len(read_transitions(run).reward) == 4
