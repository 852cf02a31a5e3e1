"""Properties of the replay buffer, against a list of all the steps that were added."""

import io
import itertools
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stica_safety_gym as stica

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)
ending_shares = st.sampled_from([0.0, 0.01, 0.25, 0.7, 1.0])  # st.floats fails once a run has flushed subnormals
MAX_STEP_COUNT = 120  # an observation's bytes hold its step


class Step(NamedTuple):
    """The fields of `TransitionBatch`. The values name the step, so a row from another step cannot equal them."""

    logits: float
    last_reward: float
    action: list[float]
    reward: float
    terminated: bool
    episode: int


class Scenario(NamedTuple):
    num_envs: int
    length: int  # of a window
    steps: list[Step]

    @property
    def min_capacity(self):
        return (self.length - 1) * self.num_envs + 1


@st.composite
def generate_scenarios(draw):
    num_envs, length = draw(st.integers(1, 5)), draw(st.integers(1, 6))
    step_count = draw(st.integers((length - 1) * num_envs + 1, MAX_STEP_COUNT))
    endings = itertools.cycle(draw(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=8)))

    def generate_steps(env_index):
        indices = itertools.count(env_index, num_envs)
        for episode in itertools.count(env_index, num_envs):
            (episode_length, terminates), last_reward = next(endings), 0.0
            for t, index in enumerate(itertools.islice(indices, episode_length), 1):
                terminated = terminates and t == episode_length
                yield Step(-index, last_reward, [index, -index], index + 0.5, terminated, episode)
                last_reward = index + 0.5

    envs = [generate_steps(env_index) for env_index in range(num_envs)]
    return Scenario(num_envs, length, [next(envs[index % num_envs]) for index in range(step_count)])


def make_replay(scenario, buffer_size, total_timesteps=MAX_STEP_COUNT):
    args = stica.Args(num_envs=scenario.num_envs, buffer_size=buffer_size, total_timesteps=total_timesteps, num_slots=1)
    replay = stica.ReplayBuffer(args, action_size=2)
    replay.obs.fill_(255)  # no step has this value, so sampling an unwritten row fails
    replay.transitions.terminated.fill_(True)
    return replay


def add_steps(replay, steps):
    for step in steps:
        replay.add(np.full((64, 64, 3), -step.logits, np.uint8), *step._replace(action=torch.tensor(step.action)))


def resume_replay(saved, resumed):
    torch.save(saved.state_dict(), file := io.BytesIO())
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    return resumed


def sample_and_check_windows(replay, scenario, retained, ending_share=0.0, anchor=-1, count=64):
    """Check each column of sampled windows, which must lie in the range of steps `retained`. Returns their steps."""
    rows = replay.sample_sequence_indices(count, scenario.length, ending_share, anchor)
    assert rows.shape == (count, scenario.length) and len(replay) == len(retained)
    indices = replay.obs[:, 0, 0, 0][rows].long()
    assert set(indices.flatten().tolist()) <= set(retained)
    assert (indices.diff() == scenario.num_envs).all()
    assert all((replay.obs[row].numpy() == replay.obs[row, 0, 0, 0].item()).all() for row in rows.unique().tolist())
    for name, actual, column in zip(Step._fields, replay.gather(rows), zip(*scenario.steps, strict=True), strict=True):
        expected = torch.tensor(column)[indices]
        assert (actual == (expected[..., None, None, None] if name == "logits" else expected)).all(), name
    return indices


@seeded
@given(generate_scenarios(), ending_shares, st.data())
def test_a_window_holds_consecutive_retained_steps_of_one_environment(scenario, ending_share, data):
    torch.manual_seed(0)
    capacity = data.draw(st.integers(scenario.min_capacity, len(scenario.steps) + 5))
    add_steps(replay := make_replay(scenario, capacity), scenario.steps)
    retained, anchor = range(len(scenario.steps))[-capacity:], data.draw(st.integers(-min(2, scenario.length), -1))
    sample_and_check_windows(replay, scenario, retained, ending_share, anchor)


@seeded
@given(generate_scenarios(), st.data())
def test_every_retained_window_can_be_sampled(scenario, data):
    torch.manual_seed(0)
    capacity = data.draw(st.integers(scenario.min_capacity, scenario.min_capacity + 20))
    add_steps(replay := make_replay(scenario, capacity), scenario.steps)
    retained = range(len(scenario.steps))[-capacity:]
    indices = sample_and_check_windows(replay, scenario, retained, count=400)
    assert set(indices[:, -1].tolist()) == set(retained[scenario.min_capacity - 1 :])


@seeded
@given(generate_scenarios(), st.data())
def test_ending_windows_lead_to_a_terminal_step_of_their_environment(scenario, data):
    torch.manual_seed(0)
    capacity = data.draw(st.integers(scenario.min_capacity, len(scenario.steps) + 5))
    retained, anchor = range(len(scenario.steps))[-capacity:], data.draw(st.integers(-min(2, scenario.length), -1))
    offset = anchor % scenario.length * scenario.num_envs
    starts = retained[: len(retained) - scenario.min_capacity + 1]
    terminal = data.draw(st.sampled_from(starts)) + offset
    steps = [step._replace(terminated=index == terminal) for index, step in enumerate(scenario.steps)]
    add_steps(replay := make_replay(scenario, capacity), steps)
    indices = sample_and_check_windows(replay, scenario._replace(steps=steps), retained, 1.0, anchor, count=200)
    anchors = indices[:, anchor]
    assert anchors.max() == terminal
    is_clamped = indices[:, 0] == retained.start
    assert (is_clamped | ((terminal - anchors) % scenario.num_envs == 0)).all()


@seeded
@given(generate_scenarios(), ending_shares, st.booleans(), st.data())
def test_a_resumed_replay_keeps_the_newest_steps(scenario, ending_share, lowers_buffer_size, data):
    torch.manual_seed(0)
    step_count = len(scenario.steps)
    resume_step = data.draw(st.integers(0, step_count))
    total_timesteps = data.draw(st.integers(max(resume_step, scenario.min_capacity), MAX_STEP_COUNT))
    buffer_size = data.draw(st.integers(scenario.min_capacity, step_count + 5))
    add_steps(saved := make_replay(scenario, buffer_size, total_timesteps), scenario.steps[:resume_step])
    if lowers_buffer_size:
        buffer_size = data.draw(st.integers(scenario.min_capacity, buffer_size))
    replay = resume_replay(saved, make_replay(scenario, buffer_size))
    if resume_step >= scenario.min_capacity:
        sample_and_check_windows(replay, scenario, range(resume_step)[-buffer_size:], ending_share)
    add_steps(replay, scenario.steps[resume_step:])
    sample_and_check_windows(replay, scenario, range(step_count)[-buffer_size:], ending_share)
