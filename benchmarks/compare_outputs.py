"""Compare two output directories: the same files and keys, numbers within 1e-5 relative, and equal permutation p.

usage: compare_outputs.py EXPECTED_DIRECTORY ACTUAL_DIRECTORY

Differences in text, such as a reworded warning, are listed but do not fail the comparison.
"""

import json
import re
import sys
import tomllib
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

PERMUTATION_P = re.compile(r"(?<!balance)(/p_value|p_fwe|fwe_statmap|tfce_statmap)")
VOLATILE = re.compile(r"/(fingerprint|file_digests|stamp|outputs/.*)$")
COMPARED_SUFFIXES = (".json", ".toml", ".tsv", ".npz", ".gz")


def read_content(path):
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".toml":
        return tomllib.loads(path.read_text())
    if path.suffix == ".tsv":
        table = pd.read_csv(path, sep="\t", na_values="n/a", keep_default_na=False)
        return {"columns": np.array(table.columns, str)} | {name: table[name].to_numpy() for name in table}
    if path.suffix == ".npz":
        return dict(np.load(path))
    image = nib.load(path)
    return {"values": image.get_fdata(dtype="f4"), "affine": image.affine, "header": str(image.header.get_intent())}


def list_differences(expected, actual, location):
    """Yield (is_error, description) for each difference."""
    if VOLATILE.search(location):
        return
    if isinstance(expected, list) and isinstance(actual, list):
        expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
    if isinstance(expected, dict) and isinstance(actual, dict):
        if expected.keys() != actual.keys():
            yield True, f"{location}: keys differ: {sorted(map(str, expected.keys() ^ actual.keys()))[:8]}"
        for key in expected.keys() & actual.keys():
            yield from list_differences(expected[key], actual[key], f"{location}/{key}")
        return
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        yield True, f"{location}: shape {actual.shape}, expected {expected.shape}"
    elif expected.dtype.kind in "biuf" and actual.dtype.kind in "biuf":
        tolerance = 0 if PERMUTATION_P.search(location) else 1e-5
        is_close = np.isclose(actual, expected, rtol=tolerance, atol=0, equal_nan=True)
        if not is_close.all():
            yield True, f"{location}: {actual[~is_close][:3]}, expected {expected[~is_close][:3]}"
    elif not np.array_equal(expected.astype(str), actual.astype(str)):
        is_text = expected.dtype.kind == actual.dtype.kind == "U" and expected.ndim == 0
        yield not is_text, f"{location}: {str(actual)[:150]}, expected {str(expected)[:150]}"


def compare_directories(expected_directory, actual_directory):
    """Print every difference, and return the number of errors."""
    names = [
        {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}
        for directory in (expected_directory, actual_directory)
    ]
    differences = [(True, f"{name}: in one directory only") for name in sorted(names[0] ^ names[1])]
    compared = sorted(name for name in names[0] & names[1] if name.suffix in COMPARED_SUFFIXES)
    for name in compared:
        contents = read_content(expected_directory / name), read_content(actual_directory / name)
        differences += list_differences(*contents, str(name))
    for is_error, description in differences:
        print("ERROR" if is_error else "text ", description)
    error_count = sum(is_error for is_error, _ in differences)
    print(f"{len(compared)} files compared, {error_count} errors")
    return error_count


if __name__ == "__main__":
    sys.exit(compare_directories(Path(sys.argv[1]), Path(sys.argv[2])) > 0)
