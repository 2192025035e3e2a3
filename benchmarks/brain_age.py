"""Age from the scans of `ixi`, and the speed of closed-form leave-one-out.

usage: brain_age.py ixi DERIV
       brain_age.py speed FEATURE_COUNT
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from common import get_data_path, run_neurosvm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV

from neurosvm._utils.threads import limit_threads
from neurosvm.learn.features import Features
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.validation import cross_validate
from neurosvm.settings.method import Method
from neurosvm.vbm.design import Design, Variable

ROW_COUNT = 500
TIMED_FOLDS = 10  # of scikit-learn's, whose time is scaled to all folds


def measure_ixi(derivatives):
    models = "--machine", "gp", "--compare", "machine=kernel-ridge", "machine=mkl", "machine=epsilon-svr"
    for name, options in (("tiv-removed", []), ("proportional", ["--proportional"])):
        options += ["--target", "age", "--tissue", "GM", "WM", "--no-vbm", "--permutations", 0, "--name", name]
        run_neurosvm(get_data_path("ixi"), derivatives, "group", *options, *models)
        for model, scores in json.loads(Path(derivatives, "group", name, "summary.json").read_text())["models"].items():
            gap, corrected = scores["correlation_with_target"].values()
            coverage = f"; intervals cover {scores['interval_coverage']:.1%}" if "interval_coverage" in scores else ""
            errors = f"r {scores['r']:.3f}, MAE {scores['mae']:.2f}"
            print(f"{name:13}{model:13} {errors}; gaps with age {gap:+.2f}, {corrected:+.2f}{coverage}")


def measure_speed(feature_count):
    feature_count = int(feature_count)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(ROW_COUNT, feature_count))
    target = data @ rng.normal(size=feature_count) / feature_count**0.5 + rng.normal(size=ROW_COUNT)
    data /= feature_count**0.5
    gram = data @ data.T
    design = Design(Variable("age", target))
    kernel = ConstantKernel() * DotProduct(0, "fixed") + WhiteKernel()
    cases = {
        "kernel-ridge, C = 1": (Method(machine="kernel-ridge", C=1), KernelRidge(), data),
        "the same, against a precomputed kernel": (
            Method(machine="kernel-ridge", C=1),
            KernelRidge(kernel="precomputed"),
            gram,
        ),
        "kernel-ridge, C estimated in each fold": (
            Method(machine="kernel-ridge"),
            RidgeCV(np.logspace(-4, 3, 15)),
            data,
        ),
        "gp, C = 1": (Method(machine="gp", C=1), GaussianProcessRegressor(kernel, optimizer=None), data),
        "gp, C estimated in each fold": (Method(machine="gp"), GaussianProcessRegressor(kernel), data),
    }
    for name, (method, peer, values) in cases.items():
        durations = []
        for _ in range(3):  # the first loads the compiled kernels
            start = time.process_time()
            scheme = CrossValidation("plain-loo", np.arange(ROW_COUNT))
            cross_validate(Features(data), design, scheme, ModelSpec.from_method(method, design), permutations=0)
            durations.append(time.process_time() - start)
        start = time.process_time()
        for row in range(TIMED_FOLDS):
            rows = np.delete(values, row, axis=1) if values is gram else values
            peer.fit(np.delete(rows, row, axis=0), np.delete(target, row)).predict(rows[[row]])
        peer_seconds = (time.process_time() - start) * ROW_COUNT / TIMED_FOLDS
        seconds = min(durations)
        print(f"{name:40} {seconds:.3f} s, scikit-learn {peer_seconds:.1f} s, ratio {peer_seconds / seconds:.0f}")


if __name__ == "__main__":
    with limit_threads(1):
        {"ixi": measure_ixi, "speed": measure_speed}[sys.argv[1]](*sys.argv[2:])
