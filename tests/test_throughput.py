import pytest
from torch.utils.tensorboard import SummaryWriter

from tools import throughput


def test_the_rate_excludes_the_warm_up_and_the_final_evaluation(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, seconds in {4_900: 1, 5_000: 2, 5_100: 200, 5_500: 205, 5_900: 210, 6_000: 300}.items():
            writer.add_scalar("charts/SPS", 0, step, walltime=seconds)
    assert throughput.compute_steps_per_second(tmp_path) == 80


def test_too_few_steps_are_refused_before_training():
    with pytest.raises(ValueError, match="--steps must be at least 1000, not 5"):
        throughput.compare_throughput(steps=5)
