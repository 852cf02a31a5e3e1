"""Statistics over seeds, after Agarwal et al. (2021).

They use numpy alone, since importing scipy.stats takes longer than computing them for 300 runs.
"""

import functools

import numpy as np

RESAMPLE_COUNT = 2_000
TRIM_FRACTIONS = {"mean": 0.0, "interquartile mean": 0.25}  # of the scores, dropped at each end


@functools.cache
def make_resample_weights(run_count: int, trim_fraction: float) -> np.ndarray:
    """Rows of the sorted scores' weights in a trimmed mean: of the sample itself, then of each resample.

    One matrix product then bootstraps every step of a curve.
    """
    resamples = np.sort(np.random.default_rng(0).integers(run_count, size=(RESAMPLE_COUNT, run_count)))
    trimmed_count = int(trim_fraction * run_count)
    kept = np.vstack([np.arange(run_count), resamples])[:, trimmed_count : run_count - trimmed_count]
    return np.array([np.bincount(indices, minlength=run_count) for indices in kept]) / kept.shape[1]


def estimate_interval(scores: np.ndarray, trim_fraction: float) -> np.ndarray:
    """(3, ...) from scores (..., runs): `scipy.stats.trim_mean`, and the ends of its 95% percentile bootstrap interval.

    One run has no interval, and its ends are NaN.
    """
    if scores.shape[-1] == 1:
        return np.multiply.outer([1, np.nan, np.nan], scores[..., 0])
    means = np.sort(scores) @ make_resample_weights(scores.shape[-1], trim_fraction).T
    return np.array([means[..., 0], *np.percentile(means[..., 1:], [2.5, 97.5], axis=-1)])


def compute_win_probability(scores: np.ndarray, other_scores: np.ndarray) -> float:
    """That a random one of `scores` exceeds a random one of `other_scores`. A tie, up to rounding, counts half."""
    is_tie = np.isclose(scores[:, None], other_scores, rtol=1e-9, atol=0)
    return float(np.where(is_tie, 0.5, scores[:, None] > other_scores).mean())
