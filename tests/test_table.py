import json
import statistics

import pytest

from tools import table


def make_result(env_id, half, whole):
    evaluations = [{"step": 50_000, "return": half, "seconds": 60}, {"step": 100_000, "return": whole, "seconds": 120}]
    return dict(args=dict(env_id=env_id), evaluations=evaluations)


def test_the_quoted_scores_give_the_papers_normalised_means():
    safety = [scores for env_id, scores in table.QUOTED.items() if env_id.startswith("Safety")]
    means = [statistics.mean(scores[i] / scores[0] for scores in safety) for i in range(5)]
    assert means == pytest.approx([1.00, 3.83, 4.06, 1.15, 5.49], abs=0.01)


@pytest.fixture
def reported_runs(monkeypatch):
    runs = [("SafetyPointGoal1", 4, 8), ("SafetyPointGoal1", 6, 12), ("SafetyCarButton1", 0.95, 19)]
    default = [make_result(*run) for run in runs]
    default[0]["evaluations"][0]["step"] += 8  # a batch of environments passes the step
    salient = [make_result(env_id, 1, 1.9) for env_id in table.QUOTED]
    baselines = {
        ("SafetyPointGoal1", 1): dict(random=1, scripted=5),
        ("SafetyCarButton1", 1): dict(random=0, scripted=0),
    }
    monkeypatch.setattr(table, "load_results", {"tasks": default, "salient/tasks": salient}.get)
    monkeypatch.setattr(table, "load_baselines", lambda: baselines | {("ObjectGoal", 1): dict(random=0.25)})


def test_seeds_are_averaged_beside_the_baselines_and_a_miss_is_shown(reported_runs):
    text = table.format_beside_the_paper()
    assert (
        "| SafetyPointGoal1 | 2 | 5.0 (4.0 to 6.0) | 10.0 (8.0 to 12.0), **a miss** | 1.9 | 1.0 | 5.0 | 5.00 |" in text
    )
    assert "| 19.0 | 1.9 |" in text and "| ObjectGoal | 0 |  | not run | 1.900 | 0.250 |  |" in text
    assert "2 Safety tasks run |  | 1.00 | 11.00 | 1.19 | 0.10 | 0.50 | 1.00 |" in text


def test_the_headline_shows_only_the_default_and_the_paper(reported_runs):
    _, second = table.format_headline().splitlines()[2:]
    assert second == "| SafetyCarButton1 | 1 | 0.9 | 19.0 | 2 | 9.65 | 5.20 |"


def test_only_the_salient_directory_holds_the_salient_variants_results():
    for path in table.ROOT.glob("results/**/*.json"):
        if "sheeprl" not in (run := json.loads(path.read_text())):
            is_salient = run.get("variant", "salient") == "salient"
            assert is_salient == (path.parents[1].name == "salient"), path


def test_late_training_weighs_each_episode_alike():
    training = [(10_000, 5, 100.0), (15_000, 1, 1.0), (20_000, 3, 5.0)]
    training = [dict(zip(("step", "episodes", "return"), entry, strict=True)) for entry in training]
    assert table.compute_late_return(dict(args=dict(total_timesteps=20_000), training=training)) == 4.0


def test_a_stale_table_is_rewritten_and_the_prose_is_kept():
    page = 2 * "before\n<!-- headline -->\n{0}\n<!-- end -->\nafter"
    assert table.refresh_page(page.format("| stale |")) == page.format(table.format_headline())


@pytest.mark.parametrize(
    "returns, to_opponent, to_paper",
    [([3, 1, 2, 4], "3.0", "1.0"), ([0.7, 2, 2, 2], "2.0", "2.0"), ([3, 3, 3, 1], "never", "1.0")],
)
def test_a_race_is_won_when_our_curve_stays_at_the_opponents_final_score(returns, to_opponent, to_paper, monkeypatch):
    def make_race_result(returns, minutes, seed=1, **fields):
        curve = [
            {"step": 5_000 * i, "seconds": 60 * minutes * i, "episodes": 1, "return": x}
            for i, x in enumerate(returns, 1)
        ]
        args = dict(env_id="ObjectGoal", seed=seed, setting="plain", total_timesteps=20_000)
        return dict(args=args, threads=2, training=curve, **fields)

    race = [
        make_race_result([1, 9, 1, 3], minutes=10, sheeprl="0.8.4"),
        make_race_result([0, 0, 0.5, 0.5], minutes=5, seed=11, sheeprl="0.8.4"),
        make_race_result(returns, minutes=1),
    ]
    monkeypatch.setattr(table, "load_results", dict(race=race).get)
    assert table.format_race().splitlines()[2:] == [
        f"| ObjectGoal | 1 | plain | 2 | 40 | 20,000 | 2.000 | 20.0 (ours {to_opponent}) | 10.0 (ours {to_paper}) |",
        "| ObjectGoal | 11 | plain | 2 | 20 | 20,000 | 0.500 | 15.0 | never |",
    ]


def make_variant_result(name, seed, score, training_score, env_id="SafetyCarButton1"):
    args = dict(env_id=env_id, exp_name=name, seed=seed, total_timesteps=50_000)
    returns = {5_000: -100, 10_000: 0, 50_000: training_score}  # the first is of the random steps
    training = [{"step": step, "episodes": 1, "return": value} for step, value in returns.items()]
    return dict(args=args, training=training, evaluations=[{"step": 50_000, "return": score}])


def test_each_ablation_has_intervals_and_the_probability_that_full_beats_it(monkeypatch):
    # A resample of one 10 and four 0s has four or five 10s with probability 0.007, and three with 0.051.
    runs = [make_variant_result("full", seed, 10 * (seed == 5), seed) for seed in range(1, 6)]
    runs.append(make_variant_result("no_ca", 1, 2, 1.6))
    monkeypatch.setattr(table, "load_results", dict(tasks=[], ablations=runs).get)
    full, no_ca = table.format_ablations().splitlines()[2:]
    assert full.startswith("| SafetyCarButton1 | `full` | 5 | 2.0 [0.0, 6.0] |  | 3.0 [")
    assert no_ca == "| SafetyCarButton1 | `no_ca` | 1 | 2.0 | 0.20 | 1.6 | 0.80 | 0.8 | 0.80 |"


def test_an_ablation_without_its_control_has_no_win_probability(monkeypatch):
    monkeypatch.setattr(table, "load_results", dict(tasks=[], ablations=[make_variant_result("no_ca", 1, 2, 3)]).get)
    assert table.format_ablations().endswith("| `no_ca` | 1 | 2.0 |  | 3.0 |  | 1.5 |  |")


def test_the_first_half_of_a_default_run_is_the_control_of_a_seed_that_has_none(monkeypatch):
    defaults = [make_variant_result("stica_safety_gym", seed, 4, 4) for seed in (1, 2)]
    defaults.append(make_variant_result("stica_safety_gym", 1, 4, 4, env_id="SafetyPointGoal1"))
    for run in defaults:
        run["args"]["total_timesteps"] = 100_000
        for key in ("training", "evaluations"):
            run[key].append({"step": 100_000, "episodes": 1, "return": 99})
    variants = [make_variant_result("full", 2, 6, 6)]
    monkeypatch.setattr(table, "load_results", dict(tasks=defaults, ablations=variants).get)
    assert table.load_ablations() == [make_variant_result("full", 1, 4, 4), *variants]


def test_the_default_agent_is_the_control_with_more_distractors(monkeypatch):
    lines = [
        {"trained": dict(variant=variant, seed=seed), "args": dict(env_id="SafetyPointButton2"), "return": score}
        for variant, seed, score in [("no_ca", 1, 3), ("stica", 1, 2), ("full", 2, 6)]
    ]
    lines.insert(0, lines[0] | dict(args=dict(env_id="SafetyCarButton2")))
    monkeypatch.setattr(table, "load_measurements", dict(distractors=lines).get)
    assert table.format_distractors().splitlines()[2:] == [
        "| SafetyPointButton2 | `full` | 2 | 4.0 [2.0, 6.0] |  |",
        "| SafetyPointButton2 | `no_ca` | 1 | 3.0 | 0.50 |",
        "| SafetyCarButton2 | `no_ca` | 1 | 3.0 |  |",
    ]


def test_diagnoses_are_averaged_over_seeds_and_constant_scores_have_no_auc(monkeypatch):
    lines = [
        dict(args=dict(env_id="Task", exp_name=name), has_slot_target=1, policy_causality_target=p, policy_auc_others=x)
        for name, p, x in [("twm", 1, 0.5), ("stica_safety_gym", 0.7, 0.6), ("full", 0.4, 0.9)]
    ]
    monkeypatch.setattr(table, "load_measurements", dict(ablation_diagnoses=lines).get)
    assert table.format_ablation_diagnoses().splitlines()[2:] == [
        "| Task | `full` | 2 | 1.00 (1.00 to 1.00) | 0.75 (0.60 to 0.90) |  |  |  |",
        "| Task | `twm` | 1 | 1.00 |  |  |  |  |",
    ]


def test_a_figure_that_a_diagnosis_lacks_has_an_empty_cell(monkeypatch):
    figures = dict(foreground_ari_masks=0.5, foreground_ari_attention_untrained=-0.001, policy_auc_others=0.75)
    monkeypatch.setattr(table, "load_measurements", lambda _: [dict(args=dict(env_id="ObjectGoal"), **figures)])
    assert table.format_slots().endswith("| ObjectGoal | 0.50 |  |  | 0.00 |  |  |  |  | 0.75 |  |")


def make_tuning_result(name, seed, score):
    curve = [{"step": 40_000, "episodes": 1, "return": score, "returns": [score], "success": None}]
    args = dict(env_id="SafetyCarButton1", exp_name=name, seed=seed, total_timesteps=40_000)
    returns = {5_000: -100, 10_000: 0, 40_000: score - 1}  # the first is of the random steps
    training = [{"step": step, "episodes": 1, "return": value} for step, value in returns.items()]
    return dict(args=args, training=training, evaluations=curve)


def test_each_departure_has_one_row_for_its_seeds(monkeypatch):
    runs = [("defaults", 11, 9), ("no_soft_latents", 11, 2), ("defaults", 12, 13)]
    monkeypatch.setattr(table, "load_results", lambda _: [make_tuning_result(*run) for run in runs])
    assert table.format_departures().splitlines()[2:] == [
        "| SafetyCarButton1 | **nothing** | 11, 12 | 11.0 (9.0 to 13.0) | 10.0 (8.0 to 12.0) | 5.0 (4.0 to 6.0) |",
        "| SafetyCarButton1 | soft latents | 11 | 2.0 | 1.0 | 0.5 |",
    ]


def test_each_variant_of_object_goal_has_one_row_for_its_seeds(monkeypatch):
    scores = [('{"num_objects": 5}', 0.5), ('{"colors": ["blue", "pink"]}', 0.25), ('{"num_objects": 5}', 1.0)]
    lines = [dict(args=dict(env_kwargs=env_kwargs), success=success) for env_kwargs, success in scores]
    monkeypatch.setattr(table, "load_measurements", lambda _: lines)
    assert table.format_object_variants().splitlines()[2:] == [
        "| 5 objects | 2 | 0.750 (0.500 to 1.000) |",
        "| blue, pink | 1 | 0.250 |",
    ]


def test_a_race_without_a_run_of_ours_is_not_paired(monkeypatch):
    first, second = (make_tuning_result("DreamerV3", seed, 1) | dict(sheeprl="0.8.4") for seed in (1, 11))
    ours = make_tuning_result("stica", 1, 2)
    monkeypatch.setattr(table, "load_results", dict(race=[first, second, ours]).get)
    assert table.load_races() == [(ours, first)]
