"""Time each permutation test against nilearn and scikit-learn, on one thread.

usage: inference_speed.py DERIVATIVES [--subjects 100] [--covariates 0] [--no-peers] [--quick]

The maps are simulated: linear combinations of the real ones in DERIVATIVES plus smooth noise, on 400,000 voxels.
The time per permutation is the difference between a long run and a short one, which excludes the set-up. Each
run is the fastest of three, except the whole analysis and the peer's `vbm-mask`. Where the default is 10-fold,
leave-one-out is timed too; the peers' time is extrapolated from ten folds. `--quick` times only the default
analysis's steps, once each, and extrapolates the whole from them.
"""

import argparse
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from common import load_real_maps
from nilearn.maskers import NiftiMasker
from nilearn.mass_univariate import permuted_ols
from sklearn.feature_selection import SelectFpr
from sklearn.model_selection import LeaveOneOut, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from neurosvm._utils.threads import limit_threads
from neurosvm.images import smooth_array
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.models import brain_model
from neurosvm.learn.selection import build_features
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.validation import cross_validate
from neurosvm.settings import Analysis
from neurosvm.settings.method import Method
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.inference import voxelwise_test
from neurosvm.vbm.space import VoxelSpace

VOXEL_COUNT = 400_000
MAX_LOO_SUBJECTS = 200  # with more subjects, the default cross-validation is 10-fold


class NonEmptySelectFpr(SelectFpr):
    """Always selects the best voxel. With null labels a fold may otherwise select none, which `SVC` rejects."""

    def _get_support_mask(self):
        return super()._get_support_mask() | (self.pvalues_ == np.nanmin(self.pvalues_))


def simulate_maps(derivatives, subject_count, rng):
    source_maps, space, _ = load_real_maps(derivatives)
    mean_map = source_maps.mean(0)
    is_selected = mean_map >= np.sort(mean_map)[-VOXEL_COUNT]
    space = VoxelSpace(space.unmask(is_selected)["GM"].data[None], space.affine, space.tissues)
    deviations = np.compress(is_selected, source_maps - mean_map, axis=1)
    weights = rng.standard_normal((subject_count, len(source_maps)), "f4") / np.float32(np.sqrt(len(source_maps)))
    maps = weights @ deviations
    voxel_sds = deviations.std(0)
    for row in maps:
        noise = space.apply_mask(smooth_array(rng.standard_normal(space.grid.shape, "f4"), 3))
        row += mean_map[is_selected] + 0.5 * voxel_sds * noise / noise.std()
    return maps, space


def time_call(function, *arguments):
    """CPU seconds for one call."""
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def time_permutation(function, short_count, long_count, repeat_count=3):
    """CPU seconds for each additional permutation in `function(count)`."""
    timings = [(time_call(function, short_count), time_call(function, long_count)) for _ in range(repeat_count)]
    short_seconds, long_seconds = np.min(timings, axis=0)
    return (long_seconds - short_seconds) / (long_count - short_count)


def time_neurosvm(maps, space, design, analysis):
    """CPU seconds for a permutation of each test, and for the whole analysis."""
    is_loo_default = len(maps) <= MAX_LOO_SUBJECTS
    scheme = CrossValidation.from_settings(design, analysis)
    regions = np.zeros(maps.shape[1], int)

    def time_vbm(short_count, long_count, **options):
        return time_permutation(
            lambda count: voxelwise_test(maps, design, resamplings=count, **options), short_count, long_count
        )

    def time_svm(features, scheme, short_count, long_count):
        return time_permutation(
            lambda count: cross_validate(features, design, scheme, permutations=count), short_count, long_count
        )

    def run_analysis():
        voxelwise_test(maps, design, space, resamplings=analysis.vbm_permutations)
        for model in ("whole-brain", "vbm-mask"):
            brain_model(model, maps, design, analysis, regions=regions, space=space)

    times = {
        "voxel FWE": time_vbm(192, 1152),
        "cluster FWE": time_vbm(192, 1152, space=space),
        "TFCE": time_vbm(1, 97, space=space, tfce=True),
        "whole analysis": time_call(run_analysis),
    }
    for name, select in ("whole-brain", ()), ("vbm-mask", ("t",)):
        specification = ModelSpec.from_method(Method(select=select), design)
        features = build_features(maps, design.get_confound_matrix(), specification, space)
        times[name] = time_svm(features, scheme, 16, 48 if select and not is_loo_default else 208)
        if not is_loo_default:
            loo_scheme = CrossValidation.from_settings(design, replace(analysis, cv="loo"))
            times[f"{name}, LOO"] = time_svm(features, loo_scheme, 1, 5)
    return times


def time_default_steps(maps, space, design, analysis):
    """The times of `time_neurosvm` that the default analysis needs, from one short and one long run of each step."""
    regions = np.zeros(maps.shape[1], int)

    def run_model(name, count):
        brain_model(name, maps, design, replace(analysis, permutations=count), regions=regions, space=space)

    steps = {  # each with its two permutation counts, and the default one
        "cluster FWE": (lambda count: voxelwise_test(maps, design, space, resamplings=count), 192, 768, 5000),
        "whole-brain": (partial(run_model, "whole-brain"), 16, 416, 1000),
        "vbm-mask": (partial(run_model, "vbm-mask"), 16, 64, 1000),
    }
    times = {"whole analysis": 0}
    for name, (run, short_count, long_count, default_count) in steps.items():
        short_seconds, long_seconds = time_call(run, short_count), time_call(run, long_count)
        times[name] = (long_seconds - short_seconds) / (long_count - short_count)
        times["whole analysis"] += long_seconds + (default_count - long_count) * times[name]
    return times


def time_peers(maps, space, labels, confounds, is_quick):
    """The times of `time_neurosvm`, for nilearn and scikit-learn."""
    is_loo_default = len(maps) <= MAX_LOO_SUBJECTS
    masker = NiftiMasker(nib.Nifti1Image(space.masks[0].astype("u1"), space.affine)).fit()
    folds = LeaveOneOut() if is_loo_default else StratifiedKFold(10)
    centred = maps - maps.mean(0)
    kernel = (centred @ centred.T).astype(float)
    kernel /= kernel.diagonal().mean()
    pipeline = make_pipeline(NonEmptySelectFpr(alpha=0.001), SVC(kernel="linear"))

    def run_ols(count, **options):
        nuisance = confounds if confounds.size else None
        permuted_ols(labels[:, None] * 1.0, maps, nuisance, n_perm=count, random_state=0, verbose=0, **options)

    def run_svm(count):
        for _ in range(count):
            cross_val_predict(SVC(kernel="precomputed"), kernel, labels, cv=folds)

    ols_count = 22 if is_loo_default else 62
    repeat_count = 1 if is_quick else 3
    times = {
        "voxel FWE": time_permutation(run_ols, 2, ols_count, repeat_count),
        "cluster FWE": time_permutation(partial(run_ols, masker=masker, threshold=0.001), 2, ols_count, repeat_count),
        "whole-brain": time_permutation(run_svm, 1, 11),
        "vbm-mask": time_call(lambda: cross_val_predict(pipeline, maps, labels, cv=folds)),
    }
    if not is_quick:
        times["TFCE"] = time_permutation(partial(run_ols, masker=masker, tfce=True), 1, 5)
    if not (is_loo_default or is_quick):
        score_ten_folds = partial(cross_val_score, y=labels, cv=list(LeaveOneOut().split(maps))[:10])
        fold_ratio = len(maps) / 10
        kernel_seconds = min(time_call(score_ten_folds, SVC(kernel="precomputed"), kernel) for _ in range(3))
        times["whole-brain, LOO"] = fold_ratio * kernel_seconds
        times["vbm-mask, LOO"] = fold_ratio * time_call(score_ten_folds, pipeline, maps)
    vbm_seconds = times["voxel FWE"] + times["cluster FWE"]
    svm_seconds = times["whole-brain"] + times["vbm-mask"]
    times["whole analysis"] = 5000 * vbm_seconds + 1000 * svm_seconds
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("derivatives", type=Path)
    parser.add_argument("--subjects", type=int, default=100)
    parser.add_argument("--covariates", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    maps, space = simulate_maps(arguments.derivatives, arguments.subjects, rng)
    labels = rng.permutation(np.arange(arguments.subjects) % 2)
    confounds = rng.normal(size=(arguments.subjects, arguments.covariates))
    covariates = tuple(Variable(str(index), column) for index, column in enumerate(confounds.T))
    design = Design(Variable("group", labels, ("a", "b")), covariates)
    analysis = Analysis(target="group", draws=1)

    times = (time_default_steps if arguments.quick else time_neurosvm)(maps, space, design, analysis)
    peer_times = {} if arguments.no_peers else time_peers(maps, space, labels, confounds, arguments.quick)
    scheme = CrossValidation.from_settings(design, analysis)
    print(f"{len(maps)} subjects, {maps.shape[1]} voxels, {arguments.covariates} covariates, {scheme.describe()}")
    for name, seconds in times.items():
        line = f"{name:17} {1000 * seconds:10.2f} ms"
        if name in peer_times:
            line += f"  peer {1000 * peer_times[name]:12.1f} ms  {peer_times[name] / seconds:6.0f}x"
        print(line)


if __name__ == "__main__":
    with limit_threads(1), warnings.catch_warnings(action="ignore"):
        main()
