import sys

import pytest
import torch
from conftest import TINY

from tools import bench


def test_the_bench_runs_each_part_and_weighs_it_by_how_often_it_runs(monkeypatch):
    monkeypatch.setattr(bench, "RANDOM_STEPS", 30)
    monkeypatch.setattr(bench, "measure_milliseconds", lambda call: (call(), 100.0)[1])
    _, _, *rows, _, _ = bench.bench([*TINY.split(), "--env-id", "objectgoal"]).splitlines()
    environment, *_, step = (float(row.split("|")[2]) for row in rows)
    assert step - environment == pytest.approx(100 / 2 + 0.1 * 300, abs=0.11)  # acting, and an update's three parts


def test_flops_are_counted_forward_and_backward():
    x = torch.ones(10, 10, requires_grad=True)
    assert bench.count_gigaflops(lambda: (x @ x).sum().backward()) == pytest.approx(3 * 2 * 10**3 / 1e9)


def test_the_stock_task_takes_two_steps_for_each_of_the_agents(tmp_path, monkeypatch):
    (tmp_path / "safety_gymnasium.py").write_text(
        "import time, unittest.mock\n"
        "env = unittest.mock.Mock()\n"
        "make, time.perf_counter = {'SafetyCarGoal1Vision-v0': env}.get, lambda: 0.01 * env.step.call_count\n"
    )
    monkeypatch.chdir(tmp_path)
    assert bench.measure_stock_milliseconds(sys.executable, "SafetyCarGoal1", 2) == pytest.approx(20)
    with pytest.raises(ValueError, match="cannot run the stock task"):
        bench.measure_stock_milliseconds(sys.executable, "SafetyPointGoal1", 2)
