"""The whole `analyze` command on simulated tables, compared with one cross-validation of a plain scikit-learn pipeline.

usage: tables.py [ROWSxCOLUMNS ...]

The command includes 1,000 permutations of that cross-validation, 5,000 of the t-tests, and the report.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_neurosvm
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

for size in sys.argv[1:] or ["10x5", "100x5", "1000x5", "100x1000", "1000x1000", "50x20000"]:
    row_count, column_count = map(int, size.split("x"))
    values = np.random.default_rng(0).normal(size=(row_count, column_count))
    labels = np.arange(row_count) % 2
    values[:, :3] += labels[:, None]
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "table.csv")
        header = ",".join(["group", *(f"f{index}" for index in range(column_count))])
        np.savetxt(table, np.c_[labels, values], "%.6g", ",", header=header, comments="")
        first_run = run_neurosvm("analyze", table, directory, "--target", "group")
        second_run = run_neurosvm("analyze", table, directory, "--target", "group")
        start = time.perf_counter()
        pipeline = make_pipeline(StandardScaler(), SVC(kernel="linear", C=1 / column_count))
        cross_val_predict(
            pipeline, pd.read_csv(table).to_numpy()[:, 1:], labels, cv=LeaveOneOut() if row_count <= 200 else 10
        )
        sklearn_seconds = time.perf_counter() - start
    print(
        f"{size}: {first_run.wall_seconds:.1f} s, {first_run.peak_gib:.2f} GiB, rerun {second_run.wall_seconds:.1f} s; "
        f"one scikit-learn run {sklearn_seconds:.2f} s",
        flush=True,
    )
