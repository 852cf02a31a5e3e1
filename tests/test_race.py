"""The adapter for sheeprl. The race itself needs sheeprl, which is not among our requirements."""

import pytest

from tools import race


def test_the_adapter_records_whole_episodes_and_stops_after_the_first_that_ends_late(monkeypatch):
    monkeypatch.setattr(race, "EPISODES", [])
    env, expected = race.TimedEnv("ObjectGoal", seconds=1e9, reward_scale=4), []
    for seed in range(20):
        env.reset(seed=seed)
        while not any((outcome := env.step(env.steps // 9 % 4))[2:4]):
            pass
        expected.append((env.steps, outcome[1] / 4))  # only an episode's last step can pay
    assert [(step, total) for step, _, total in race.EPISODES] == expected and {0, 1} == {x for _, x in expected}
    env.seconds = 0
    env.reset(seed=0)
    with pytest.raises(race.DeadlineReached):
        for _ in range(1000):
            env.step(0)
    assert len(race.EPISODES) == 21


def test_the_curve_has_the_mean_return_of_each_5000_steps():
    assert race.compute_training_curve([(10, 1, 1.0), (5_000, 10, 2.0), (5_001, 30, 7.0)]) == [
        {"step": 5_000, "seconds": 10, "episodes": 2, "return": 1.5},
        {"step": 10_000, "seconds": 30, "episodes": 1, "return": 7.0},
    ]


def test_a_race_does_not_replace_a_result(tmp_path):
    (tmp_path / "race").mkdir()
    (tmp_path / "race/ObjectGoal__dreamerv3_plain__9.json").touch()
    with pytest.raises(SystemExit, match="ObjectGoal__dreamerv3_plain__9.json exists"):
        race.race(" objectgoal-v0", "plain", seed=9, results=tmp_path)
