"""Equations 1 to 3, and the autoencoder's departures."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import NO_DEPARTURES, make_agent, make_learner_with_replay, make_random_latents

import stica_safety_gym as stica


def test_encoder_gives_16_categoricals_of_8_for_each_slot(agent):
    logits = agent.encode(torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8))
    assert logits.shape == (2, 5, 16, 8)
    torch.testing.assert_close(logits.exp().sum(-1), torch.ones(2, 5, 16))


def test_slots_compete_for_each_cell():
    attention = make_agent(**NO_DEPARTURES).encoder(torch.randn(2, 3, 64, 64)).attention
    torch.testing.assert_close(attention.sum(1), torch.ones(2, 16 * 16))


def test_each_slot_attention_iteration_changes_the_latents():
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert not torch.allclose(*(make_agent(slot_iterations=count).encoder(images).logits for count in (3, 4)))


def test_only_the_smaller_of_two_slots_with_similar_attention_is_a_duplicate():
    attention = torch.tensor([[[0.3, 0.3, 0, 0], [0.7, 0.7, 0.1, 0], [0, 0, 0.9, 0], [0, 0, 0, 0]]])
    assert stica.find_duplicate_slots(attention, torch.tensor(0.3)).flatten().tolist() == [True, False, False, False]
    assert stica.find_duplicate_slots(attention, torch.tensor(0.05)).flatten().tolist() == [True, False, True, False]


def test_a_duplicate_slot_yields_its_cells_and_has_a_uniform_latent():
    encoder, images = make_agent(**NO_DEPARTURES | dict(merge_threshold=0.3)).encoder, torch.randn(2, 3, 64, 64)
    assert encoder(images).attention.all()
    encoder.merge_threshold.fill_(0.3)  # untrained slots all attend alike, so that only the largest remains
    logits, attention, _ = encoder(images)
    empty_mask = ~attention.any(-1)
    assert empty_mask.sum(1).tolist() == [4, 4] and (attention[~empty_mask] == 1).all()
    assert torch.equal((logits.exp() - 1 / 8).abs().amax((2, 3)) < 1e-6, empty_mask)


def test_merging_starts_halfway_through_the_autoencoders_warm_up():
    learner, thresholds = make_learner_with_replay(make_agent(merge_threshold=0.25, warmup_updates=4)), []
    learner.agent.encoder.merge_threshold.fill_(0.25)  # as after --init-from a run on another scene
    for _ in range(4):
        learner.warm_up()
        thresholds.append(learner.agent.state_dict()["encoder.merge_threshold"].item())
    assert thresholds == [math.inf, math.inf, 0.25, 0.25]


def test_equation_2_by_hand():
    decoder, rgb = make_agent().decoder, torch.rand(1, 2, 3, 64, 64)
    m = torch.tensor([2.0, 5.0]).log().view(1, 2, 1, 1, 1).expand(1, 2, 1, 64, 64)  # the background weighs exp(0)
    frame, _, masks, background = decoder.mix_layers(rgb, m)
    torch.testing.assert_close(masks, m.exp() / 8)
    torch.testing.assert_close(frame, (2 * rgb[:, 0] + 5 * rgb[:, 1] + background) / 8)


def test_each_slot_is_decoded_from_its_own_latent(agent):
    z = make_random_latents(1)
    before, after = agent.decoder(z), agent.decoder(torch.cat([make_random_latents(1)[:, :1], z[:, 1:]], 1))
    assert before.frame.shape == (1, 3, 64, 64) and torch.equal(before.background, after.background)
    assert [torch.equal(before.rgb[:, k], after.rgb[:, k]) for k in range(5)] == [False, True, True, True, True]


def test_the_background_latent_receives_the_reconstruction_gradient(agent):
    posterior = stica.normalize_logits(torch.randn(2, 5, 128))
    metrics = stica.compute_autoencoder_loss(agent, torch.rand(2, 3, 64, 64), posterior, torch.zeros(()))
    assert torch.autograd.grad(metrics["reconstruction_loss"], agent.decoder.z_bg)[0].all()


def test_samples_are_one_hot_with_the_right_frequencies_and_pass_gradients():
    torch.manual_seed(0)
    probs = torch.tensor([0.1, 0.0, 0.6, 0.3])
    logits = probs.log().expand(20_000, 4).clone().requires_grad_()
    z = stica.sample_straight_through(logits)
    assert ((z == 0) | (z == 1)).all() and (z.sum(-1) == 1).all()
    torch.testing.assert_close(z.mean(0), probs, atol=0.01, rtol=0)
    z[0, 2].backward()
    torch.testing.assert_close(logits.grad[0], torch.tensor([-0.06, 0.0, 0.24, -0.18]))


def test_soft_latents_replace_both_the_sample_and_the_mode():
    soft, hard = make_agent(soft_latents=True), make_agent(soft_latents=False)
    logits = stica.normalize_logits(torch.randn(5, 128))
    for z in (soft.imagine_latent(logits), soft.select_latent(logits)):
        torch.testing.assert_close(z, logits.softmax(-1))
    one_hot = 4 * soft.sample_latent(logits) - 3 * logits.softmax(-1)
    torch.testing.assert_close(one_hot, stica.argmax_one_hot(one_hot))
    assert hard.imagine_latent(logits).unique().tolist() == [0, 1]
    sample, mode = hard.sample_latent(logits), hard.select_latent(logits)
    assert torch.equal(mode, F.one_hot(logits.argmax(-1), 8).float())
    assert sample.unique().tolist() == [0, 1] and not torch.equal(sample, mode)


@pytest.mark.parametrize("n", [1, 3, 5])
def test_matching_is_optimal(n):
    torch.manual_seed(n)
    permutations = list(itertools.permutations(range(n)))
    priors, posteriors = -2 * torch.rand(2, 20, n, 16, 8)
    matched = stica.match_slots(priors, posteriors, torch.tensor(permutations))
    for prior, posterior, actual in zip(priors, posteriors, matched, strict=True):
        best = min(permutations, key=lambda permutation: (prior[list(permutation)] - posterior).abs().sum())
        assert torch.equal(actual, prior[list(best)])
    assert torch.equal(stica.match_slots(priors, posteriors, permutations=None), matched)


def compute_loss_of_black_reconstruction(agent, frames, probs=(0.99, 0.01)):
    """Eq. 3 with J_cross = 7, for a decoder that draws black, with two masks of 0.25 that overlap in 16 pixels."""
    masks = torch.zeros(len(frames), 5, 1, 64, 64)
    masks[:, :2, :, :4, :4] = 0.25
    agent.decoder.forward = lambda z: stica.Reconstruction(torch.zeros_like(frames), None, masks, None)
    posterior = F.pad(torch.tensor(probs), (0, 8 - len(probs)), value=1e-30).log().expand(len(frames), 5, 16, 8)
    metrics = stica.compute_autoencoder_loss(agent, frames, posterior, torch.tensor(7.0))
    return {name: value.item() for name, value in metrics.items()}


@pytest.mark.parametrize("hinge, mask_coef", [(True, 0.0), (False, 0.0), (True, 3.0)])
def test_equation_3_by_hand_with_the_normal_likelihood(hinge, mask_coef):
    settings = dict(entropy_hinge=hinge, mask_coef=mask_coef, latent_entropy_coef=5.0, latent_cross_coef=0.03)
    frames = torch.tensor([0.5, 0.25]).view(2, 1, 1, 1).expand(2, 3, 64, 64)
    metrics = compute_loss_of_black_reconstruction(make_agent(**NO_DEPARTURES | settings), frames)

    entropy = -80 * (0.99 * math.log(0.99) + 0.01 * math.log(0.01))
    J_ent = 0.1 - entropy / (80 * math.log(8)) if hinge else -entropy
    J_rec, overlap = 0.5 * (0.5**2 + 0.25**2) / 2 * 3 * 64 * 64, 2 * 16 * 0.25**2
    actual = [metrics[f"{name}_loss"] for name in ("reconstruction", "latent_entropy", "autoencoder")]
    assert actual == pytest.approx([J_rec, J_ent, J_rec + 5 * J_ent + 0.03 * 7 + mask_coef * overlap], rel=1e-5)


def test_the_entropy_hinge_is_zero_above_a_tenth_of_the_maximum():
    metrics = compute_loss_of_black_reconstruction(make_agent(entropy_hinge=True), torch.ones(1, 3, 64, 64), (0.9, 0.1))
    assert metrics["latent_entropy_loss"] == 0


def record_student_t_constants(monkeypatch):
    """The offset and weight of each later call, which are tuned."""
    calls, compute_loss = [], stica.compute_student_t_loss

    def record_call(residuals, offset, weight):
        calls.append((offset, weight))
        return compute_loss(residuals, offset, weight)

    monkeypatch.setattr(stica, "compute_student_t_loss", record_call)
    return calls


def test_equation_3_by_hand_with_the_whitened_student_t_likelihood(monkeypatch):
    agent = make_agent(whitened_loss=True, mask_coef=0.0, latent_entropy_coef=5.0, latent_cross_coef=0.03)
    agent.whitening.matrix.copy_(torch.tensor([1.0, 2.0, 3.0]).diag())
    agent.whitening.median.fill_(0.3)  # the error does not depend on it
    constants = record_student_t_constants(monkeypatch)
    metrics = compute_loss_of_black_reconstruction(
        agent, torch.tensor([0.5, 0.1]).view(2, 1, 1, 1).repeat(1, 3, 64, 64)
    )

    ((offset, weight),) = constants
    J_rec = weight * sum(math.log(1 + 64 * 64 * (1 + 4 + 9) * error**2 / offset) for error in (0.5, 0.1)) / 2
    expected = [J_rec, J_rec + 5 * metrics["latent_entropy_loss"] + 0.03 * 7]
    assert [metrics["reconstruction_loss"], metrics["autoencoder_loss"]] == pytest.approx(expected, rel=1e-5)


def test_whitening_gives_the_residuals_from_the_median_unit_covariance():
    torch.manual_seed(0)
    whitening, background = stica.Whitening(), torch.rand(3, 64, 64)
    residuals = (torch.randn(10, 64, 64, 3) @ torch.tensor([[3.0, 2, 0], [0, 4, 1], [1, 0, 5]])).movedim(-1, 1)
    residuals = torch.cat([residuals, -residuals, 0 * residuals[:1]])
    whitening.fit(background + residuals)
    torch.testing.assert_close(whitening.median, background)
    torch.testing.assert_close(whitening(residuals).transpose(0, 1).flatten(1).cov(), torch.eye(3), atol=0.01, rtol=0)


def test_whitening_bounds_the_gain_of_a_constant_colour():
    whitening = stica.Whitening()
    whitening.fit(torch.zeros(3, 3, 64, 64))
    torch.testing.assert_close(whitening.matrix, torch.eye(3) / whitening.MIN_STD)


def test_overlap_loss_by_hand():
    masks = torch.tensor([[[0.5, 1.0], [0.2, 0.0], [0.1, 0.0]], [[1.0, 0.0], [0.0, 0.7], [0.0, 0.0]]])  # 2 pixels
    expected = 2 * (0.5 * 0.2 + 0.5 * 0.1 + 0.2 * 0.1) / 2  # the second frame's masks are disjoint
    assert stica.compute_overlap_loss(masks.view(2, 3, 1, 1, 2)).item() == pytest.approx(expected)


def test_clustering_loss_by_hand(monkeypatch):
    constants, images = record_student_t_constants(monkeypatch), torch.zeros(1, 3, 64, 64)
    images[0, 0, :4, :4], images[0, 0, :4, 4:8] = 1.0, 3.0  # cells 0 and 1

    def compute_loss(first_slot_cells, second_slot_cells):
        attention = torch.zeros(1, 2, 256)
        attention[0, 0, first_slot_cells], attention[0, 1, second_slot_cells] = 1, 1
        return stica.compute_clustering_loss(attention, images).item()

    actual = [compute_loss([0], [1]), compute_loss([0, 1], []), compute_loss([0], [])]
    offset, weight = constants[0]
    squared_errors = [0, 1**2 + 1**2, 3**2]  # a slot each; one centroid of 2 for both; no slot for cell 1
    assert actual == pytest.approx([weight * math.log1p(error / offset) for error in squared_errors], abs=0.01)


def test_a_pose_is_the_mean_and_standard_deviation_of_the_attended_cells():
    weights = torch.zeros(16, 16)
    weights[[2, 2, 10, 10], [4, 15, 4, 15]] = 0.25  # rows and columns. Cell i is centred at (i - 7.5) / 8.
    position, scale = stica.split_pose(stica.compute_pose(weights.view(1, 1, 256), stica.make_coordinate_grid(16)))
    assert position.flatten().tolist() == pytest.approx([(9.5 - 7.5) / 8, (6 - 7.5) / 8])
    assert scale.flatten().tolist() == pytest.approx([5.5 / 8, 4 / 8], rel=0.01)


def test_a_pose_of_one_cell_has_a_finite_gradient():
    weights = torch.eye(256)[None].requires_grad_()
    stica.compute_pose(weights, stica.make_coordinate_grid(16)).sum().backward()
    assert weights.grad.isfinite().all()


def test_place_in_frame_equals_grid_sample():
    torch.manual_seed(0)
    images, pose = torch.rand(2, 3, 4, 8, 8), torch.rand(2, 3, 4) - 0.5
    position, scale = (x.view(6, 1, 1, 2) for x in stica.split_pose(pose))
    pixels = F.affine_grid(torch.eye(2, 3)[None], (1, 1, 64, 64), align_corners=False)
    expected = F.grid_sample(images.flatten(0, 1), ((pixels - position) / (3 * scale)).tanh(), align_corners=True)
    torch.testing.assert_close(stica.place_in_frame(images, pose).flatten(0, 1), expected)
