"""--compile changes the speed alone. The tests marked `cuda` need a GPU; the others show what a CPU can."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from conftest import (
    BOX,
    DISCRETE,
    NO_DEPARTURES,
    OCVRL_DEPARTURES,
    make_agent,
    make_learner_with_replay,
    update_actor_critic,
)

import stica_safety_gym as stica

# Wide noise keeps the rollouts apart after clipping, and the floor keeps rounding errors from being normalised up.
SIZES = dict(batch_size=3, slot_iterations=2, action_std=3.0, advantage_floor=1.0)
PAPER_SHAPE = NO_DEPARTURES | dict(
    autoencoder_windows=0, autoencoder_frames=0, imagination_context=1, norm_adv=False, reencode_frames=0, soap=False
)
CONFIGURATIONS = pytest.mark.parametrize(
    "space, settings",
    [(BOX, {}), (DISCRETE, OCVRL_DEPARTURES), (BOX, PAPER_SHAPE)],
    ids=["safety gym", "ocvrl", "paper"],
)
BFLOAT16_TOLERANCE = 0.15
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def run_every_update(learner):
    """Each metric and each network's gradient, from every compiled function. No optimiser takes a step."""
    agent, results = learner.agent, {}
    updates = dict(
        warmup=learner.update_autoencoder,
        dynamics=functools.partial(learner.update_world_model, False),
        world_model=functools.partial(learner.update_world_model, True),
        actor_critic=functools.partial(update_actor_critic, learner),
    )
    for optimizer in learner.optimizers.values():
        optimizer.step = lambda: None
    for name, update in updates.items():
        torch.manual_seed(1)
        learner.metrics.clear()
        agent.zero_grad()
        update()
        learner.metrics.pop("explained_variance", None)  # a diagnostic, and ill-conditioned on a few rollouts
        results |= {f"{name}: {key}": torch.tensor(value) for key, value in learner.metrics.items()}
        for key, network in agent.named_children():
            if gradients := [p.grad.flatten() for p in network.parameters() if p.grad is not None]:
                results[f"{name}: gradient of {key}"] = torch.cat(gradients)
    logits, action = agent.act(learner.replay.obs[:2].cpu().numpy(), torch.randn(2, agent.action_size))
    return results | dict(probabilities=logits.exp(), action=action)


def count_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def assert_near(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    errors = {key: float((actual[key] - x).norm() / (x.norm() + 0.1)) for key, x in expected.items()}
    if tolerance == BFLOAT16_TOLERANCE:  # rounding changes the mode of an untrained, almost uniform latent
        del errors["action"]
    print("largest error:", max((error, key) for key, error in errors.items()))
    assert not {key: error for key, error in errors.items() if not error <= tolerance}


@CONFIGURATIONS
def test_compiled_updates_equal_the_eager_ones_and_compile_once(space, settings):
    learner = make_learner_with_replay(make_agent(space, **SIZES | settings))
    eager, learner.args.compile, before = run_every_update(learner), True, count_graphs()
    with torch.compiler.set_stance(force_backend="aot_eager"):  # all of the compiler but the kernels; a break raises
        assert_near(run_every_update(learner), eager, 1e-4)
        assert (
            count_graphs() - before == 7
        )  # acting, the warm-up, two world models, the memory, a step and the actor-critic
        learner.agent.action_std.fill_(0.1)  # as annealing does
        learner.replay.add(learner.replay.obs[0].numpy(), *(column[0] for column in learner.replay.transitions))
        with torch._dynamo.config.patch(error_on_recompile=True):
            run_every_update(learner)


@CONFIGURATIONS
def test_bfloat16_layers_leave_the_losses_in_float32_and_near(space, settings, monkeypatch):
    learner = make_learner_with_replay(make_agent(space, **SIZES | settings))
    eager = run_every_update(learner)
    monkeypatch.setattr(stica, "autocast_bfloat16", lambda x: torch.autocast("cpu", torch.bfloat16))
    step_optimizers, dtypes = learner.step_optimizers, set()

    def record_dtypes(metrics):
        dtypes.update(value.dtype for value in metrics.values())
        step_optimizers(metrics)

    learner.step_optimizers = record_dtypes
    mixed = run_every_update(learner)
    assert dtypes | {x.dtype for x in mixed.values()} == {torch.float32}
    assert not torch.equal(mixed["dynamics: dynamics_loss"], eager["dynamics: dynamics_loss"])
    assert_near(mixed, eager, BFLOAT16_TOLERANCE)


@pytest.mark.parametrize(
    "gpu, flags, expected",
    [(True, "", True), (True, "--no-compile", False), (True, "--no-cuda", False), (False, "", False)]
    + [(False, "--compile", True)],
)
def test_the_fast_path_is_the_default_on_a_gpu_alone(gpu, flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    assert stica.parse_args(flags.split())[0].compile == expected


def make_fixed_uniform(x):
    """Replaces `torch.rand_like`. A compiler may reorder a graph's random draws, which would change the latents."""
    return (torch.arange(x.numel(), device=x.device) * 61 % 101 / 101 + 0.005).view(x.shape)


@pytest.mark.cuda
@needs_gpu
@CONFIGURATIONS
@pytest.mark.parametrize("precision, tolerance", [("float32", 0.001), ("bfloat16", BFLOAT16_TOLERANCE)])
def test_a_gpus_fast_path_is_near_its_eager_one(space, settings, precision, tolerance, monkeypatch):
    monkeypatch.setattr(torch, "rand_like", make_fixed_uniform)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    learner = make_learner_with_replay(make_agent(space, **SIZES | settings).cuda())
    eager, learner.args.compile = run_every_update(learner), True
    if precision == "float32":
        monkeypatch.setattr(stica, "autocast_bfloat16", lambda x: torch.autocast("cuda", enabled=False))
    else:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True  # as in a run
    with torch._inductor.config.patch(fallback_random=True):  # the eager path's other draws
        for _ in range(3):  # CUDA graphs warm up, record, then replay
            assert_near(run_every_update(learner), eager, tolerance)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("soap", [True, False], ids=["soap", "adamw"])
@pytest.mark.parametrize("saved_on, loaded_on", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_devices(saved_on, loaded_on, soap, tmp_path):
    saved = make_learner_with_replay(make_agent(**SIZES, soap=soap).to(saved_on))
    for _ in range(2):  # SOAP's first step only initialises its preconditioner
        saved.update_world_model(True)
    stica.save_checkpoint(saved, "stica", tmp_path)
    state, loaded = stica.read_checkpoint(tmp_path), stica.Learner(make_agent(**SIZES, soap=soap).to(loaded_on))
    stica.load_weights(loaded.agent, state)
    loaded.load_state_dict(state)
    for key in ("agent", "replay"):
        torch.testing.assert_close(loaded.state_dict()[key], saved.state_dict()[key], check_device=False)
    for _ in range(2):  # raises if a loss is not finite, or if the optimiser's state is on the wrong device
        loaded.update_world_model(True)


def test_a_missing_compiler_is_named_before_anything_is_written(tmp_path):
    environment = os.environ | dict(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    command = [sys.executable, stica.__file__, "--no-cuda", "--compile"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and "no-such-compiler" in process.stderr and "--no-compile" in process.stderr
    assert "Traceback" not in process.stderr and not (tmp_path / "runs").exists()
