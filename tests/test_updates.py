"""What the training loop stores, how the replay is sampled, and what each update changes."""

import copy
import threading
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    BOX,
    DISCRETE,
    NO_DEPARTURES,
    OCVRL_DEPARTURES,
    make_agent,
    make_learner_with_replay,
    make_random_latents,
    update_actor_critic,
)

import stica_safety_gym as stica


class CountingEnv(gym.Env):
    """Red is the step index and green the environment's. Episodes have 4 steps, and every second one terminates."""

    def __init__(self, index=0):
        self.index, self.seeds = index, []

    def observe(self):
        return np.full((64, 64, 3), (self.t, self.index, 0), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.seeds.append(seed)
        return self.observe(), {}

    def step(self, action):
        reward, self.t = (self.t + action[0]) / 100, self.t + 1
        done, terminal = self.t == 4, len(self.seeds) % 2 == 1
        info = {"cost": 0.5, "success": done and terminal}
        return self.observe(), reward, done and terminal, done and not terminal, info


def make_learner(**settings):
    """By default, `run_training` makes no update of it."""
    defaults = dict(learning_starts=16, warmup_updates=0, dynamics_warmup_updates=0, updates_per_step=0.0)
    agent = make_agent(**defaults | dict(random_episode_steps=0) | settings)
    return stica.Learner(agent, [CountingEnv(index) for index in range(agent.args.num_envs)])


def run_training(learner):
    run = Mock()
    stica.train(learner, run, threading.Event())
    return run


@pytest.mark.parametrize("num_envs, total_timesteps", [(1, 22), (4, 32), (3, 31), (3, 32), (3, 17)])
def test_each_transition_is_stored_with_its_environment_and_frame(num_envs, total_timesteps):
    learner = make_learner(num_envs=num_envs, total_timesteps=total_timesteps, reward_scale=20.0)
    run_training(learner)
    transitions, obs, step = learner.replay.transitions, learner.replay.obs, torch.arange(total_timesteps)
    env_index, env_step = step % num_envs, step // num_envs
    t, env_episode = env_step % 4, env_step // 4
    assert learner.step == total_timesteps
    assert obs[:, 0, 0, 0].tolist() == t.tolist() and obs[:, 0, 0, 1].tolist() == env_index.tolist()
    assert torch.equal(transitions.episode, env_episode * num_envs + env_index)
    assert torch.equal(transitions.terminated, (t == 3) & (env_episode % 2 == 0))  # a time limit is not terminal
    torch.testing.assert_close(transitions.reward, (20 * (t + transitions.action[:, 0]) / 100).tanh())
    assert torch.equal(transitions.last_reward, transitions.reward.roll(num_envs) * (t > 0))
    torch.testing.assert_close(transitions.logits[16:], learner.agent.encode(obs[16:]), atol=1e-3, rtol=1e-3)


def test_no_two_episodes_share_a_seed(tmp_path):
    learner, eval_env = make_learner(num_envs=3, total_timesteps=30, eval_episodes=3), CountingEnv()
    run_training(learner)
    stica.evaluate(learner.agent, eval_env, tmp_path)
    seeds = eval_env.seeds + [seed for worker in learner.workers for seed in worker.env.unwrapped.seeds]
    assert len(set(seeds)) == len(seeds) == 3 + 3 * 3


def test_episode_totals_are_logged():
    learner = make_learner(total_timesteps=8)
    totals = [call.args[0] for call in run_training(learner).log_episode.call_args_list]
    returns = (6 + learner.replay.transitions.action[:, 0].view(2, 4).sum(1)) / 100
    for actual, episode_return, success in zip(totals, returns.tolist(), [1, 0], strict=True):
        expected = {"return": episode_return, "length": 4, "cost": 2}
        assert dict(actual) == pytest.approx(expected | dict(success=success, success_once=success))


def test_random_episode_steps_truncates_only_random_episodes():
    learner = make_learner(learning_starts=6, total_timesteps=10, random_episode_steps=2)
    run_training(learner)
    assert learner.replay.transitions.episode.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 3, 3]
    assert not learner.replay.transitions.terminated.any()


@pytest.mark.parametrize("random_hold", [1, 4])
def test_random_actions_repeat_random_hold_times_on_average(random_hold):
    (worker,) = make_learner(random_hold=random_hold).workers
    worker.actions = [[2.0, 2.0]]
    resampled = [worker.sample_random_action()[0] != 2 for _ in range(2000)]
    assert np.mean(resampled) == pytest.approx(1 / random_hold, abs=0.03)


def test_exploration_noise_is_correlated_in_time_and_independent_across_environments():
    learner = make_learner(
        num_envs=2,
        learning_starts=0,
        total_timesteps=600,
        buffer_size=600,
        action_std=0.1,
        anneal_to=1.0,
        noise_correlation=0.7,
    )
    learner.agent.encode = lambda obs: torch.zeros(2, 5, 16, 8)
    learner.agent.policy.forward = lambda z: stica.CausalOutput(torch.zeros(2, 2), None, None)
    run_training(learner)
    noise = learner.replay.transitions.action.view(300, 2, 2) / 0.1
    moments = [(noise * other).mean().item() for other in (noise, noise.roll(1, 0), noise.roll(1, 1))]
    assert moments == pytest.approx([1, 0.7, 0], abs=0.2)


@pytest.mark.parametrize("num_envs", [1, 3])
def test_the_update_schedule_counts_the_steps_of_all_environments(num_envs):
    settings = dict(warmup_updates=3, dynamics_warmup_updates=1, updates_per_step=0.25, autoencoder_every=2)
    learner = make_learner(num_envs=num_envs, total_timesteps=41, **settings)
    learner.update_autoencoder, learner.update_world_model, learner.step_optimizers = Mock(), Mock(), Mock()
    run_training(learner)
    assert (learner.update_autoencoder.call_count, learner.step_optimizers.call_count) == (3, (41 - 16) // 4)
    assert [call.args[0] for call in learner.update_world_model.call_args_list][1:] == [True, False] * 3


@pytest.mark.parametrize("total_timesteps, fraction", [(20, 0.6), (40, 0.2), (50, 0.2)])
def test_training_anneals_the_learning_rates_and_the_action_noise(total_timesteps, fraction):
    rates = dict(autoencoder_lr=1.0, dynamics_lr=2.0, policy_lr=3.0, value_lr=4.0)
    learner = make_learner(total_timesteps=total_timesteps, anneal_steps=40, anneal_to=0.2, action_std=0.5, **rates)
    run_training(learner)
    actual = {f"{name}_lr": optimizer.param_groups[0]["lr"] for name, optimizer in learner.optimizers.items()}
    assert actual == pytest.approx({name: fraction * rate for name, rate in rates.items()})
    assert learner.agent.action_std.item() == pytest.approx(fraction * 0.5)


def test_evaluation_takes_the_policys_mean_without_noise():
    agent = make_agent(action_std=0.5)
    torch.nn.init.zeros_(agent.policy.head.weight)
    agent.policy.head.bias.data = torch.tensor([0.25, -3.0])
    assert stica.run_eval_episode(agent, CountingEnv(), seed=0).actions.tolist() == [[0.25, -1]] * 4


def test_evaluation_averages_each_episodes_return_cost_and_success(tmp_path):
    agent = make_agent(eval_episodes=3)
    torch.nn.init.zeros_(agent.policy.head.weight)
    scores = stica.evaluate(agent, CountingEnv(), tmp_path)
    assert scores.pop("returns") == pytest.approx([0.06] * 3)
    assert scores == pytest.approx(
        {"episodes": 3, "failed_episodes": 0, "return": 0.06, "cost": 2, "success": 2 / 3, "success_once": 2 / 3}
    )


def make_replay_of_step_numbers(step_count, terminal_steps=(), num_envs=1):
    """Each row's reward is its step number. The capacity is 200."""
    replay = stica.ReplayBuffer(stica.Args(buffer_size=200, num_envs=num_envs), 2)
    for step in range(step_count):
        replay.add(np.zeros((64, 64, 3), np.uint8), 0, 0, 0, step, step in terminal_steps, 0)
    return replay


@pytest.mark.parametrize("num_envs", [1, 3, 8])
@pytest.mark.parametrize("step_count", [50, 331], ids=["filling", "wrapped"])
def test_windows_hold_consecutive_steps_of_one_environment(num_envs, step_count):
    torch.manual_seed(0)
    replay = make_replay_of_step_numbers(step_count, num_envs=num_envs)
    windows = replay.gather(replay.sample_sequence_indices(5000, 4)).reward
    assert (windows.diff() == num_envs).all()
    assert windows[:, 0].unique().tolist() == list(range(max(0, step_count - 200), step_count - 3 * num_envs))


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("step_count, terminal_step", [(150, 130), (330, 310)], ids=["filling", "wrapped"])
def test_ending_share_of_the_windows_precede_a_terminal_step(num_envs, step_count, terminal_step):
    torch.manual_seed(0)
    replay = make_replay_of_step_numbers(step_count, [terminal_step], num_envs)
    windows = replay.transitions.reward[replay.sample_sequence_indices(8000, 4, ending_share=0.25, anchor=-2)]
    assert (windows.diff() == num_envs).all()
    assert windows[:6000, 0].unique().tolist() == list(range(max(0, step_count - 200), step_count - 3 * num_envs))
    steps_to_terminal = (terminal_step - windows[6000:, -2]) / num_envs
    assert steps_to_terminal.min() == 0 and steps_to_terminal.mean().item() == pytest.approx(6, abs=0.5)
    assert (steps_to_terminal % 1 == 0).float().mean() > 0.99  # in the terminal step's environment


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("terminal_steps", [[], [130], [329]], ids=["none", "oldest", "newest"])
def test_windows_near_terminal_steps_stay_inside_the_replay(terminal_steps, num_envs):
    replay = make_replay_of_step_numbers(330, terminal_steps, num_envs)
    assert (replay.transitions.reward[replay.sample_sequence_indices(500, 4, 1.0)].diff() == num_envs).all()


def capture_input(function_name, update, monkeypatch):
    """The batch that `update()` passes to the script's `function_name`, at which point the update is aborted."""
    monkeypatch.setattr(stica, function_name, mock := Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        update()
    return mock.call_args.args[1]


def test_ending_share_reaches_the_terminal_step_and_no_further(monkeypatch):
    learner = make_learner(ending_share=1.0, batch_size=200, imagination_batch=800, reencode_frames=1000)
    learner.replay = make_replay_of_step_numbers(150, [120])
    context = capture_input("imagine", lambda: update_actor_critic(learner), monkeypatch)
    batch = capture_input("compute_dynamics_loss", lambda: learner.update_world_model(False), monkeypatch)
    assert context.reward[:, -1].max() == 120  # no rollout starts in the next episode
    assert batch.reward[:, -2].max() == 120  # the dynamics' last input


@pytest.mark.parametrize("function_name", ["imagine", "compute_dynamics_loss"])
@pytest.mark.parametrize("reencode_frames", [0, 1000])
def test_reencode_frames_0_encodes_each_batch_with_the_current_encoder(function_name, reencode_frames, monkeypatch):
    learner = make_learner_with_replay(make_agent(reencode_frames=reencode_frames))
    learner.replay.transitions.reward[:20] = torch.arange(20)
    cached = learner.agent.encode(learner.replay.obs[:20])
    learner.agent.encoder = stica.Encoder(learner.args)
    expected = cached if reencode_frames else learner.agent.encode(learner.replay.obs[:20])
    update = update_actor_critic if function_name == "imagine" else lambda learner: learner.update_world_model(False)
    batch = capture_input(function_name, lambda: update(learner), monkeypatch)
    torch.testing.assert_close(batch.logits, expected[batch.reward.long()], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("step_count, expected", [(50, [0, 50]), (330, [130, 330])], ids=["filling", "wrapped"])
def test_the_cache_is_refreshed_in_pieces_that_cycle_through_the_replay(step_count, expected):
    learner, pieces = make_learner(reencode_frames=30), []
    learner.replay = replay = make_replay_of_step_numbers(step_count)
    replay.reencode = lambda agent, rows: pieces.append(replay.transitions.reward[rows].tolist())
    for _ in range(2 * -(-len(replay) // 30)):
        learner.reencode_oldest()
    assert max(map(len, pieces)) == 30 and sum(pieces, []) == 2 * list(range(*expected))


@pytest.mark.parametrize("updates_per_step", [0.2, 1.0])
@pytest.mark.parametrize("settings", [{}, NO_DEPARTURES], ids=["safety gym", "sampled latents"])
def test_the_second_thread_changes_no_result(settings, updates_per_step):
    def train_weights(submit):
        learner = make_learner(num_envs=2, total_timesteps=30, updates_per_step=updates_per_step, **settings)
        for worker in learner.workers:
            worker.replayable = True
        learner.executor.submit = submit
        run_training(learner)
        return learner.agent.state_dict()

    def run_at_once(function, *inputs):
        return Mock(result=Mock(return_value=function(*inputs)))

    def run_when_awaited(function, *inputs):
        return Mock(result=lambda: function(*inputs))

    # These are the two extremes of the threads' timing.
    torch.testing.assert_close(train_weights(run_at_once), train_weights(run_when_awaited), atol=0, rtol=0)


def compute_all_losses(learner):
    agent, rows = learner.agent, torch.arange(15).view(3, 5)
    batch, obs = (
        learner.replay.gather(rows),
        learner.replay.obs[rows[stica.get_autoencoder_slices(agent.args)].flatten()],
    )
    metrics = stica.compute_world_model_loss(agent, batch, obs)
    return metrics | stica.compute_actor_critic_loss(agent, stica.imagine(agent, batch))


@pytest.mark.parametrize("space", [BOX, DISCRETE], ids=["continuous", "discrete"])
@pytest.mark.parametrize("settings", [{}, OCVRL_DEPARTURES, NO_DEPARTURES], ids=["safety gym", "ocvrl", "none"])
def test_each_loss_reaches_only_its_own_parameters(space, settings):
    agent = make_agent(space, entropy_hinge=False, **settings)
    terms, parameters = compute_all_losses(make_learner_with_replay(agent)), dict(agent.named_parameters())

    def find_reached_parameters(loss):
        gradients = torch.autograd.grad(terms[loss], list(parameters.values()), retain_graph=True, allow_unused=True)
        return {name for name, g in zip(parameters, gradients, strict=True) if g is not None and g.any()}

    def get_parameter_names(*networks):
        return {name for name in parameters if name.startswith(networks)}

    assert (
        find_reached_parameters("reconstruction_loss")
        == find_reached_parameters("autoencoder_loss")
        == get_parameter_names("encoder", "decoder")
    )
    assert (
        find_reached_parameters("latent_entropy_loss")
        == find_reached_parameters("latent_cross_loss")
        == get_parameter_names("encoder")
    )
    assert find_reached_parameters("dynamics_loss") == get_parameter_names("dynamics")
    assert find_reached_parameters("policy_loss") == get_parameter_names("policy")
    assert find_reached_parameters("value_loss") == get_parameter_names("value")


@pytest.mark.parametrize("frame_count", [1, 0], ids=["last frame", "all frames"])
def test_j_cross_of_equation_3_pairs_each_frame_with_its_prediction(frame_count):
    agent = make_agent(autoencoder_windows=0, autoencoder_frames=frame_count)
    replay, rows = make_learner_with_replay(agent).replay, torch.tensor([[0, 1, 2], [8, 9, 10]])  # 10 starts an episode
    batch, obs = replay.gather(rows), replay.obs[rows[:, -frame_count:].flatten()]
    agent.sample_latent = torch.exp  # both calls below must see the same latents
    prior = stica.compute_dynamics_loss(agent, batch)[1]
    (first, second), (third, _) = -(batch.logits[:, 1:].exp() * prior).sum((2, 3, 4))
    expected = second / 2 if frame_count else (first + second + third) / 6
    actual = stica.compute_world_model_loss(agent, batch, obs)["latent_cross_loss"]
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-4)


def test_j_cross_moves_the_encoder_in_an_update():
    def compute_encoder_gradient(latent_cross_coef):
        learner = make_learner_with_replay(make_agent(latent_cross_coef=latent_cross_coef))
        learner.update_world_model(with_autoencoder=True)
        return F.normalize(learner.agent.encoder.initial_slots.grad)

    assert torch.equal(compute_encoder_gradient(0.0), compute_encoder_gradient(0.0))
    assert not torch.allclose(compute_encoder_gradient(0.0), compute_encoder_gradient(0.03))


@pytest.mark.parametrize("soap", [True, False], ids=["soap", "adamw"])
def test_each_update_changes_only_its_own_networks(soap):
    learner = make_learner_with_replay(make_agent(soap=soap))

    def find_changed_networks(update, *arguments):
        before = copy.deepcopy(learner.agent.state_dict())
        for _ in range(2):  # SOAP's first step only initialises its preconditioner
            update(*arguments)
        return {
            name.split(".")[0] for name, x in learner.agent.state_dict().items() if not torch.equal(x, before[name])
        }

    assert find_changed_networks(learner.update_autoencoder) == {"encoder", "decoder"}
    assert find_changed_networks(learner.update_world_model, True) == {"encoder", "decoder", "dynamics"}
    assert find_changed_networks(learner.update_world_model, False) == {"dynamics"}
    assert find_changed_networks(update_actor_critic, learner) == {"policy", "value"}


@pytest.mark.parametrize("mask_coef, warm_up, expected", [(1.0, True, True), (0.0, True, False), (1.0, False, False)])
def test_the_clustering_loss_acts_only_in_the_warm_up(mask_coef, warm_up, expected):
    learner = make_learner_with_replay(make_agent(mask_coef=mask_coef, entropy_hinge=True, latent_cross_coef=0.0))
    learner.update_autoencoder() if warm_up else learner.update_world_model(True)
    terms = dict(reconstruction=1, latent_entropy=learner.args.latent_entropy_coef, overlap=mask_coef)
    other_terms = sum(weight * learner.metrics[f"{name}_loss"] for name, weight in terms.items())
    assert (learner.metrics["autoencoder_loss"] != pytest.approx(other_terms, rel=1e-5)) == expected


def test_background_first_fits_the_median_frame_and_changes_nothing_else():
    def start_warm_up(background_first):
        learner = make_learner_with_replay(agent := make_agent(background_first=background_first))
        learner.update_autoencoder = Mock()
        learner.warm_up()
        error = agent.decoder(make_random_latents(1)).background - agent.whitening.median
        return error.abs().mean(), agent.state_dict()

    (fitted_error, fitted), (initial_error, initial) = start_warm_up(True), start_warm_up(False)
    assert fitted_error < 0.02 and initial_error > 0.2
    changed = {name.split(".")[1] for name in initial if not torch.equal(initial[name], fitted[name])}
    assert changed == {"z_bg", "background_position", "background_decoder"}
