import json
from pathlib import Path

import pytest

import stica_ocvrl
from tools import generalize

AGENT = Path(__file__).parents[1] / "pretrained/ObjectGoal"


def test_the_scores_are_those_of_the_scripts_evaluation(tmp_path, capsys):
    env_kwargs = '{"num_objects": 7}'
    flags = ["--env-kwargs", env_kwargs, "--eval-episodes", "6", "--output-dir", str(tmp_path), "--no-cuda"]
    stica_ocvrl.main(["--evaluate", str(AGENT), *flags])
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])
    generalize.print_scores([AGENT], env_kwargs=env_kwargs, eval_episodes=6)
    actual = json.loads(capsys.readouterr().out)
    assert actual["returns"] == expected["returns"] and 0 < actual["return"] < 1
    assert actual["trained"] == dict(env_id="ObjectGoal", seed=1, step=100_000, variant="stica")
    assert actual["args"] == dict(env_id="ObjectGoal", env_kwargs=env_kwargs)


@pytest.mark.parametrize("runs, episode_count, message", [([], 1, "one run directory"), ([AGENT], 0, "at least 1")])
def test_an_empty_evaluation_is_refused(runs, episode_count, message):
    with pytest.raises(stica_ocvrl.UserError, match=message):
        generalize.print_scores(runs, eval_episodes=episode_count)
