"""The cases that have been slowest, in this checkout and in another one, side by side.

usage: gaps.py DERIVATIVES OTHER_CHECKOUT [CASE ...]

The cases are first-run, estimators, ten-maps, three-groups, wide-table, memory and statistics. Each runs in a process
of its own, on one core. The maps are those of DERIVATIVES, with arbitrary labels; the tables are simulated.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_neurosvm

BENCHMARKS = Path(__file__).absolute().parent


def is_this_checkout():
    return os.environ["PYTHONPATH"] == str(BENCHMARKS.parent)


def write_table(path, row_count, column_count):
    values = np.c_[np.arange(row_count) % 2, np.random.default_rng(0).normal(size=(row_count, column_count))]
    header = ",".join(["group", *(f"f{index}" for index in range(column_count))])
    np.savetxt(path, values, "%.6g", ",", header=header, comments="")
    return path


def analyze_table(table, output):
    return run_neurosvm("analyze", table, output, "--target", "group", "--nprocs", 1)


def analyze_maps(derivatives, directory, map_count, *options, groups="ab", nprocs=1):
    table = pd.read_csv(derivatives / "volumes.tsv", sep="\t")[["participant_id", "tiv"]][:map_count]
    table.assign(group=np.resize(list(groups), len(table))).to_csv(directory / "maps.csv", index=False)
    images = f"{derivatives}/{{participant_id}}/anat/*GM_desc-modulated*"
    arguments = directory / "maps.csv", tempfile.mkdtemp(dir=directory), "--target", "group", "--groups", *groups
    return run_neurosvm("analyze", *arguments, "--images", images, "--nprocs", nprocs, *options)


def measure_first_run(derivatives, directory):
    table = write_table(directory / "small.csv", 40, 3)
    os.environ["NEUROSVM_CACHE"] = str(directory / "cache")
    first, second = (analyze_table(table, directory / name).cpu_seconds for name in ("first", "second"))
    del os.environ["NEUROSVM_CACHE"]
    return f"{first:.1f} CPU s, and {second:.1f} once compiled"


def measure_estimators(derivatives, directory):
    code = "from interfaces import *; time_estimators(1000, 5); print_times('1,000 x 5', time_estimators(1000, 5))"
    return subprocess.check_output([sys.executable, "-c", code], cwd=BENCHMARKS, text=True).strip()


def measure_ten_maps(derivatives, directory):
    analyze_maps(derivatives, directory, 10, "--permutations", 200)  # compiles
    return f"{analyze_maps(derivatives, directory, 10).cpu_seconds:.0f} CPU s"


def measure_three_groups(derivatives, directory):
    run = partial(analyze_maps, derivatives, directory, 36, "--permutations")
    seconds = [run(500, groups=groups).cpu_seconds for groups in ("ab", "abc")]
    return "with 500 permutations, {:.0f} CPU s for two groups and {:.0f} for three".format(*seconds)


def measure_wide_table(derivatives, directory):
    table = write_table(directory / "wide.csv", 50, 400_000)
    first, second = (analyze_table(table, directory / "out").cpu_seconds for _ in range(2))
    text = f"{first:.0f} CPU s, a rerun {second:.1f}"
    return (
        f"{text}; 50 maps take {analyze_maps(derivatives, directory, 50).cpu_seconds:.0f}"
        if is_this_checkout()
        else text
    )


def measure_memory(derivatives, directory):
    run = partial(analyze_maps, derivatives, directory, nprocs=2)
    options = "--permutations", 2, "--cv", "kfold", "--scale", "standard"
    peaks = [run(count, *options).peak_gib for count in (20, 91)]
    return "with --scale standard on two cores, {:.2f} GiB for 20 maps and {:.2f} for 91".format(*peaks)


def measure_statistics(derivatives, directory):
    command = [sys.executable, BENCHMARKS / "inference_speed.py", derivatives, "--subjects", "1000", "--quick"]
    return "\n" + subprocess.check_output(command if is_this_checkout() else [*command, "--no-peers"], text=True)


CASES = {
    "first-run": measure_first_run,
    "estimators": measure_estimators,
    "ten-maps": measure_ten_maps,
    "three-groups": measure_three_groups,
    "wide-table": measure_wide_table,
    "memory": measure_memory,
    "statistics": measure_statistics,
}

if __name__ == "__main__":
    checkouts = {"other": Path(sys.argv[2]).absolute(), "this": BENCHMARKS.parent}
    for case in sys.argv[3:] or CASES:
        for name, checkout in checkouts.items():
            os.environ |= {"PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"}
            with tempfile.TemporaryDirectory() as work_directory:
                print(f"{case}, {name}: {CASES[case](Path(sys.argv[1]).absolute(), Path(work_directory))}", flush=True)
