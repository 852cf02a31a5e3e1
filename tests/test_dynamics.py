"""Equations 4 and 5."""

import math

import pytest
import torch
from conftest import make_agent, make_random_latents

import stica_safety_gym as stica

T = 9  # more than the context length


def make_inputs():
    return [torch.randn(2, T), make_random_latents(2, T), torch.randn(2, T, 2)]


def make_episode_ids(reset_at=T):
    return (torch.arange(T) >= reset_at).long().expand(2, T)


def get_tensors(prediction):
    return [x for x in prediction if x is not None]


def find_changed_steps(agent, tokens, other, episode):
    before, after = (get_tensors(agent.dynamics(*x, episode)[0]) for x in (tokens, other))
    return [t for t in range(T) if not all(torch.equal(a[:, t], b[:, t]) for a, b in zip(before, after, strict=True))]


@pytest.mark.parametrize("token", range(3), ids=["reward", "slots", "action"])
def test_nothing_attends_to_the_future_or_across_a_reset(agent, token):
    tokens = make_inputs()
    other = [x.clone() for x in tokens]
    other[token][:, 3] = make_inputs()[token][:, 3]
    assert find_changed_steps(agent, tokens, other, make_episode_ids()) == [3, 4, 5, 6, 7, 8]
    assert find_changed_steps(agent, tokens, other, make_episode_ids(reset_at=5)) == [3, 4]


@pytest.mark.parametrize("history_length", [2, 4])
def test_one_layer_sees_history_length_steps(history_length):
    agent, tokens = make_agent(dynamics_layers=1, history_length=history_length), make_inputs()
    other = [x.clone() for x in tokens]
    other[0][:, 3] += 1
    assert find_changed_steps(agent, tokens, other, make_episode_ids()) == list(range(3, 3 + history_length))


def test_slots_see_the_action_of_their_own_step(agent):
    reward, z, action = make_inputs()
    left, right = (agent.dynamics(reward, z, a, make_episode_ids())[0].logits[:, 0] for a in (action, -action))
    assert not torch.allclose(left, right)


def test_slot_order_permutes_the_predictions(agent):
    reward, z, action = make_inputs()
    permutations = torch.rand(2, T, 5).argsort(-1)[..., None, None]  # another order at every step
    original, _ = agent.dynamics(reward, z, action, make_episode_ids())
    shuffled, _ = agent.dynamics(reward, z.take_along_dim(permutations, 2), action, make_episode_ids())
    expected = original._replace(logits=original.logits.take_along_dim(permutations, 2))
    torch.testing.assert_close(shuffled, expected, atol=1e-4, rtol=1e-4)


def test_the_order_of_earlier_steps_matters():
    agent, tokens = make_agent(dynamics_layers=1), make_inputs()  # with one layer, only the position code can tell
    swapped = [x[:, [1, 0, *range(2, T)]] for x in tokens]
    a, b = (agent.dynamics(*x, make_episode_ids())[0].discount_logit[:, 2] for x in (tokens, swapped))
    assert (a - b).abs().max() > 1e-4


@pytest.mark.parametrize("chunks", [[1] * T, [3, 1, 5]])
def test_steps_with_memory_equal_the_full_pass(agent, chunks):
    tokens, memory, chunk_outputs = [*make_inputs(), make_episode_ids(reset_at=7)], None, []
    for chunk in zip(*(x.split(chunks, 1) for x in tokens), strict=True):
        prediction, memory = agent.dynamics(*chunk, memory)
        chunk_outputs.append(get_tensors(prediction))
    stepwise = [torch.cat(x, 1) for x in zip(*chunk_outputs, strict=True)]
    torch.testing.assert_close(stepwise, get_tensors(agent.dynamics(*tokens)[0]), atol=1e-4, rtol=1e-4)


def test_equation_5_by_hand():
    agent = make_agent(gamma=0.9, reward_coef=10.0, discount_coef=50.0)
    z = make_random_latents(1, 3)
    # The prediction gives the true class a half, with its slots in another order. Step 1 ends the episode.
    logits = (0.5 * z[:, 1:] + 0.5 / 7 * (1 - z[:, 1:])).log().flip(2)
    prediction = stica.Prediction(logits, torch.tensor([[0.0, 0.0]]), torch.full((1, 2), math.log(4)))
    agent.dynamics.forward = lambda *_: (prediction, None)
    batch = stica.TransitionBatch(
        logits=(z + 1e-30).log(),
        last_reward=torch.zeros(1, 3),
        action=torch.zeros(1, 3, 2),
        reward=torch.tensor([[1.0, 3.0, 99.0]]),
        terminated=torch.tensor([[False, True, False]]),
        episode=torch.tensor([[0, 0, 1]]),
    )
    J_cross, J_rew = 80 * math.log(2) / 2, 0.5 * (1 + 9) / 2
    J_dis = -(0.9 * math.log(0.8) + 0.1 * math.log(0.2) + math.log(0.2)) / 2
    assert stica.compute_dynamics_loss(agent, batch)[0]["dynamics_loss"].item() == pytest.approx(
        J_cross + 10 * J_rew + 50 * J_dis
    )


def test_a_slots_error_grows_logarithmically_past_the_outlier_scale():
    def compute_loss(outlier_scale):
        agent, zeros = make_agent(outlier_scale=outlier_scale, value_correction=False), torch.zeros(1, 2)
        prediction = stica.Prediction(prior, zeros[:, :1], zeros[:, :1])
        agent.dynamics.forward = lambda *_: (prediction, None)
        batch = stica.TransitionBatch((z + 1e-30).log(), zeros, torch.zeros(1, 2, 2), zeros, zeros.bool(), zeros)
        return stica.compute_dynamics_loss(agent, batch)[0]["dynamics_loss"].item()

    z, true_class_probs = make_random_latents(1, 2), torch.tensor([0.999, 0.999, 0.99, 0.9, 0.2])[:, None, None]
    prior = (true_class_probs * z[:, 1:] + (1 - true_class_probs) / 7 * (1 - z[:, 1:])).log()
    divergences = [-16 * math.log(p) for p in true_class_probs.flatten().tolist()]
    expected = sum(2 * math.log(1 + divergence / 2) - divergence for divergence in divergences)
    assert compute_loss(2.0) - compute_loss(0.0) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("soft_latents, noiseless", [(True, True), (True, False), (False, True)])
def test_noiseless_dynamics_reads_probabilities_and_copies_them_by_default(soft_latents, noiseless):
    agent, zeros = make_agent(soft_latents=soft_latents, noiseless_dynamics=noiseless), torch.zeros(1, 2)
    for parameter in agent.dynamics.latent_predictor[-1].parameters():
        torch.nn.init.zeros_(parameter)
    logits = stica.normalize_logits(2 * torch.randn(1, 1, 5, 128)).expand(1, 2, -1, -1, -1)
    batch = stica.TransitionBatch(logits, zeros, torch.zeros(1, 2, 2), zeros, zeros.bool(), zeros)
    prior = stica.compute_dynamics_loss(agent, batch)[1]
    assert torch.allclose(prior.exp(), logits[:, 1:].exp(), atol=1e-3) == (soft_latents and noiseless)


def test_rotary_slots_learn_the_positions_that_rotate_the_attention():
    agent = make_agent(rotary_slots=True)
    agent.dynamics(*make_inputs(), make_episode_ids())[0].logits.exp().square().sum().backward()
    sum(network(make_random_latents(2)).output.sum() for network in (agent.policy, agent.value)).backward()
    for network in (agent.dynamics, agent.policy, agent.value):
        assert network.pose.weight.grad.abs().sum(1).bool().tolist() == [True, True, False, False]  # x and y


def test_the_correction_regresses_on_the_value_that_the_prior_misses():
    agent, zeros, correction = make_agent(), torch.zeros(1, 3), torch.zeros(1, 3, requires_grad=True)
    goal, empty = make_random_latents(2)
    z = torch.stack([empty, goal, empty, goal])[None]  # a goal appears, disappears, and begins the next episode
    prior = (empty + 1e-30).log().expand(1, 3, -1, -1, -1)
    agent.dynamics.forward = lambda *_: (stica.Prediction(prior, zeros, zeros, None, correction), None)
    column, episode = torch.zeros(1, 4), torch.tensor([[0, 0, 0, 1]])
    batch = stica.TransitionBatch((z + 1e-30).log(), column, torch.zeros(1, 4, 2), column, column.bool(), episode)
    stica.compute_dynamics_loss(agent, batch)[0]["dynamics_loss"].backward()
    gain = (agent.value(goal[None]).output - agent.value(empty[None]).output).item()
    assert abs(gain) > 0.01 and (-3 / 10 * correction.grad[0]).tolist() == pytest.approx([gain, 0, 0], abs=1e-4)


def test_a_two_hot_reward_is_best_at_the_mean_reward():
    agent = make_agent(two_hot_reward=True)
    rewards, zeros = torch.tensor([[1.0, 0.6, -0.4, 0.0, 99.0]]), torch.zeros(1, 5)
    batch = stica.TransitionBatch(
        torch.randn(1, 5, 5, 16, 8), zeros, torch.zeros(1, 5, 2), rewards, zeros.bool(), zeros
    )
    head = agent.dynamics.reward_predictor[-1]
    torch.nn.init.zeros_(head.weight)
    head.bias.data = 4 + torch.tensor([0.1 / 0.5, 0.4 / 0.5]).log()  # the four rewards' mean shares of -1, 1 and 0

    J_rew = stica.compute_dynamics_loss(agent, batch)[0]["reward_loss"]
    assert J_rew.item() == pytest.approx(-sum(p * math.log(p) for p in (0.1, 0.4, 0.5)))
    torch.testing.assert_close(torch.autograd.grad(J_rew, head.bias)[0], torch.zeros(2))
    torch.testing.assert_close(agent.dynamics(*make_inputs(), make_episode_ids())[0].reward, torch.full((2, T), 0.3))
