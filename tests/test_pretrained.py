"""The trained agents that we ship, and the tool that writes them."""

import contextlib
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import TINY, assert_acts_as_recorded

import stica_ocvrl
from tools import agents, export

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "variant, env_id",
    [
        ("stica", "SafetyPointButton1"),
        *(("stica", env_id) for env_id in ("ObjectGoal", "ObjectInteraction", "ObjectReaching")),
        *(("salient", env_id) for env_id in ("SafetyPointButton1", "ObjectGoal", "ObjectReaching")),
    ],
)
def test_a_shipped_agent_is_the_reported_one_and_acts_as_recorded(variant, env_id):
    prefix = "" if variant == "stica" else f"{variant}/"
    directory = ROOT / f"pretrained/{prefix}{env_id}"
    assert_acts_as_recorded(directory)
    (reported,) = ROOT.glob(f"results/{prefix}tasks/{env_id}__*__1.json")
    state = stica_ocvrl.read_checkpoint(directory)
    assert state["variant"] == variant
    assert state["progress"]["evaluations"] == json.loads(reported.read_text())["evaluations"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    stica_ocvrl.main([*TINY.split(), "--output-dir", str(directory := tmp_path_factory.mktemp("runs"))])
    (run,) = directory.glob("*__*")
    return run


@pytest.fixture
def run(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return finished_run.copy("run")


@contextlib.contextmanager
def edit_checkpoint(run):
    yield (state := torch.load(run / "checkpoint.pt"))
    torch.save(state, run / "checkpoint.pt")


def test_an_export_scores_like_its_run_keeps_its_code_and_overwrites_nothing(run, capsys):
    export.export(run, exported := Path("my agent"))
    assert_acts_as_recorded(exported)
    assert (exported / "result.json").read_text() == (run / "result.json").read_text()
    (code,) = json.loads((exported / "result.json").read_text())["code"]
    assert (exported / code["directory"] / "stica_ocvrl.py").read_bytes() == (ROOT / "stica_ocvrl.py").read_bytes()
    with pytest.raises(FileExistsError):
        export.export(run, run)
    scores = []
    for directory in (run, exported):
        stica_ocvrl.main(["--evaluate", str(directory)])
        scores.append(capsys.readouterr().out.splitlines()[-1])
    assert scores[0] == scores[1] and json.loads(scores[0])["step"] == 80
    with pytest.raises(stica_ocvrl.UserError, match="weights alone"):
        stica_ocvrl.main(["--resume", "my agent"])


@pytest.mark.parametrize("step, learning_starts, expected", [(70, 30, []), (40, 30, [40]), (40, 40, [])])
def test_an_export_has_scores_only_if_the_last_is_of_its_weights(run, step, learning_starts, expected, capsys):
    with edit_checkpoint(run) as state:  # result.json keeps the score of step 80
        state["replay"]["count"], state["args"]["learning_starts"] = step, learning_starts
        state["progress"]["evaluations"].pop()
    export.export(run, exported := Path("exported"))
    assert ("were not evaluated" in capsys.readouterr().err) == (not expected)
    for saved in (
        json.loads((exported / "result.json").read_text()),
        stica_ocvrl.read_checkpoint(exported)["progress"],
    ):
        assert [entry["step"] for entry in saved["evaluations"]] == expected


@pytest.mark.parametrize("variant", ["stica", "payload"])
def test_an_export_imports_neither_the_runs_environment_nor_its_variant(run, variant, monkeypatch):
    for directory in (run, *run.glob("code/*")):
        (directory / "payload.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(run)
    with edit_checkpoint(Path()) as state:
        state["args"]["env_id"], state["variant"] = "payload:Task-v0", variant
    export.export(Path(), exported := Path("../exported"))
    assert stica_ocvrl.read_checkpoint(exported)["action_space"] == dict(n=4, start=0)
    assert (exported / "recorded.npz").exists() == (variant == "stica")


def test_a_failed_export_leaves_nothing(run, monkeypatch):
    monkeypatch.setattr(np, "savez_compressed", Mock(side_effect=OSError("no space left")))
    with pytest.raises(OSError, match="no space left"):
        export.export(run, Path("exported"))
    assert list(Path().iterdir()) == [run]


def test_a_run_of_an_earlier_format_is_exported(tmp_path):
    export.export(ROOT / "tests/checkpoint_format_1", tmp_path / "exported")
    assert_acts_as_recorded(tmp_path / "exported")
    assert "variant" not in json.loads((tmp_path / "exported/result.json").read_text())


def test_a_variant_name_that_is_no_script_in_ablations_is_refused():
    with pytest.raises(stica_ocvrl.UserError, match="has no script in"):
        agents.load_variant("json", stica_ocvrl)
