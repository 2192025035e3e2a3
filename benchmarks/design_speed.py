"""Time a permutation of each kind of design beside nilearn's `permuted_ols`, on one thread.

usage: design_speed.py DERIVATIVES [--subjects 100]

The maps are those of inference_speed.py, and every model has three covariates. Each design's family-wise p-values are
also compared with those from the exact screen, over 1,152 permutations.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from inference_speed import simulate_maps, time_permutation
from nilearn.mass_univariate import permuted_ols

from neurosvm._utils.threads import limit_threads
from neurosvm.vbm.design import Variable
from neurosvm.vbm.formula import parse_formula
from neurosvm.vbm.glm import VoxelGlm
from neurosvm.vbm.glm_design import build_formula_design
from neurosvm.vbm.inference import InferenceOptions, infer_design

# For each design: its formula, its contrast, its column of subjects, and whether the variances are equal.
DESIGNS = {
    "two groups, equal variance": ("group + x + y + z", "group", None, True),
    "two groups": ("group + x + y + z", "group", None, False),
    "30 against 70": ("rare + x + y + z", "rare", None, False),
    "a number": ("age + x + y + z", "age", None, False),
    "group by age": ("group * age + x + y", "group:age", None, False),
    "spline, F of 3": ("bs(age, df=3) + x + y + z", "bs(age, df=3)", None, False),
    "2 by 3 interaction, F of 2": ("group * stage + x + y + z", "group:stage", None, False),
    "two groups at three sites": ("group + site + x + y", "group", None, False),
    "group by 2 sessions": ("arm * time + u + v + w", "arm:time", "pair", False),
    "the same, covariates vary": ("arm * time + x + y + z", "arm:time", "pair", False),
    "group by years, 4 sessions": ("arm * years + u + v + w", "arm:years", "quartet", False),
}


def simulate_variables(row_count, rng):
    rows = np.arange(row_count)
    labels = {"group": rows % 2, "rare": rows % 10 < 3, "stage": rows % 3, "site": rows % 3, "time": rows % 2}
    labels |= {"arm": rows // 4 % 2, "pair": rows // 2, "quartet": rows // 4}
    numbers = {name: rng.uniform(size=row_count) for name in ("age", "x", "y", "z")} | {"years": rows % 4 * 1.0}
    numbers |= {name: rng.uniform(size=row_count)[rows // 4] for name in ("u", "v", "w")}  # constant in a subject
    variables = {name: Variable.from_labels(name, values) for name, values in labels.items()}
    return variables | {name: Variable(name, values) for name, values in numbers.items()}


def run_design(maps, design, equal_variance, space, count):
    options = InferenceOptions(permutation_count=count)
    return infer_design(maps, design, space, options, equal_variance=equal_variance)[0]


def run_peer(maps, model, is_tested, count):
    is_confound = ~is_tested & (model.column_terms >= 0)
    permuted_ols(
        model.values[:, is_tested], maps, model.values[:, is_confound], n_perm=count, random_state=0, verbose=0
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("derivatives", type=Path)
    parser.add_argument("--subjects", type=int, default=100)
    parser.add_argument("--design", default="", help="only the designs whose names contain this")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    maps, space = simulate_maps(arguments.derivatives, arguments.subjects, rng)
    variables = simulate_variables(arguments.subjects, rng)
    for name, (text, contrast, subject, equal_variance) in DESIGNS.items():
        if arguments.design not in name:
            continue
        formula = parse_formula(text)
        columns = {column: variables[column] for column in formula.columns}
        design = build_formula_design(formula, columns, [contrast], subject=variables.get(subject))
        run = partial(run_design, maps, design, equal_variance)
        seconds = time_permutation(partial(run, None), 192, 1152)
        line = f"{name:28} {1000 * seconds:6.2f} ms"
        if not (subject or arguments.no_peers):
            is_tested = design.hypotheses[0].weights.any(axis=0)
            peer_seconds = time_permutation(partial(run_peer, maps, design.model, is_tested), 2, 22)
            screened = run(space, 1152)
            with patch.object(VoxelGlm, "prepare_screen"):
                exact = run(space, 1152)
            difference = max(np.abs(screened.p[key] - exact.p[key]).max() for key in ("fwe", "clusterfwe"))
            line += (
                f"  peer {1000 * peer_seconds:6.1f} ms {peer_seconds / seconds:4.0f}x  p differs by {difference:.2g}"
            )
        print(line, flush=True)


if __name__ == "__main__":
    with limit_threads(1), warnings.catch_warnings(action="ignore"):
        main()
