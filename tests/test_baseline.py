import pytest

from tools import baseline


def test_the_constant_policy_is_the_best_action_and_the_random_one_mixes_them():
    flags = ["--env-id", "faulty_tasks:Scripted", "--env-kwargs", '{"rule": "action"}', "--eval-episodes", "20"]
    scores = baseline.measure_baselines(flags)
    assert scores["constant"] == 10 and scores["random"] == pytest.approx(5, abs=1)


@pytest.mark.parametrize("env_id", ["SafetyPointButton1", "SafetyCarGoal1"])
def test_the_scripted_policy_reaches_a_target_and_the_random_one_does_not(env_id):
    flags = ["--env-id", env_id, "--seed", "11", "--eval-episodes", "1", "--max-episode-steps", "400"]
    scores = baseline.measure_baselines(flags)
    assert scores["scripted"] > 2 > scores["random"] and "constant" not in scores
