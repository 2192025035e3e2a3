"""Studies of each kind of design for calibration.py, simulated from real maps.

A scenario takes the population, a random generator and the fraction of tissue lost in the atrophy mask, which is 0
under the null hypothesis. Every real map is used at most once in each role, so the subjects are independent.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.polynomial import polynomial
from scipy.stats import rankdata

from neurosvm._utils.threads import limit_threads
from neurosvm.vbm.design import Variable
from neurosvm.vbm.design_specification import add_curvature_terms
from neurosvm.vbm.formula import parse_formula
from neurosvm.vbm.glm_design import build_formula_design
from neurosvm.vbm.inference import InferenceOptions, infer_design

PERMUTATION_COUNT = 199


@dataclass
class SimulatedStudy:
    maps: np.ndarray  # (n_rows, n_voxels), without the effect
    exposure: np.ndarray  # (n_rows,): the multiple of the tissue loss that each row gets
    columns: dict  # strings are categorical; "subject" and "site" have those roles
    formula: str
    contrasts: tuple


def draw_subjects(population, rng, count):
    return rng.choice(len(population.maps), count, replace=False)


def label_groups(is_case):
    return np.where(is_case, "patient", "control")


def scale_noise(population, subjects, noise_sds):
    expected = population.predict_maps_from_tiv(subjects)
    return expected + noise_sds[:, None] * (population.maps[subjects] - expected)


def simulate_interaction(population, rng):
    """20 against 40. The age effect is the real one, and the patients have 5% less tissue everywhere."""
    subjects = draw_subjects(population, rng, 60)
    is_case = np.arange(60) < 20
    age = population.age[subjects]
    maps = population.maps[subjects] - 0.05 * is_case[:, None] * population.maps.mean(0)
    columns = {"group": label_groups(is_case), "age": age, "tiv": population.tiv[subjects]}
    return SimulatedStudy(maps, is_case * (age - 20) / 30, columns, "group * age + tiv", ("group:age",))


def simulate_factorial(population, rng):
    """A 2 by 3 design with cells of 6 to 16, both main effects, and a noisier small group."""
    cells = np.repeat(np.arange(6), [16, 12, 14, 8, 6, 10])
    subjects = draw_subjects(population, rng, len(cells))
    is_case = cells >= 3
    maps = scale_noise(population, subjects, 1 + 0.3 * is_case)
    maps -= (0.05 * is_case + 0.03 * (cells % 3))[:, None] * population.maps.mean(0)
    columns = {"group": label_groups(is_case), "stage": (cells % 3).astype(str), "tiv": population.tiv[subjects]}
    return SimulatedStudy(maps, 2.0 * (cells == 5), columns, "group * stage + tiv", ("group:stage",))


def simulate_sessions(population, rng, *, session_count, time, is_interaction=True):
    """15 against 25; 30% of the patients and 15% of the controls drop out before each later session.

    Each subject's rate of change is a tenth of another real map's deviation from the mean, and so is skewed. A
    session's noise is a random mixture of all the deviations. Both groups lose 1% a year.
    """
    subjects = draw_subjects(population, rng, 40)
    is_case = np.arange(40) < 15
    is_present = np.cumprod(rng.random((40, session_count)) > np.where(is_case, 0.3, 0.15)[:, None], axis=1)
    is_present[[0, 1, 2, 37, 38, 39]] = 1  # a level needs three subjects
    rows, years = np.nonzero(np.c_[np.ones(40), is_present[:, :-1]])
    mean_map = population.maps.mean(0)
    deviations = population.maps - mean_map
    rates = 0.1 * deviations[draw_subjects(population, rng, 40)] - 0.01 * mean_map
    noise = 0.1 * rng.standard_normal((len(rows), len(deviations))) @ deviations / np.sqrt(len(deviations))
    maps = population.maps[subjects[rows]] + years[:, None] * rates[rows] + noise
    exposure = is_case[rows] * 1.0
    if is_interaction:
        maps -= 0.05 * is_case[rows, None] * mean_map
        exposure = 0.2 * is_case[rows] * years
    columns = {"group": label_groups(is_case[rows]), "years": years * 1.0, "session": years.astype(str)}
    columns |= {"subject": rows.astype(str), "tiv": population.tiv[subjects[rows]]}
    contrast = f"group:{time}" if is_interaction else "group"
    return SimulatedStudy(maps, exposure, columns, f"group * {time} + tiv", (contrast,))


def simulate_sites(population, rng):
    """A site of 20 patients and 10 controls has twice the noise of one of 5 and 45."""
    cells = np.repeat(np.arange(4), [10, 20, 45, 5])
    subjects = draw_subjects(population, rng, len(cells))
    columns = {"group": label_groups(cells % 2), "site": (cells // 2).astype(str), "tiv": population.tiv[subjects]}
    maps = scale_noise(population, subjects, np.where(cells < 2, 2.0, 1.0))
    return SimulatedStudy(maps, cells % 2, columns, "group + site + tiv", ("group",))


def simulate_skewed_predictor(population, rng):
    """The noise SD rises from 1 to 2 with the rank of a lognormal predictor."""
    subjects = draw_subjects(population, rng, 60)
    dose = rng.lognormal(size=60)
    maps = scale_noise(population, subjects, 1 + rankdata(dose) / 60)
    return SimulatedStudy(
        maps, rankdata(dose) / 30, {"dose": dose, "tiv": population.tiv[subjects]}, "dose + tiv", ("dose",)
    )


def simulate_curved_age(population, rng):
    """The patients are the 10 youngest and 10 oldest of 60, and age has the real maps' quadratic effect."""
    subjects = draw_subjects(population, rng, 60)
    coefficients = polynomial.polyfit(population.age - 50, population.maps, 2)
    age = np.sort(rng.uniform(20, 80, 60))
    maps = population.maps[subjects] - polynomial.polyval(population.age[subjects] - 50, coefficients).T
    maps += polynomial.polyval(age - 50, coefficients).T
    is_case = np.abs(np.arange(60) - 29.5) > 20
    columns = {"group": label_groups(is_case), "age": age, "tiv": population.tiv[subjects]}
    return SimulatedStudy(maps, 2.0 * is_case, columns, "group + age + tiv", ("group",))


def simulate_families(population, rng, *, is_within):
    """30 families of 1 to 3, who share half of their variance. The group is the family's, or each member's own."""
    families = np.repeat(np.arange(30), [1, 2, 3] * 10)
    mean_map = population.maps.mean(0)
    shared, individual = np.split(population.maps[draw_subjects(population, rng, 90)] - mean_map, [30])
    is_case = rng.permutation(60) < 24 if is_within else families < 12
    columns = {"group": label_groups(is_case), "subject": families.astype(str)}
    return SimulatedStudy(
        mean_map + (shared[families] + individual) / np.sqrt(2), is_case, columns, "group", ("group",)
    )


def simulate_groups(population, rng, *, sizes):
    """Groups of these sizes, of which the first has the loss."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    subjects = draw_subjects(population, rng, len(groups))
    columns = {"group": groups.astype(str), "tiv": population.tiv[subjects]}
    return SimulatedStudy(population.maps[subjects], groups == 0, columns, "group + tiv", ("group",))


DESIGN_SCENARIOS = {
    "group by age, both main effects": simulate_interaction,
    "2 by 3 interaction": simulate_factorial,
    "group by years, dropout": partial(simulate_sessions, session_count=4, time="years"),
    "group by 2 sessions, dropout": partial(simulate_sessions, session_count=2, time="session"),
    "group by 3 sessions, dropout": partial(simulate_sessions, session_count=3, time="session"),
    "group, over sessions": partial(simulate_sessions, session_count=3, time="session", is_interaction=False),
    "unbalanced sites, unequal variance": simulate_sites,
    "skewed predictor, rising variance": simulate_skewed_predictor,
    "cases at both ends of curved age": simulate_curved_age,
    "families, group between": partial(simulate_families, is_within=False),
    "families, group within": partial(simulate_families, is_within=True),
    "three groups with follow-ups": partial(simulate_groups, sizes=(15, 20, 25)),
    "GM with WM": partial(simulate_groups, sizes=(12, 28)),
    "3 against 30": partial(simulate_groups, sizes=(3, 30)),
    "5 against 30": partial(simulate_groups, sizes=(5, 30)),
}


def simulate_design_rejections(population, scenario, tissue_loss, seed):
    """Whether voxel FWE and cluster FWE reject at 0.05 in any contrast of one study."""
    with limit_threads(1):
        study = DESIGN_SCENARIOS[scenario](population, np.random.default_rng([seed, 15]))
        loss = tissue_loss * population.atrophy_mask * population.maps.mean(0)
        maps = (study.maps - study.exposure[:, None] * loss).astype("f4")
        variables = {
            name: Variable.from_labels(name, values) if values.dtype.kind == "U" else Variable(name, values)
            for name, values in study.columns.items()
        }
        formula = parse_formula(study.formula)
        design = build_formula_design(
            formula,
            {name: variables[name] for name in formula.columns},
            study.contrasts,
            site=variables.get("site"),
            subject=variables.get("subject"),
        )
        options = InferenceOptions(permutation_count=PERMUTATION_COUNT, seed=seed)
        results = infer_design(maps, add_curvature_terms(design), population.space, options)
    return [min(result.p[name].min() for result in results) <= 0.05 for name in ("fwe", "clusterfwe")]
