"""Time each part of training, on the plain path and on the fast one, and the environment.

    python -m tools.bench --env-id SafetyPointButton1 --preset paper

It takes the scripts' flags. The fast path is timed where a run would use it: on a GPU, or with --compile.
--stock PYTHON also times Safety-Gymnasium's own vision task, in a Python 3.10 that has it with its pinned packages.
"""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import stica_safety_gym
from ablations.launch import USER_ERRORS, select_benchmark_module
from tools.table import format_markdown

RANDOM_STEPS = 500  # per environment
STOCK = """
import sys, time, safety_gymnasium
env, steps = safety_gymnasium.make(sys.argv[1] + "Vision-v0"), int(sys.argv[2])
start_time = time.perf_counter()
env.reset(seed=1)
for _ in range(steps):
    env.step(env.action_space.sample())
print(time.perf_counter() - start_time)
"""


def measure_milliseconds(call: Callable[[], object]) -> float:
    """The median of at least five calls and two seconds. Three calls before them compile, and record CUDA graphs."""
    times: list[float] = []
    while len(times) < 3 + 5 or sum(times[3:]) < 2:
        start_time = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(times[3:])


class NullModuleTracker(contextlib.nullcontext):
    """torch's own tracker fails on a parameter's view under `no_grad`, and only the total is needed."""

    parents = {"Global"}


def count_gigaflops(call: Callable[[], object]) -> float:
    """Of matrix products and convolutions, the optimisers' included."""
    counter: Any = FlopCounterMode(display=False)
    counter.mod_tracker = NullModuleTracker()
    with counter:
        call()
    return counter.get_total_flops() / 1e9


def measure_peak_gigaflops_per_second(device: torch.device) -> float:
    """Of a large float32 matrix product."""
    x = torch.randn(2 * [8192 if device.type == "cuda" else 1024], device=device)
    return 2 * len(x) ** 3 / 1e6 / measure_milliseconds(lambda: x @ x)


def measure_stock_milliseconds(python: str, env_id: str, action_repeat: int) -> float:
    """Of an agent step, which is `action_repeat` of the stock task's."""
    if env_id not in stica_safety_gym.ENV_IDS:
        raise stica_safety_gym.UserError(f"--stock is for Safety Gym's tasks, not for {env_id}")
    steps = action_repeat * RANDOM_STEPS
    child = subprocess.run([python, "-c", STOCK, env_id, str(steps)], capture_output=True, text=True)
    if child.returncode:
        raise stica_safety_gym.UserError(f"{python} cannot run the stock task:\n{child.stderr}")
    return 1000 * float(child.stdout.split()[-1]) / RANDOM_STEPS


def get_training_parts(script: Any, learner: Any) -> dict[str, tuple[Callable[[], object], float]]:
    """Each part of training, and how often it runs per agent step."""
    args, agent, replay = learner.args, learner.agent, learner.replay
    obs = replay.obs[: args.num_envs].cpu().numpy()
    starts = learner.sample_context()
    rate, share = args.updates_per_step, 1 / args.autoencoder_every

    def imagine() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        script.imagine(agent, starts)

    def update_actor_critic() -> None:
        rollout = script.imagine(agent, learner.sample_context())
        learner.step_optimizers(learner.compute_gradients(script.compute_actor_critic_loss, rollout))

    return {
        f"acting, for a batch of {args.num_envs}": (
            functools.partial(agent.act, obs, learner.noise),
            1 / args.num_envs,
        ),
        "autoencoder alone (warm-up)": (learner.update_autoencoder, 0),
        "dynamics alone": (functools.partial(learner.update_world_model, False), rate * (1 - share)),
        "dynamics and autoencoder": (functools.partial(learner.update_world_model, True), rate * share),
        "imagination alone": (imagine, 0),
        "imagination, policy and value": (update_actor_critic, rate),
        f"re-encoding {args.reencode_frames} frames": (learner.reencode_oldest, rate),
    }


def collect_random_steps(script: Any, agent: Any) -> tuple[Any, float]:
    """A learner after the random steps, and the milliseconds per step, with the first resets."""
    args = agent.args
    args.total_timesteps = args.learning_starts = RANDOM_STEPS * args.num_envs
    args.random_episode_steps = 0
    null_run = types.SimpleNamespace(log_episode=lambda _: None, log_and_save=lambda: None)
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(script.make_env(args.env_id, args)) for _ in range(args.num_envs)]
        learner = script.Learner(agent, envs)
        start_time = time.perf_counter()
        script.train(learner, null_run, threading.Event())
        return learner, 1000 * (time.perf_counter() - start_time) / learner.step


def bench(argv: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--stock")
    own, argv = parser.parse_known_args(argv)
    script = select_benchmark_module(argv)
    args, _ = script.parse_args(argv)
    paths = {"Plain": False} | ({"Fast": True} if args.compile else {})
    device = script.configure_torch(args)
    with script.make_env(args.env_id, args) as env:
        # The child process inherits MUJOCO_GL from make_env.
        stock = own.stock and measure_stock_milliseconds(own.stock, args.env_id, args.action_repeat)
        torch.manual_seed(args.seed)
        agent = script.Agent(args, env.action_space).to(device)
    learner, env_step = collect_random_steps(script, agent)
    agent.whitening.fit(agent.preprocess_obs(learner.replay.obs[:RANDOM_STEPS]))
    learner.replay.reencode(agent)

    columns, args.compile, peak = [], False, measure_peak_gigaflops_per_second(device)
    gigaflops = {name: count_gigaflops(call) for name, (call, _) in get_training_parts(script, learner).items()}
    for args.compile in paths.values():
        torch.backends.cuda.matmul.allow_tf32 = args.compile
        column, total = {"environment, with its resets": env_step}, env_step
        for name, (call, per_step) in get_training_parts(script, learner).items():
            column[name] = measure_milliseconds(call)
            total += per_step * column[name]
        columns.append(column | {"one agent step, with its share of the updates, in one thread": total})
    rows = [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]]
    if stock:
        rows.insert(0, ["stock environment, with its resets", *(f"{stock:.1f}" for _ in columns)])
    for row in rows:
        count = gigaflops.get(row[0])
        row += ["", ""] if count is None else [f"{count:.2f}", f"{1000 * count / peak:.1f}"]
    headings = [*(f"{name}, ms" for name in paths), "GFLOP", f"ms at the peak of {peak:.0f} GFLOP/s"]
    table = format_markdown([f"{args.env_id}, {args.preset}", *headings], rows)
    if device.type == "cuda":
        return f"{table}\n\n{torch.cuda.get_device_name()}, peak {torch.cuda.max_memory_reserved() / 1e9:.1f} GB"
    return f"{table}\n\n{torch.cpu.get_capabilities()['cpu_name']}, --threads {args.threads}"


if __name__ == "__main__":
    try:
        print(bench(sys.argv[1:]))
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
