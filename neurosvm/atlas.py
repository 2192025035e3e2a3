"""The templates that are distributed with the package, and atlases of named regions."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import nibabel as nib
import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.images import Grid, Volume, resample_labels

SPACE = "MNI152NLin2009cAsym"
GM, WM, CSF, BONE, SOFT_TISSUE, AIR = range(6)  # channel indices of the head priors
UNLABELLED = "unlabelled"


def get_resource_path(name: str) -> Path:
    """Return the path of a file in `neurosvm.atlases`.

    Parameters
    ----------
    name : str
        File name, with its extension.

    Returns
    -------
    Path
    """
    return Path(str(files("neurosvm.atlases") / name))


def read_resource(name: str) -> Volume:
    """Read one of the images that `atlases/README.md` lists, without caching it.

    Parameters
    ----------
    name : str
        File name, without ``.nii.gz``.

    Returns
    -------
    Volume
    """
    return Volume.from_image(nib.load(get_resource_path(f"{name}.nii.gz")))


load_resource = cache(read_resource)  # callers share the returned array, and must not modify it


def load_head_priors() -> Volume:
    """Load the cached prior probabilities of GM, WM, CSF, bone, soft tissue and air.

    Returns
    -------
    Volume of shape (6, x, y, z)
        With 1.5 mm voxels.
    """
    return load_resource("head_priors")


def load_tissue_template() -> Volume:
    """Load the cached GM and WM template.

    Returns
    -------
    Volume of shape (2, x, y, z)
        On the 1.5 mm grid of every normalised map.
    """
    return load_resource("tissue_template")


@dataclass(frozen=True, eq=False)
class Atlas:
    """A label image and the names of its regions.

    Parameters
    ----------
    labels : Volume of shape (x, y, z)
        Indices into `names`; 0 is unlabelled.
    names : tuple of str
    """

    labels: Volume
    names: tuple[str, ...]

    @classmethod
    def from_labels(cls, labels: Volume, names: dict[int, str]) -> "Atlas":
        """Build an atlas from a label image with arbitrary values.

        Parameters
        ----------
        labels : Volume of shape (x, y, z)
        names : dict of int to str
            Region name by label value. Regions are numbered from 1 in this order; other values become unlabelled.

        Returns
        -------
        Atlas
        """
        values, inverse_indices = np.unique(np.rint(labels.data).astype(int), return_inverse=True)
        index_by_value = {value: index for index, value in enumerate(names, 1)}
        renumbered = np.array([index_by_value.get(value, 0) for value in values.tolist()], np.int32)[inverse_indices]
        return cls(labels.with_data(renumbered.reshape(labels.data.shape)), (UNLABELLED, *names.values()))

    def resample_to(self, grid: Grid) -> Array:
        """Resample the labels by nearest-neighbour interpolation.

        Parameters
        ----------
        grid : Grid

        Returns
        -------
        ndarray of int
            With the shape of `grid`.
        """
        return resample_labels(self.labels, grid).data


def read_region_names(atlas: str) -> dict[int, str]:
    """Read the region names of a distributed atlas.

    Parameters
    ----------
    atlas : {"aal", "aal3"}

    Returns
    -------
    dict of int to str
        Region name by label value.
    """
    with get_resource_path(f"{atlas}.tsv").open(encoding="utf-8") as table:
        return {int(row["index"]): row["name"] for row in csv.DictReader(table, delimiter="\t")}


@cache
def load_atlas(name: str = "aal") -> Atlas:
    """Load and cache a distributed atlas.

    Parameters
    ----------
    name : {"aal", "aal3", "aal_colin27"}, default="aal"
        The first two are in template space. The last is in the space of Colin27, on which AAL was drawn.

    Returns
    -------
    Atlas
    """
    return Atlas.from_labels(read_resource(name), read_region_names(name.partition("_")[0]))
