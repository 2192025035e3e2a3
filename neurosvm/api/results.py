"""Read the directory of an analysis or of a prediction."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import pandas as pd

from neurosvm.errors import InputError
from neurosvm.outputs.results import read_summary

_TABLES = ("clusters", "peaks", "features", "models", "predictions", "regions", "deviations", "participants")
_TEXT_COLUMNS = ("participant_id", "session_id", "sample", "feature", "region", "model", "contrast", "speaks_for")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """The saved results of one run.

    Attributes
    ----------
    directory : Path
    summary : dict
        The content of summary.json.
    clusters, peaks, features, models, predictions, regions, deviations, participants : DataFrame or None
        The TSV file of each name; None if the run has none.
    images : dict of str to Nifti1Image
        By file name without its extension, such as "label-GM_stat-t_statmap". Their data are read on use.
    """

    directory: Path
    summary: dict[str, Any]
    clusters: pd.DataFrame | None
    peaks: pd.DataFrame | None
    features: pd.DataFrame | None
    models: pd.DataFrame | None
    predictions: pd.DataFrame | None
    regions: pd.DataFrame | None
    deviations: pd.DataFrame | None
    participants: pd.DataFrame | None
    images: dict[str, Any]

    def __repr__(self) -> str:
        tables = ", ".join(name for name in _TABLES if getattr(self, name) is not None)
        return f"<Results of {self.directory}: summary, {tables} and {len(self.images)} image(s)>"


def load_results(directory: str | os.PathLike[str]) -> Results:
    """Read what `group`, `analyze` or `predict` wrote, in this or any earlier release.

    Parameters
    ----------
    directory : path
        Such as "out/group/diagnosis".

    Returns
    -------
    Results
    """
    path = Path(directory).expanduser()
    summary = read_summary(path)
    if not summary:
        names = ", ".join(str(found.parent) for found in sorted(path.glob("group/*/summary.json")))
        raise InputError(f"{path} has no readable summary.json" + (f"; its analyses are {names}" if names else ""))
    text_columns = [*_TEXT_COLUMNS]
    if summary.get("groups"):
        text_columns += ["true", "predicted", summary["target"]]
    tables = {name: _read_table(path / f"{name}.tsv", text_columns) for name in _TABLES}
    image_paths = sorted([*path.glob("*.nii.gz"), *path.glob("deviations/*.nii.gz")])
    images = {image_path.name.removesuffix(".nii.gz"): nib.load(image_path) for image_path in image_paths}
    return Results(directory=path, summary=summary, images=images, **tables)


def _read_table(path: Path, text_columns: list[str]) -> pd.DataFrame | None:
    if not path.exists():
        return None
    table = pd.read_csv(path, sep="\t", dtype=dict.fromkeys(text_columns, str), na_values="n/a", keep_default_na=False)
    return table.replace(r"^'(?=[=+\-@])", "", regex=True)  # the quotation mark that protects a spreadsheet
