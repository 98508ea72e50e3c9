"""Numerical references and assertions for comparing results."""

import numpy as np


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def compute_mean_kl(true_logits, logits):
    p, q = log_softmax(true_logits), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(axis=-1).mean()


def assert_bitwise_equal(actual, expected):
    """Compare float32 bit patterns. Unlike `==`, this distinguishes 0 from -0."""
    assert not np.isnan(expected).any()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)
