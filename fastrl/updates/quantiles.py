"""Quantile regression (Dabney et al. 2018, arXiv 1710.10044)."""

import numpy as np

from fastrl.graphs.library import Tensor, tf


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss (eq. 10, with kappa = 1), summed over its `quantiles` and averaged over its `targets`.

    Both are (rows, any number). Column i of M quantiles has the level (i + 1/2) / M, whatever its value.
    """
    count = quantiles.shape[1]
    levels = (np.arange(count, dtype=np.float32)[:, None, None] + 0.5) / count
    # (quantiles, targets, rows): the rows come last, where they fill the kernel's vectors.
    errors = tf.transpose(targets)[None] - tf.transpose(quantiles)[:, None]
    # Huber's function is slope * (error - slope / 2), and has that same derivative while its slope is held fixed.
    slopes = tf.stop_gradient(tf.clip_by_value(errors, -1.0, 1.0))
    weighted_slopes = tf.abs(levels - tf.cast(slopes < 0, tf.float32)) * slopes
    return tf.reduce_sum(weighted_slopes * (errors - 0.5 * slopes), axis=[0, 1]) / targets.shape[1]
