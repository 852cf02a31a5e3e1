import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from matplotlib.colors import same_color

from tools import estimates, figures, plot, results, summary

ROOT = Path(__file__).parents[1]


def make_curve(returns, steps=None):
    steps = steps or [5_000 * (i + 1) for i in range(len(returns))]
    return [{"step": step, "return": value} for step, value in zip(steps, returns, strict=True)]


def make_result(name, returns, env_id="SafetyPointButton1", **settings):
    training = make_curve(returns)
    args = dict(env_id=env_id, exp_name=name, total_timesteps=training[-1]["step"]) | settings
    return dict(args=args, training=training, evaluations=training[-1:])


def make_code(*hashes):
    return [dict(step=0, commit=None, files={"agent.py": 64 * digit, "launch.py": 64 * "0"}) for digit in hashes]


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    """Writes runs/NAME/result.json. `keys` replaces top-level keys, and None deletes one."""
    monkeypatch.chdir(tmp_path)

    def write(name, seed, returns=(0, 1), keys=None, **settings):
        result = make_result(settings.pop("exp_name", "stica_ocvrl"), returns, seed=seed, **settings)
        result |= dict(variant="stica", code=make_code("a")) | (keys or {})
        (directory := Path("runs", name)).mkdir(parents=True)
        (directory / "result.json").write_text(json.dumps({k: v for k, v in result.items() if v is not None}))
        return directory

    return write


def get_seeds_by_label(*paths, ignored=()):
    (groups,) = results.group_runs(results.load_runs(paths or [Path("runs")]), ignored).values()
    return {label: [run["seed"] for run in runs] for label, runs in groups.items()}


@pytest.mark.parametrize("trim_fraction", estimates.TRIM_FRACTIONS.values())
def test_each_steps_estimate_and_interval_match_scipy(trim_fraction):
    def compute_statistic(scores, axis):
        return scipy.stats.trim_mean(scores, trim_fraction, axis)

    scores = np.random.default_rng(1).exponential(size=(3, 30))
    value, *interval = estimates.estimate_interval(scores, trim_fraction)
    np.testing.assert_allclose(value, compute_statistic(scores, 1))
    expected = scipy.stats.bootstrap([scores], compute_statistic, axis=1, method="percentile", rng=0)
    np.testing.assert_allclose(interval, expected.confidence_interval, rtol=0.035)


def test_the_win_probability_counts_a_tie_as_half():
    assert estimates.compute_win_probability(np.array([0.1 + 0.2, 5]), np.array([0, 0.3, 9])) == pytest.approx(3.5 / 6)


def test_the_command_prints_and_plots_each_group_and_writes_only_its_picture(write_run):
    for seed, score in enumerate([0, 2, 4, 100]):
        write_run(f"nested/full{seed}", seed, [0, score], dict(variant="full"))
    write_run("no_ca", 1, [0, 3], dict(variant="no_ca"))
    write_run("other task", 1, [0, 7], env_id="mine:Push-v0")
    before = set(Path().rglob("*"))
    script = "import runpy, sys; runpy.run_module('tools.plot', run_name='__main__'); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r}); {script}", "runs"]
    lines = subprocess.check_output([*command, "--out", "a.png"], text=True).splitlines()
    assert "| full | 4 | 10,000 | 26.5 [1, 75.5] | 3 [0, 100] |" in lines
    assert "| no_ca | 1 | 10,000 | 3 | 3 |" in lines and "| stica | 1 | 10,000 | 7 | 7 |" in lines
    assert "| 1: full |  | 0.50 |" in lines
    assert set(Path().rglob("*")) - before == {Path("a.png")}


def test_the_figure_shows_both_statistics_and_their_intervals(write_run):
    for seed, score in enumerate([0, 2, 4, 100]):
        write_run(str(seed), seed, [1, score])
    write_run("other", 1, [5, 6], dict(variant="twm"))
    mean, interquartile, final = figures.draw_comparison(results.group_runs(results.load_runs([Path("runs")]))).axes
    assert mean.lines[0].get_xydata().tolist() == [[5, 1], [10, 26.5]]
    assert interquartile.lines[0].get_xydata().tolist() == [[5, 1], [10, 3]]
    assert {tuple(point) for point in mean.collections[0].get_paths()[0].vertices} == {(5, 1), (10, 1), (10, 75.5)}
    assert [dots.get_offsets()[:, 0].tolist() for dots in final.collections[::2]] == [[26.5, 6], [3, 6]]
    assert final.collections[1].get_segments()[0][:, 0].tolist() == [1, 75.5]
    for text, line, expected in zip(
        final.get_yticklabels(), mean.lines[::2], ["stica (n = 4)", "twm (n = 1)"], strict=True
    ):
        assert text.get_text() == expected and same_color(text.get_color(), line.get_color())


def test_bookkeeping_flags_and_commits_of_the_same_code_do_not_split_a_group(write_run, capsys):
    write_run("a", 1, threads=1, eval_every=10, track=False, output_dir="x", env_kwargs=dict(a=1, b=2))
    write_run("b", 2, keys=dict(commit="abc"), exp_name="b", threads=2, eval_every=20, env_kwargs=dict(b=2, a=1))
    assert get_seeds_by_label() == {"stica": [1, 2]} and not capsys.readouterr().err


@pytest.mark.parametrize(
    "first, second, expected",
    [
        (dict(num_slots=4), dict(num_slots=6), ["stica, num_slots=4", "stica, num_slots=6"]),
        (dict(env_kwargs={}), dict(env_kwargs=dict(n=5)), ["stica, env_kwargs={}", 'stica, env_kwargs={"n": 5}']),
        (dict(env_id="a:T-v0"), dict(env_id="b.py:T-v0"), ["stica, env_id=a:T-v0", "stica, env_id=b.py:T-v0"]),
        (dict(), dict(ablation="no_ca"), ["stica", "stica, ablation=no_ca"]),
        (dict(), dict(keys=dict(code=make_code("b"))), ["stica, agent.py=aaaaaaa", "stica, agent.py=bbbbbbb"]),
        (
            dict(),
            dict(keys=dict(code=make_code(*"ab"))),
            ["stica, agent.py=aaaaaaa", "stica, agent.py=aaaaaaa+bbbbbbb"],
        ),
        (dict(), dict(keys=dict(code=None)), ["stica", "stica, code=unrecorded"]),
    ],
)
def test_a_differing_setting_or_source_file_splits_and_labels_the_groups(write_run, first, second, expected):
    write_run("a", 1, **first), write_run("b", 2, **second)
    assert get_seeds_by_label() == {expected[0]: [1], expected[1]: [2]}


def test_an_ignored_setting_pools_the_runs_and_a_misspelled_one_is_refused(write_run, capsys):
    write_run("a", 1, init_from="x"), write_run("b", 2, keys=dict(code=make_code("b")), init_from="y")
    plot.compare_seeds([Path("runs")], ignore=("init-from", "agent.py"))
    assert "| stica | 2 |" in capsys.readouterr().out
    with pytest.raises(ValueError, match="init_form"):
        get_seeds_by_label(ignored=["init_form"])


def test_a_setting_that_differs_only_between_variants_is_reported(write_run, capsys):
    write_run("a", 1, num_slots=4, gamma=0.9), write_run("b", 1, keys=dict(variant="no_ca"), num_slots=6, gamma=0.9)
    assert get_seeds_by_label() == {"no_ca": [1], "stica": [1]}
    assert capsys.readouterr().err.endswith("the variants also differ in num_slots\n")


def test_runs_of_release_0_7_are_salient_and_their_ablations_stay_apart(write_run, capsys):
    old = dict(variant=None, code=None)
    write_run("a", 1, keys=old | dict(training=None, commit="abc"))
    write_run("b", 2, keys=old | dict(commit="def"), later_flag=True)
    write_run("c", 1, keys=old, exp_name="no_ca")
    assert get_seeds_by_label() == {"salient": [1, 2], "salient/no_ca": [1]}
    warnings = capsys.readouterr().err
    assert "from commits abc, def" in warnings and "1 of the 2 runs of salient have a training curve" in warnings


def test_every_committed_result_is_read():
    runs = results.load_runs([ROOT / "results"])
    assert len(runs) == len(list(ROOT.glob("results/**/*.json"))) and all(run["finished"] for run in runs)


def test_an_unfinished_run_has_curves_and_no_score(write_run, capsys):
    write_run("done", 1, [1, 2])
    stopped = write_run("stopped", 2, [50], total_timesteps=10_000)
    write_run("started", 3, keys=dict(evaluations=[], training=[]))
    write_run("earlier copy", 1, [1], total_timesteps=10_000)
    assert get_seeds_by_label() == {"stica": [1], "stica, unfinished": [2, 3]}
    plot.compare_seeds([Path("runs")])
    lines = capsys.readouterr().out.splitlines()
    assert "| stica, unfinished | 2 |  | no final evaluation |  |" in lines
    assert "| stica, unfinished | 1 | 5,000 | 50 | 50 |" in lines and "| stica | 1 | 10,000 | 2 | 2 |" in lines
    for directory in (stopped, Path("runs/started")):
        plot.compare_seeds([directory], Path(directory.name))
        assert Path(f"{directory.name}.png").exists()


def test_duplicate_paths_copies_and_repeated_seeds_count_once(write_run, capsys):
    first, second = write_run("a", 1), write_run("b", 2)
    (first / "checkpoint.pt").touch()
    Path("link").symlink_to(first)
    paths = [first / "checkpoint.pt", first / "result.json", first.resolve(), Path("link"), second, Path("runs")]
    assert get_seeds_by_label(*paths) == {"stica": [1, 2]} and not capsys.readouterr().err
    (first / "result.json").copy("runs/copy.json")
    write_run("rerun", 2, [9, 9])
    assert get_seeds_by_label() == {"stica": [1, 2]}
    assert [line.split()[2] for line in capsys.readouterr().err.splitlines()] == [
        "runs/copy.json,",
        "runs/rerun/result.json,",
    ]


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: b"\xff" + x, lambda x: b"[]", lambda x: b"{}"])
def test_a_damaged_file_is_skipped_with_a_warning_unless_it_is_the_argument(write_run, damage, capsys):
    write_run("a", 1)
    path = write_run("b", 2) / "result.json"
    path.write_bytes(damage(path.read_bytes()))
    assert get_seeds_by_label() == {"stica": [1]} and f"skipped {path}" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no readable result file at runs/b"):
        plot.compare_seeds([Path("runs/a"), path.parent])
    assert not Path("scores.png").exists()


def test_a_run_with_an_infinite_return_is_skipped(write_run, capsys):
    write_run("a", 1), write_run("b", 2, [0, -np.inf])
    assert get_seeds_by_label() == {"stica": [1]} and "not finite" in capsys.readouterr().err


def test_curves_with_different_steps_are_compared_at_common_steps():
    steps = [[1_010, 2_000, 3_000], [1_000, 1_500, 2_400, 3_000, 4_000]]
    runs = [dict(evaluations=make_curve([scale * x for x in xs], xs)) for scale, xs in enumerate(steps, 1)]
    curve = summary.align_curves(runs, "evaluations")
    assert {step: scores.tolist() for step, scores in curve.items()} == {x: [x, 2 * x] for x in steps[0]}
    disjoint = [dict(evaluations=make_curve([1], [step])) for step in (1_000, 2_000)]
    assert summary.align_curves(disjoint, "evaluations") == {}


def test_dollar_signs_and_a_leading_underscore_are_drawn_literally(write_run):
    write_run("a", 1, keys=dict(variant=r"_$\nope$"), env_id="$a^$")
    figure = figures.draw_comparison(results.group_runs(results.load_runs([Path("runs")])))
    figure.savefig("a.png")  # mathtext would raise on both names
    assert figure.axes[2].get_yticklabels()[0].get_text() == r"_$\nope$ (n = 1)"


def test_the_docs_figures_are_those_that_the_docs_show(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    monkeypatch.setattr(plot, "ROOT", tmp_path)
    monkeypatch.setattr(figures.Figure, "savefig", lambda figure, path, dpi: path.touch())
    plot.write_docs_figures()
    written = {path.name for path in tmp_path.glob("docs/*")}
    assert "tasks.png" in written and written <= {path.name for path in ROOT.glob("docs/*.png")}


def test_a_line_is_the_mean_of_one_scripts_seeds():
    (panel,) = figures.draw_curves(
        [make_result("full", [0, 2]), make_result("no_ca", [5, 5]), make_result("full", [2, 6])]
    ).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in panel.lines}
    assert lines["full, n = 2"] == [[5, 1], [10, 4]] and lines["no_ca, n = 1"] == [[5, 5], [10, 5]]


def test_a_script_has_one_colour_in_all_panels():
    panels = figures.draw_curves(
        [make_result("full", [1]), make_result("no_ca", [1]), make_result("no_ca", [1], "SafetyCarButton1")]
    ).axes
    point, car = ({line.get_label(): line.get_color() for line in panel.lines} for panel in panels)
    assert car["no_ca, n = 1"] == point["no_ca, n = 1"] != point["full, n = 1"]


def test_a_race_is_drawn_against_minutes_and_against_steps():
    ours, theirs = make_result("ours", [3]), make_result("theirs", [1, 9])
    theirs["args"]["total_timesteps"] = 5_500  # so its second entry is cut short
    ours["training"][0]["seconds"], theirs["training"][0]["seconds"] = 120, 600
    theirs["training"][1]["seconds"] = 660
    drawn = [
        [line.get_xydata().tolist() for line in panel.lines] for panel in figures.draw_races([(ours, theirs)]).axes
    ]
    assert drawn == [[[[2, 3]], [[10, 1]]], [[[5, 3]], [[5, 1]]]]
