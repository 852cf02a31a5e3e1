"""Equations 6 to 8, and A2C in imagination."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import BOX, DISCRETE, make_agent, make_random_latents

import stica_safety_gym as stica


def test_equations_6_and_7_by_hand():
    influence = stica.compute_causal_influence(torch.tensor([[0.5, 0.25]]))
    # The target reads slot j by p_j, no slot reads the target, and slot i reads slot j by p_i p_j + (1-p_i)(1-p_j).
    torch.testing.assert_close(influence[0], torch.tensor([[1, 0.5, 0.25], [0, 0.5, 0.5], [0, 0.5, 0.625]]))


def test_equation_8_by_hand():
    q = torch.ones(1, 1, 3, 4)
    k = torch.tensor([0, math.log(2), math.log(4)])[:, None].expand(1, 1, 3, 4) / 2  # softmax(qk / 2) is 1 : 2 : 4
    expected = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [0, 1 / 3, 2 / 3], [0, 2 / 7, 5 / 7]])
    torch.testing.assert_close(make_agent().policy.compute_attention(q, k, torch.tensor([[0.5, 0.25]]))[0, 0], expected)


def test_the_last_layers_shortcut_equals_equation_8_on_all_tokens():
    network, z = make_agent().policy, make_random_latents(8)
    p, target_attention = network.causality(z.flatten(-2))[..., 0].sigmoid(), []
    x = torch.cat([network.target.expand(8, 1, -1), network.embed_slot(z.flatten(-2))], 1)
    for block in network.blocks:
        q, k, v = block.project_qkv(x)
        attention = network.compute_attention(q, k, p)
        x = block.apply_residual_and_ffn(x, attention @ v)
        target_attention.append(attention[:, :, 0, 1:])
    expected = network.head(network.norm(x[:, 0])), p, torch.cat(target_attention, 1).mean(1)
    torch.testing.assert_close(network(z), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("network", ["policy", "value"])
def test_a_slot_with_score_zero_has_no_effect(agent, network):
    network = getattr(agent, network)
    network.causality.forward = lambda slots: torch.tensor([[1.0, -1, 1, -1, 1]])[..., None] * math.inf
    z, affects = make_random_latents(1), []
    for k in range(5):
        other = z.clone()
        other[:, k] = make_random_latents(1)[:, k]
        affects.append(not torch.allclose(network(z).output, network(other).output, atol=1e-4, rtol=0))
    assert affects == [True, False, True, False, True]


def test_slot_order_changes_neither_policy_nor_value(agent):
    z, order = make_random_latents(8), [3, 0, 4, 1, 2]
    for network in (agent.policy, agent.value):
        output, scores, attention = network(z)
        expected = (output, scores[:, order], attention[:, order])
        torch.testing.assert_close(network(z[:, order]), expected, atol=1e-4, rtol=1e-4)


def test_gae_by_hand():
    reward, value = torch.tensor([[1.0, 2, 3]] * 2), torch.tensor([[1.0, 2, 4, 8]] * 2)
    discount = torch.tensor([[0.5, 0.5, 0.5], [0.5, 0.0, 0.5]])
    truncated = [1 + 0.25 * (2 + 0.25 * 3), 2 + 0.25 * 3, 3]  # deltas 1, 2, 3: the last counts the value 8
    terminated = [1 + 0.25 * 0, 0, 3]  # deltas 1, 0, 3: nothing after step 1 flows back
    assert stica.compute_gae(reward, discount, value, 0.5).tolist() == [truncated, terminated]


def compute_loss_on_outputs(agent, output, value, action, reward, discount):
    """The A2C metrics, for networks that give `output` (B, H, A) and `value` (B, H + 1)."""
    agent.policy.forward = lambda z: stica.CausalOutput(output.flatten(0, 1), None, None)
    agent.value.forward = lambda z: stica.CausalOutput(value.view(-1, 1), None, None)
    return stica.compute_actor_critic_loss(
        agent, stica.Rollout(make_random_latents(*value.shape), action, reward, discount)
    )


@pytest.mark.parametrize("space", [BOX, gym.spaces.Discrete(2)], ids=["continuous", "discrete"])
def test_a2c_by_hand(space):
    agent = make_agent(space, paired_rollouts=False, norm_adv=False, gae_lambda=0.5, action_std=0.5, ent_coef=0.1)
    output, value = torch.zeros(1, 3, 2, requires_grad=True), torch.tensor([[1.0, 2, 4, 8]], requires_grad=True)
    action, reward, discount = torch.tensor([[[1.0, 0]] * 3]), torch.tensor([[1.0, 2, 3]]), torch.full((1, 3), 0.5)
    metrics = compute_loss_on_outputs(agent, output, value, action, reward, discount)
    (metrics["policy_loss"] + metrics["value_loss"]).backward()

    advantage, weight = torch.tensor([1.6875, 2.75, 3]), torch.tensor([1, 0.5, 0.25])  # as in test_gae_by_hand
    if agent.discrete:
        log_prob, entropy_bonus, score = -math.log(2), 0.1 * math.log(2), torch.tensor([0.5, -0.5])
    else:
        log_prob, entropy_bonus, score = -2 - math.log(2 * math.pi * 0.5**2), 0, torch.tensor([1 / 0.5**2, 0])
    torch.testing.assert_close(metrics["policy_loss"], -(weight * (advantage * log_prob + entropy_bonus)).mean())
    torch.testing.assert_close(metrics["value_loss"], 0.5 * (weight * advantage**2).mean())
    torch.testing.assert_close(output.grad[0], -(weight * advantage)[:, None] * score / 3)
    # Descent raises each value towards its λ-return, and the bootstrap value is a constant.
    torch.testing.assert_close(value.grad[0], F.pad(-weight * advantage / 3, (0, 1)))


def compute_effective_advantages(reward, **settings):
    """The factor of each step's score function in the policy gradient, for a value of 0, λ = 0 and no discount."""
    agent, output = make_agent(action_std=1.0, gae_lambda=0.0, **settings), torch.zeros(*reward.shape, 2)
    value, action, discount = F.pad(0 * reward, (0, 1)), torch.ones_like(output), torch.ones_like(reward)
    loss = compute_loss_on_outputs(agent, output.requires_grad_(), value, action, reward, discount)["policy_loss"]
    return -reward.numel() * torch.autograd.grad(loss, output)[0][..., 0]


def test_norm_adv_subtracts_the_mean_and_divides_by_the_standard_deviation():
    reward = torch.tensor([[9.0, 9], [13, 13]])
    actual = compute_effective_advantages(reward, norm_adv=True, advantage_floor=1e-9, paired_rollouts=False)
    torch.testing.assert_close(actual, torch.tensor([[-1.0, -1], [1, 1]]))


def test_the_advantage_floor_limits_the_gain_on_small_advantages():
    reward = torch.tensor([[-1e-4], [1e-4]])
    actual = compute_effective_advantages(reward, norm_adv=True, advantage_floor=0.01, paired_rollouts=False)
    torch.testing.assert_close(actual, reward / (1e-4 + 0.01))


def test_paired_rollouts_give_an_unbiased_gradient_after_their_states_diverge():
    """In step 1, the two rollouts of a pair are in states whose rewards are +action and -action."""
    torch.manual_seed(0)
    agent = make_agent(paired_rollouts=True, norm_adv=False, action_std=1.0, gae_lambda=0.0)
    noise, output = torch.randn(2000, 2, 2), torch.zeros(4000, 2, 2, requires_grad=True)
    action, slope = torch.cat([noise, -noise]), torch.tensor([1.0, -1]).repeat_interleave(2000)
    reward = F.pad((slope * action[:, 1, 0])[:, None], (1, 0))
    metrics = compute_loss_on_outputs(agent, output, torch.zeros(4000, 3), action, reward, torch.ones(4000, 2))
    gradient = -8000 * torch.autograd.grad(metrics["policy_loss"], output)[0][:, 1, 0]
    assert gradient.view(2, -1).mean(1).tolist() == pytest.approx([1, -1], abs=0.1)


def test_a_mean_outside_the_action_bounds_is_penalised():
    output, zeros = torch.tensor([[[1.5, 0.9]], [[-1.5, -0.9]]], requires_grad=True), torch.zeros(2, 1)
    agent = make_agent(paired_rollouts=False, habit_coef=0.0)
    metrics = compute_loss_on_outputs(agent, output, torch.zeros(2, 2), output.detach(), zeros, zeros)
    assert torch.autograd.grad(metrics["policy_loss"], output)[0].sign().flatten().tolist() == [1, 0, -1, 0]


def test_action_consistency_loss_masks_high_value_states():
    output, zeros = torch.tensor([[[0.9, 0.2]], [[0.1, 0.2]], [[-0.7, 0.8]]]), torch.zeros(3, 1)
    agent, value = make_agent(paired_rollouts=False, habit_coef=0.1, action_std=0.5), F.pad(zeros, (0, 1))
    value[2] = 1  # the reward below equals the value, so every advantage is 0
    metrics = compute_loss_on_outputs(agent, output, value, output, value[:, :1], zeros)
    torch.testing.assert_close(metrics["policy_loss"], torch.tensor(0.1 / 0.5 * 2 * 0.4**2 / 3))


def test_each_paired_rollouts_baseline_is_the_mean_of_the_other_pair_from_its_start():
    reward = torch.tensor([1.0, 100, 2, 200, 5, 500, 10, 1000])[:, None]  # two starts; rows i and i + 4 are a pair
    actual = compute_effective_advantages(reward, paired_rollouts=True, norm_adv=False)
    torch.testing.assert_close(actual[:, 0], torch.tensor([-5.0, -500, -1, -100, -1, -100, 7, 700]))


def make_context(agent, count):
    logits, zeros = stica.normalize_logits(torch.randn(count, 3, 5, 128)), torch.zeros(count, 3)
    return stica.TransitionBatch(logits, zeros, torch.zeros(count, 3, agent.action_size), zeros, zeros, zeros)


def get_action_noise(agent, rollout):
    mean = agent.policy(rollout.z[:, :-1].flatten(0, 1)).output.view_as(rollout.action)
    return (rollout.action - mean) / agent.action_std


def test_paired_rollouts_share_a_start_and_have_opposite_noise():
    agent = make_agent(paired_rollouts=True)
    rollout = stica.imagine(agent, make_context(agent, 3))
    assert torch.equal(rollout.z[:, 0], torch.cat(4 * [rollout.z[:3, 0]]))
    noise = get_action_noise(agent, rollout)
    torch.testing.assert_close(noise[:6], -noise[6:], atol=1e-3, rtol=0)
    assert (noise[:3].abs() - noise[3:6].abs()).std() > 0.2  # the two pairs are independent


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_imagined_noise_is_standard_normal_with_the_set_correlation(correlation):
    agent = make_agent(paired_rollouts=False, noise_correlation=correlation, imagination_horizon=3)
    noise = get_action_noise(agent, stica.imagine(agent, make_context(agent, 500)))
    expected = correlation ** (torch.arange(3)[:, None] - torch.arange(3)).abs()
    torch.testing.assert_close(noise.transpose(0, 1).flatten(1).cov(), expected, atol=0.15, rtol=0)


@pytest.mark.parametrize("space, paired", [(BOX, True), (BOX, False), (DISCRETE, False)])
def test_the_policy_learns_the_action_that_the_world_model_rewards(space, paired):
    agent = make_agent(space, paired_rollouts=paired, imagination_horizon=2, norm_adv=True, ent_coef=0.01)
    for network in (agent.policy, agent.value):
        torch.nn.init.zeros_(network.head.weight)

    def predict_step(last_reward, z, action, episode, memory=None):
        prediction = stica.Prediction((z + 1e-9).log(), action[..., 1] - action[..., 0], torch.zeros_like(last_reward))
        return prediction, stica.Memory(episode, [z], [z])

    agent.dynamics.forward = predict_step
    optimizer = torch.optim.Adam(agent.policy.parameters(), 3e-3)
    for _ in range(25):
        optimizer.zero_grad()
        stica.compute_actor_critic_loss(agent, stica.imagine(agent, make_context(agent, 16)))["policy_loss"].backward()
        optimizer.step()
    assert stica.imagine(agent, make_context(agent, 64)).reward.mean() > 0.7


def test_actions_reach_the_environment_in_its_own_units():
    box = make_agent(gym.spaces.Box(np.float32([0, -4]), np.float32([10, 0])))
    assert box.to_env_action(torch.tensor([-1.0, 0.5])).tolist() == [0, -1]
    assert make_agent(gym.spaces.Discrete(3, start=5)).to_env_action(torch.tensor([0.0, 0, 1])) == 7


@pytest.mark.parametrize("history_length", [2, 4, 8])
def test_imagination_equals_one_pass_over_the_real_and_imagined_steps(history_length):
    agent = make_agent(history_length=history_length, paired_rollouts=False, soft_latents=True, value_correction=False)
    context = make_context(agent, 3)._replace(last_reward=torch.randn(3, 3), action=torch.rand(3, 3, 2))
    rollout = stica.imagine(agent, context)
    rewards = torch.cat([context.last_reward, rollout.reward[:, :-1]], 1)
    z = torch.cat([context.logits.exp(), rollout.z[:, 1:-1]], 1)
    actions = torch.cat([context.action[:, :-1], rollout.action.clamp(-1, 1)], 1)
    prediction, _ = agent.dynamics(rewards, z, actions, torch.zeros_like(rewards))
    expected = [x[:, 2:] for x in (prediction.logits.exp(), prediction.reward, prediction.discount_logit.sigmoid())]
    torch.testing.assert_close([rollout.z[:, 1:], rollout.reward, rollout.discount], expected, atol=1e-4, rtol=1e-4)
