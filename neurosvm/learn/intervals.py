"""Predictive intervals after feature selection.

A Gaussian process does not know that its features were chosen for their fit to the target, and so is too confident. Its
standard deviations are multiplied by the root mean square of standardised held-out errors.
"""

from dataclasses import replace

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.learn.nested_blocks import NestedPredictions
from neurosvm.learn.refit import Refit
from neurosvm.learn.task import DEVIATION_ROW


def calibrate_held_out_outputs(outputs: Array, truth: Array, nested: NestedPredictions | None) -> Array:
    """Rescale the deviations in `outputs` by the `nested` errors against `truth`, or without those drop them."""
    if nested is None:
        return outputs[:DEVIATION_ROW]
    factors = np.array([_compute_factor(block_outputs, truth) for block_outputs in nested.outputs])
    return np.vstack([outputs[:DEVIATION_ROW], outputs[DEVIATION_ROW] * factors[nested.blocks]])


def calibrate_refit(refit: Refit, outputs: Array, truth: Array) -> Refit:
    """Rescale the predictive variance of `refit` by the errors of uncalibrated held-out `outputs` against `truth`."""
    posterior = refit.dual_model.posterior
    assert posterior is not None
    squared_factor = _compute_factor(outputs, truth) ** 2
    posterior = replace(
        posterior, amplitude=posterior.amplitude * squared_factor, constant=posterior.constant * squared_factor
    )
    dual_model = replace(refit.dual_model, posterior=posterior)
    return replace(refit, dual_model=dual_model, model=replace(refit.model, dual_model=dual_model))


def _compute_factor(outputs: Array, truth: Array) -> float:
    return float(np.sqrt(np.nanmean(np.square((outputs[0] - truth) / outputs[DEVIATION_ROW].clip(1e-30)))))
