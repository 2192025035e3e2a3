"""Pass images and DataFrames to the readers of the commands, through a temporary directory."""

import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.spatialimages import SpatialImage

from neurosvm._utils.threads import limit_threads
from neurosvm._utils.typing import Array
from neurosvm.analysis.trained_model import TrainingRecord
from neurosvm.dataset.identifiers import ID_COLUMN
from neurosvm.dataset.prediction_input import PredictionInput, read_prepared_input
from neurosvm.dataset.prepared import load_prepared_study
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.study import Study
from neurosvm.dataset.study_data import open_study_data, store_maps
from neurosvm.dataset.table_reader import read_table
from neurosvm.errors import InputError, require_option
from neurosvm.images import Volume
from neurosvm.io.nifti import open_image
from neurosvm.matrix import FeatureMatrix
from neurosvm.settings import Analysis, Prepared
from neurosvm.vbm.space import VoxelSpace

_IMAGE_COLUMN = "neurosvm_image"
_MAX_LISTED_ROWS = 5
# The parameters of the classes that have nilearn's or scikit-learn's names, by their names in `Analysis`.
_PARAMETER_NAMES = {
    "fwhm": "smoothing_fwhm",
    "mask": "mask_img",
    "permutations": "n_permutations",
    "seed": "random_state",
    "images": "imgs",
}


@dataclass(frozen=True, eq=False)
class LoadedStudy:
    """A `study`, its matrix `data` and their voxels `space`, and its included `samples`, in the cohort's order."""

    study: Study
    data: FeatureMatrix
    space: VoxelSpace
    samples: SampleTable


class Staging:
    """A temporary `directory` for the arguments of one call that are not files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def stage_image(self, image: Any, name: str) -> Path:
        """Return a file that holds the path or NiBabel `image`. Messages call it `name`."""
        if isinstance(image, str | os.PathLike):
            return Path(image).expanduser().absolute()
        if not isinstance(image, SpatialImage):
            raise InputError(f"{name} must be a path or a NiBabel image, and is a {type(image).__name__}")
        source = image.get_filename()
        is_unchanged = source and Path(source).exists() and not image.in_memory
        if is_unchanged and np.array_equal(open_image(Path(source)).affine, image.affine):
            return Path(source).absolute()
        path = self.directory / f"{name}.nii"
        values = image.get_fdata(caching="unchanged") if image.in_memory else image.dataobj
        header = image.header if isinstance(image, nib.Nifti1Pair) else None
        nib.save(nib.Nifti1Image(np.asarray(values, np.float32), image.affine, header, dtype=np.float32), path)
        return path

    def stage_samples(self, imgs: Any, table: Any) -> tuple[Path, str]:
        """Return a table file with a row for each of `imgs`, and the pattern of their files."""
        is_row = isinstance(table, pd.Series)  # such as table.iloc[5]
        frame = to_frame(table.to_frame().T if is_row else table)
        pattern = f"{{{_IMAGE_COLUMN}}}"
        is_single = isinstance(imgs, str | os.PathLike | SpatialImage)
        paths = (
            [self.stage_image(imgs, "imgs")]
            if is_single
            else [self.stage_image(image, f"imgs[{index}]") for index, image in enumerate(imgs)]
        )
        if not paths:
            raise InputError("`imgs` is empty")
        volume_counts = [int(np.prod(open_image(path).shape[3:])) for path in paths]
        if is_single and volume_counts[0] > 1:
            pattern = str(paths[0])
            paths *= volume_counts[0]
        if table is not None and len(frame) != len(paths):
            raise InputError(f"`imgs` has {len(paths)} images, and there are {len(frame)} rows of values")
        if ID_COLUMN in frame:
            _check_order(frame[ID_COLUMN].astype(str).tolist(), paths)
        frame = frame.reindex(range(len(paths))).assign(**{_IMAGE_COLUMN: paths})
        if not {ID_COLUMN, _IMAGE_COLUMN}.issuperset(frame.columns[:1]):
            frame.insert(0, "", range(len(frame)))  # so that a first column of labels is not taken for identifiers
        path = self.directory / "table.tsv"
        frame.to_csv(path, sep="\t", index=False, na_rep="n/a")
        return path, pattern

    def load_study(self, imgs: Any, table: Any, options: Mapping[str, Any]) -> LoadedStudy:
        """Read, check and smooth `imgs` and `table`, as `analyze` does with the `options` of `Analysis`."""
        options = {name: value for name, value in options.items() if value is not None}
        for name in options.keys() & {"mask", "atlas"}:
            if isinstance(options[name], SpatialImage):
                options[name] = self.stage_image(options[name], _PARAMETER_NAMES.get(name, name))
        if "atlas" in options:
            options["atlas"] = str(options["atlas"])
        table_path, pattern = self.stage_samples(imgs, table)
        study = load_prepared_study(table_path, Prepared(images=pattern), Analysis(name="python", **options))
        stored, space = store_maps(study, self.directory)
        if study.cohort.excluded:
            reasons = [f"{name}: {reason}" for name, reason in study.cohort.excluded[:_MAX_LISTED_ROWS]]
            message = f"{len(study.cohort.excluded)} row(s) were excluded; {'; '.join(reasons)}"
            warnings.warn(self.translate(message), stacklevel=3)
        samples = SampleTable.from_table(read_table(table_path), study.analysis.target).select_rows(study.cohort.rows)
        return LoadedStudy(study, open_study_data(study, stored), space, samples)

    def read_new_samples(self, model: TrainingRecord, imgs: Any, table: Any, fwhm: float | None) -> PredictionInput:
        """Check `imgs` and `table` against `model` and `fwhm`, as `predict` does. No row may be excluded."""
        table_path, pattern = self.stage_samples(imgs, table)
        new_input = read_prepared_input(model.inputs, table_path, pattern, None, fwhm)
        for name, reason in new_input.samples.excluded[:1]:
            raise InputError(f"sample {name} cannot be scored: {reason}")
        return new_input

    def translate(self, message: str) -> str:
        """Make `message` name the arguments, in place of their temporary files and of the fields of `Analysis`."""
        directory = re.escape(f"{self.directory}{os.sep}")
        message = re.sub(rf"{directory}table\.tsv, line (\d+)", lambda match: f"row {int(match[1]) - 1}", message)
        return rename_parameters(re.sub(rf"{directory}(\S+?)\.(nii|tsv)", r"\1", message))


def _check_order(ids: list[str], paths: list[Path]) -> None:
    """Refuse a file that is named after another row's participant, and not after its own."""
    labels = [name.removeprefix("sub-") for name in ids]
    known = set(labels)
    for label, path in zip(labels, paths, strict=True):
        named = re.search(r"sub-([a-zA-Z0-9]+)", path.name)
        if named and named[1] != label and named[1] in known:
            raise InputError(f"`imgs` and the table are in different orders: {path} is in the row of sub-{label}")


def collect_options(estimator: Any, *excluded: str) -> dict[str, Any]:
    """Return the parameters of `estimator`, without `n_jobs` and `excluded`, by their names in `Analysis`."""
    fields = {parameter: field for field, parameter in _PARAMETER_NAMES.items()}
    parameters = estimator.get_params(deep=False).items()
    return {fields.get(name, name): value for name, value in parameters if name not in ("n_jobs", *excluded)}


def rename_parameters(message: str) -> str:
    """Replace the fields of `Analysis` in `message` with the parameters of the classes."""
    return re.sub(r"`(\w+)`", lambda match: f"`{_PARAMETER_NAMES.get(match[1], match[1])}`", message)


@contextmanager
def stage_arguments(n_jobs: int | None) -> Iterator[Staging]:
    """Yield a `Staging`, with `n_jobs` threads. A matrix that was opened in it stays readable afterwards."""
    require_option(n_jobs is None or n_jobs == -1 or n_jobs >= 1, "n_jobs", "None, -1 or at least 1")
    with tempfile.TemporaryDirectory(prefix="neurosvm-") as directory, limit_threads(None if n_jobs == -1 else n_jobs):
        staging = Staging(Path(directory))
        try:
            yield staging
        except InputError as error:
            raise type(error)(staging.translate(str(error))) from None


def to_frame(table: Any) -> pd.DataFrame:
    """Convert a DataFrame, Series, mapping, array, path or None to a DataFrame with text names, indexed from 0."""
    if isinstance(table, str | os.PathLike):
        table = read_table(Path(table).absolute()).cells
    frame = pd.DataFrame(table)
    if frame.index.name == ID_COLUMN and ID_COLUMN not in frame:
        frame = frame.reset_index()
    return frame.reset_index(drop=True).rename(columns=lambda name: name if isinstance(name, str) else f"x{name}")


def list_categorical_columns(frame: pd.DataFrame, names: Any) -> list[str]:
    """List those of `names` that have the categorical type in `frame`, which makes numbers labels."""
    return [name for name in names if name in frame and frame.dtypes[name].name == "category"]


def build_image(study: Study, space: VoxelSpace, values: Array, fill_value: float = 0) -> Any:
    """Place `values` in the voxels `space` of `study`, as a NIfTI image with `fill_value` elsewhere.

    Each row of a 2D array becomes a volume.
    """
    rows = np.atleast_2d(values).astype(np.float32 if values.dtype.kind == "f" else np.int32)
    volumes = np.array([space.unmask(row, fill_value)[space.tissues[0]].data for row in rows])
    image = Volume(volumes if values.ndim == 2 else volumes[0], space.affine).to_image()
    image.set_sform(space.affine, "mni" if study.is_mni else "aligned")
    return image
