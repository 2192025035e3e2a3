"""False-positive rates and power on cohorts drawn from real maps, and the coverage of the confidence intervals.

usage: calibration.py DERIVATIVES_OF_IXI [--cohorts 2000] [--only SECTION] [--scenario TEXT]

Cohorts have 40 subjects (60 or 80 for unequal variances), a 7.5 mm grid, 39 permutations and one draw.
The studies of design_scenarios.py have their own sizes, and 199 permutations. Everything else is the default.
"""

import argparse
import csv
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from common import get_data_path, load_real_maps, read_sidecar, subsample_maps
from design_scenarios import DESIGN_SCENARIOS, simulate_design_rejections
from numpy.polynomial import polynomial
from scipy.stats import rankdata

from neurosvm._utils.threads import limit_threads
from neurosvm.atlas import load_atlas
from neurosvm.learn.features import Features
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.models import brain_model
from neurosvm.learn.refit import refit_model
from neurosvm.learn.scores import Scores
from neurosvm.learn.selection import build_features
from neurosvm.learn.specification import ModelSpec
from neurosvm.learn.standardisation import StandardisedFeatures
from neurosvm.learn.validation import cross_validate
from neurosvm.settings import Analysis
from neurosvm.settings.method import Method
from neurosvm.vbm.design import Design, Variable
from neurosvm.vbm.inference import voxelwise_test
from neurosvm.vbm.space import VoxelSpace

ANALYSIS = Analysis(target="group", draws=1)
VBM_MASK_METHOD = Method(select="t", min_features=10)
ATROPHY_REGIONS = ("Hippocampus_L", "Amygdala_L", "ParaHippocampal_L", "Insula_L")
SCENARIOS = ("12 against 28", "noisier small group", "age tied to labels and maps", "noisier, steeper in TIV")
COHORT_SIZE = 40
PERMUTATION_COUNT = 39
# For a lognormal target: each subject's noise SD. For sites: the noise SD of the small site, and of the large one.
VARIANCE_SCENARIOS = {
    "lognormal target, equal noise": lambda target: np.ones(len(target)),
    "SD rises to 1.5 with its rank": lambda target: 1 + 0.5 * rankdata(target) / len(target),
    "SD rises to 2 with its rank": lambda target: 1 + rankdata(target) / len(target),
    "SD rises to 2 with its value": lambda target: 1 + (target - target.min()) / np.ptp(target),
    "SD 2 above its median": lambda target: 1 + (target > np.median(target)),
    "two sites, the small one SD 2": (2, 1),
    "two sites, the large one SD 2": (1, 2),
}


@dataclass(frozen=True, eq=False)
class Population:
    """The real subjects from which cohorts are drawn."""

    maps: np.ndarray  # (n_subjects, n_voxels)
    space: VoxelSpace
    atrophy_mask: np.ndarray  # (n_voxels,): where tissue loss is simulated
    tiv: np.ndarray
    age: np.ndarray

    def predict_maps_from_tiv(self, subjects):
        """The maps that a linear regression on TIV predicts for the indices `subjects`."""
        return polynomial.polyval(self.tiv[subjects], polynomial.polyfit(self.tiv, self.maps, 1)).T


def load_population(derivatives, tissues=("GM",)):
    """Load every subject's map, subsampled to every fifth voxel along each axis."""
    maps, space, labels = load_real_maps(derivatives, tissues)
    maps, space = subsample_maps(maps, space, 5)
    atlas = load_atlas()
    atrophy_labels = [atlas.names.index(name) for name in ATROPHY_REGIONS]
    with get_data_path("ixi", "participants.tsv").open() as table:
        ages = {row["participant_id"]: float(row["age"]) for row in csv.DictReader(table, delimiter="\t")}
    return Population(
        maps=maps,
        space=space,
        atrophy_mask=space.apply_mask(np.isin(atlas.resample_to(space.grid), atrophy_labels)),
        tiv=np.array([read_sidecar(derivatives, label)["measures"]["tiv"] for label in labels]),
        age=np.array([ages[f"sub-{label}"] for label in labels]),
    )


def build_brain_features(maps, design, space):
    """The features of the `whole-brain` and `vbm-mask` models."""
    specification = ModelSpec.from_method(VBM_MASK_METHOD, design)
    return [Features(maps), build_features(maps, design.get_confound_matrix(), specification, space)]


def simulate_rejections(population, scenario, tissue_loss, seed):
    """Whether voxel FWE, cluster FWE, each brain model and the covariates model reject at 0.05 in one cohort."""
    rng = np.random.default_rng([seed, SCENARIOS.index(scenario)])
    subjects = rng.choice(len(population.maps), COHORT_SIZE, replace=False)
    maps = population.maps[subjects]
    is_case = np.arange(COHORT_SIZE) < 12
    covariates = [Variable("tiv", population.tiv[subjects])]
    if scenario == "noisier small group":
        maps[is_case] += 0.3 * (maps - population.predict_maps_from_tiv(subjects))[is_case]
    if scenario == "noisier, steeper in TIV":
        maps[is_case] += 0.3 * (maps[is_case] - population.maps.mean(0))
    if scenario == "age tied to labels and maps":
        liability = population.age[subjects] / population.age.std() + rng.logistic(size=COHORT_SIZE)
        is_case = liability > np.median(liability)
        covariates.append(Variable("age", population.age[subjects]))
    maps[np.ix_(is_case, population.atrophy_mask)] *= 1 - tissue_loss
    design = Design(Variable("group", is_case.astype(int), ("control", "case")), tuple(covariates))
    scheme = CrossValidation.from_settings(design, ANALYSIS)
    evaluate = partial(cross_validate, scheme=scheme, permutations=PERMUTATION_COUNT, seed=seed)
    with limit_threads(1):
        vbm = voxelwise_test(maps, design, population.space, resamplings=PERMUTATION_COUNT, seed=seed)
        p_values = [vbm.p["fwe"].min(), vbm.p["clusterfwe"].min()]
        for features in build_brain_features(maps, design, population.space):
            p_values.append(evaluate(features, design).p_value)
        covariate_features = StandardisedFeatures(np.column_stack([covariate.values for covariate in covariates]))
        p_values.append(evaluate(covariate_features, design.drop_confounds()).p_value)
    return np.array(p_values) <= 0.05


def simulate_pattern_rejections(population, scenario, tissue_loss, seed):
    """Whether any region's pattern, and any voxel's, passes FWE in one cohort. `scenario` names the model."""
    rng = np.random.default_rng([seed, 10])
    subjects = rng.choice(len(population.maps), COHORT_SIZE, replace=False)
    liability = population.age[subjects] / population.age.std() + rng.logistic(size=COHORT_SIZE)
    is_case = liability > np.median(liability)
    maps = population.maps[subjects]
    maps[np.ix_(is_case, population.atrophy_mask)] *= 1 - tissue_loss
    covariates = (Variable("tiv", population.tiv[subjects]), Variable("age", population.age[subjects]))
    design = Design(Variable("group", is_case.astype(int), ("control", "case")), covariates)
    analysis = Analysis(target="group", cv="kfold", min_features=10, permutations=PERMUTATION_COUNT, seed=seed)
    regions = population.space.apply_mask(load_atlas().resample_to(population.space.grid))
    with limit_threads(1):
        test = brain_model(scenario, maps, design, analysis, regions=regions, space=population.space).maps[0].test
    return np.array([test.region_p.min(), test.feature_p.min()]) <= 0.05


def simulate_variance_rejections(population, scenario, tissue_loss, seed):
    """Whether voxel FWE and cluster FWE reject at 0.05 in one cohort with unequal variances.

    The small site has 20 cases and 10 controls, and the large one 5 cases and 45 controls.
    """
    rng = np.random.default_rng([seed, 9])
    noise_model = VARIANCE_SCENARIOS[scenario]
    if callable(noise_model):
        target = Variable("dose", rng.lognormal(size=60))
        site = None
        noise_sds = noise_model(target.values)
        exposure = rankdata(target.values) / 60
    else:
        cells = np.repeat(np.arange(4), [10, 20, 45, 5])
        target = Variable("group", cells % 2, ("control", "case"))
        site = Variable("site", cells // 2, ("a", "b"))
        noise_sds = np.take(noise_model, site.values)
        exposure = target.values
    subjects = rng.choice(len(population.maps), len(noise_sds), replace=False)
    expected = population.predict_maps_from_tiv(subjects)
    maps = (expected + noise_sds[:, None] * (population.maps[subjects] - expected)).astype("f4")
    maps[:, population.atrophy_mask] *= 1 - tissue_loss * exposure[:, None]
    design = Design(target, (Variable("tiv", population.tiv[subjects]),), site)
    with limit_threads(1):
        vbm = voxelwise_test(maps, design, population.space, resamplings=PERMUTATION_COUNT, seed=seed)
    return np.array([vbm.p["fwe"].min(), vbm.p["clusterfwe"].min()]) <= 0.05


def simulate_coverage(population, tissue_loss, case_count, seed):
    """For each brain model: its true balanced accuracy, and whether each interval covers the true score.

    The subjects are simulated with the real maps' covariance, so that 1,000 more can measure the true scores.
    """
    rng = np.random.default_rng(seed)
    mean_map = population.maps.mean(0)
    is_case = np.r_[np.arange(COHORT_SIZE) < case_count, np.arange(1000) % 2 == 0]
    weights = rng.standard_normal((len(is_case), len(population.maps)), "f4")
    maps = mean_map + weights @ (population.maps - mean_map) / np.float32(np.sqrt(len(population.maps)))
    maps[np.ix_(is_case, population.atrophy_mask)] -= tissue_loss * mean_map[population.atrophy_mask]
    design = Design(Variable("group", is_case[:COHORT_SIZE].astype(int), ("control", "case")))
    results = []
    with limit_threads(1):
        for features in build_brain_features(maps[:COHORT_SIZE], design, population.space):
            model = refit_model(features, design, ModelSpec.from_method(Method(), design)).model
            true_scores = Scores.from_decisions(model.compute_outputs(maps[COHORT_SIZE:])[0], is_case[COHORT_SIZE:])
            scheme = CrossValidation.from_settings(design, Analysis(target="group", draws=3))
            evaluation = cross_validate(features, design, scheme, permutations=PERMUTATION_COUNT, seed=seed)
            results.append(true_scores.balanced_accuracy)
            for name, (lower, upper) in evaluation.intervals.items():
                results.append(lower <= getattr(true_scores, name) <= upper)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("derivatives", type=Path)
    parser.add_argument("--cohorts", type=int, default=2000)
    parser.add_argument("--only", choices=["designs", "variances", "models", "patterns", "intervals"])
    parser.add_argument("--scenario", default="", help="only the scenarios whose names contain this")
    arguments = parser.parse_args()
    with limit_threads(1):
        gm_population = load_population(arguments.derivatives)
    sections = {
        "designs": (simulate_design_rejections, DESIGN_SCENARIOS, "voxel FWE, cluster FWE"),
        "variances": (simulate_variance_rejections, VARIANCE_SCENARIOS, "voxel FWE, cluster FWE"),
        "models": (simulate_rejections, SCENARIOS, "voxel FWE, cluster FWE, whole-brain, vbm-mask, covariates"),
        "patterns": (simulate_pattern_rejections, ("whole-brain", "vbm-mask"), "region FWE, voxel FWE"),
    }
    with ProcessPoolExecutor() as pool:

        def estimate_percentages(simulate, population, cohort_count, *parameters):
            results = pool.map(partial(simulate, population, *parameters), range(cohort_count), chunksize=25)
            return (100 * np.mean(list(results), axis=0)).round(1)

        for section, (simulate, scenarios, test_names) in sections.items():
            if arguments.only not in (None, section):
                continue
            print(f"% rejected at 0.05: {test_names}")
            for scenario in (name for name in scenarios if arguments.scenario in name):
                population = load_population(arguments.derivatives, ("GM", "WM")) if "WM" in scenario else gm_population
                null = estimate_percentages(simulate, population, arguments.cohorts, scenario, 0)
                power = estimate_percentages(simulate, population, max(arguments.cohorts // 20, 100), scenario, 0.15)
                print(f"{scenario:36} null {null}  with 15% loss {power}", flush=True)
        if arguments.only in (None, "intervals"):
            print("For each brain model: true balanced accuracy; % coverage of it, sensitivity, specificity and AUC")
            for tissue_loss, case_count in ((0, 20), (0.12, 20), (0.12, 12), (0.25, 20)):
                cohort_count = arguments.cohorts // 10
                coverage = estimate_percentages(simulate_coverage, gm_population, cohort_count, tissue_loss, case_count)
                print(f"loss {tissue_loss:4}, {case_count} of {COHORT_SIZE} cases", coverage, flush=True)


if __name__ == "__main__":
    main()
