"""ComBat against neuroCombat, and what is left of the site after it.

usage: sites.py speed         300 x 400,000 simulated values
       sites.py null DERIV    real maps with simulated scanners, and labels that depend on the site alone
       sites.py abide         how well the site of held-out rows can be predicted
"""

import contextlib
import io
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from calibration import load_population
from common import get_data_path
from neuroCombat import neuroCombat
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

from neurosvm._utils.threads import limit_threads
from neurosvm.learn.features import Features
from neurosvm.learn.folds import CrossValidation
from neurosvm.learn.harmonization import HarmonizedFeatures
from neurosvm.learn.transformers.combat import Combat
from neurosvm.learn.transformers.confounds import ConfoundRegressor
from neurosvm.learn.validation import cross_validate
from neurosvm.settings import Analysis
from neurosvm.vbm.design import Design, Variable

NULL_STUDY_COUNT = 1000
CASE_FRACTIONS = np.array([0.2, 0.5, 0.8])  # at each site, of 20 subjects


def measure_speed():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"site": np.arange(300) % 5, "age": rng.uniform(20, 80, 300), "sex": rng.integers(2, size=300)}
    )
    data = rng.standard_normal((300, 400_000), np.float32)
    data *= rng.uniform(0.7, 1.4, (5, 400_000)).astype("f4")[table.site]
    data += rng.standard_normal((5, 400_000), np.float32)[table.site]

    def harmonize(values):
        arguments = (values, table[["age", "sex"]].to_numpy(), table.site.to_numpy())
        return Combat.fit(*arguments).transform(*arguments)

    harmonize(data[:, :300].copy())  # loads the compiled kernels
    start = time.process_time()
    harmonized = harmonize(data)
    own_seconds = time.process_time() - start
    with contextlib.redirect_stdout(io.StringIO()):
        expected = neuroCombat(data.T, table, "site", ["sex"], ["age"])["data"].T
    peer_seconds = time.process_time() - start - own_seconds
    print(f"CPU s: neurosvm {own_seconds:.2f}, neuroCombat {peer_seconds:.1f}, ratio {peer_seconds / own_seconds:.0f}")
    print(f"largest difference {np.abs(harmonized - expected).max():.1e} SD")


def simulate_null_study(population, seed):
    """Return the balanced accuracy with ComBat, whether it is significant, and that without the site."""
    rng = np.random.default_rng(seed)
    subjects = rng.choice(len(population.maps), 63, replace=False)
    subjects, donors = subjects[:60], subjects[60:]
    sites = np.arange(60) % 3
    deviations = population.maps - population.maps.mean(axis=0)
    # Each scanner adds the pattern of another real subject, and scales the deviations.
    maps = np.array([[0.8], [1], [1.4]])[sites] * deviations[subjects] + deviations[donors][sites]
    labels = (np.arange(60) // 3 < 20 * CASE_FRACTIONS[sites]).astype(int)
    tiv = Variable("tiv", population.tiv[subjects])
    design = Design(Variable("group", labels, ("control", "case")), (tiv,), Variable.from_labels("site", sites))
    scheme = CrossValidation.from_settings(
        design, Analysis(target="group", site="site", harmonize="combat", folds=5, seed=seed)
    )
    with limit_threads(1):
        harmonized = cross_validate(
            HarmonizedFeatures.from_design(maps, design, Features), design, scheme, permutations=19, seed=seed
        )
        unadjusted = cross_validate(Features(maps), Design(design.target, (tiv,)), scheme, permutations=0)
    return harmonized.score, harmonized.p_value <= 0.05, unadjusted.score


def measure_null(derivatives):
    simulate = partial(simulate_null_study, load_population(Path(derivatives)))
    with ProcessPoolExecutor() as pool:
        accuracy, rejected, unadjusted = np.mean(
            list(pool.map(simulate, range(NULL_STUDY_COUNT), chunksize=50)), axis=0
        )
    print(f"balanced accuracy {accuracy:.3f} with ComBat, {unadjusted:.3f} without the site; {rejected:.1%} rejected")


def measure_abide():
    volumes = pd.read_csv(get_data_path("tables", "abide_aseg.tsv"), sep="\t", index_col=0)
    table = pd.read_csv(get_data_path("tables", "abide_phenotypes.csv"), index_col="FILE_ID").loc[volumes.index]
    tiv = volumes.pop("IntraCranialVol")
    volumes = volumes.loc[:, volumes.std() > 0]
    data = np.ascontiguousarray(volumes, np.float32)
    sites = pd.factorize(table.SITE_ID)[0]
    covariates = np.c_[table.AGE_AT_SCAN, table.SEX, tiv]
    covariates = (covariates - covariates.mean(axis=0)) / covariates.std(axis=0)
    indicators = np.eye(sites.max() + 1)[sites]
    classifiers = {
        "linear SVM": SVC(kernel="linear", C=1 / data.shape[1], class_weight="balanced"),
        "RBF SVM": SVC(class_weight="balanced"),
        "random forest": RandomForestClassifier(50, class_weight="balanced", random_state=0),
    }
    predictions = {}
    for train_rows, test_rows in StratifiedKFold(5, shuffle=True, random_state=0).split(data, sites):
        train = np.isin(np.arange(len(data)), train_rows)
        harmonized = Combat.fit(data, covariates, sites, train).transform(data, covariates, sites)
        for stage, values, site_columns in (("raw", data, 0), ("--site", data, None), ("ComBat", harmonized, None)):
            confounds = np.c_[np.ones(len(data)), covariates, indicators[:, :site_columns]]
            adjusted = Features(values).compute_adjusted(ConfoundRegressor.fit(confounds, train[None]), None)
            adjusted /= adjusted[train].std(axis=0)
            for name, classifier in classifiers.items():
                predicted = predictions.setdefault((stage, name), np.zeros(len(data), int))
                predicted[test_rows] = classifier.fit(adjusted[train], sites[train]).predict(adjusted[test_rows])
    scores = pd.Series({key: 100 * balanced_accuracy_score(sites, values) for key, values in predictions.items()})
    print(
        f"balanced accuracy in %, where chance is {100 / indicators.shape[1]:.1f}", scores.unstack().round(1), sep="\n"
    )


if __name__ == "__main__":
    with limit_threads(1):
        {"speed": measure_speed, "null": measure_null, "abide": measure_abide}[sys.argv[1]](*sys.argv[2:])
