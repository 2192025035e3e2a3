"""Find each row's image from a pattern such as 'mri/mwp1{participant_id}*.nii'."""

import math
import re
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from neurosvm.dataset.identifiers import ID_COLUMN, strip_padding
from neurosvm.dataset.loading import ScalingReference
from neurosvm.dataset.maps import Maps
from neurosvm.dataset.samples import SampleTable
from neurosvm.errors import InputError
from neurosvm.io.nifti import open_image

IMAGE_EXTENSIONS = (".nii", ".nii.gz", ".img", ".img.gz", ".hdr", ".mgz", ".mgh")
_FIELD = re.compile(r"\{([^{}]+)\}")
_FIELD_BOUNDARY = "\0"
_MAX_PADDED_WIDTH = 10


class ImageFinder:
    """The images of a table's rows.

    Parameters
    ----------
    pattern : str
        A path with `{column}` fields and `*` wildcards, or one 4D image with a volume for each row. A relative path
        starts from the working directory, or else from the table's.
    samples : SampleTable
        The rows, of which at least one must have an image.
    row_count : int
        The number of rows of the table as it was read.
    """

    def __init__(self, pattern: str, samples: SampleTable, row_count: int) -> None:
        self._pattern = pattern
        self._field_names = _FIELD.findall(pattern)
        self._list_directory = cache(_list_directory)
        # Identifiers are tried as they are, then without and with their "sub-"; one spelling applies to all rows.
        for self._base, self._prefix in product((Path.cwd(), samples.table.source.parent), (None, "", "sub-")):
            if any(self._find_images(samples, row) for row in range(len(samples.ids))):
                break
        else:
            raise InputError(f"no file matches `images` '{pattern}' for any row of {samples.table.source}")
        self._series_path = None if self._field_names else self._find_series(samples, row_count)

    @property
    def absolute_pattern(self) -> str:
        """The pattern, valid from any working directory."""
        return str(self._base / Path(self._pattern).expanduser())

    def exclude_unmatched(self, samples: SampleTable) -> SampleTable:
        """Exclude the `samples` that have no image."""
        reason = "no file matches --images"  # stored in summary.json, so its spelling is released
        return samples.exclude([None if self._find_images(samples, row) else reason for row in range(len(samples.ids))])

    def find_maps(self, samples: SampleTable) -> Maps:
        """Return the image of each of `samples`. Several for a row, or one for several rows, raise `InputError`."""
        if self._series_path:
            return Maps((self._series_path,), tuple(samples.rows))
        ids_by_path: dict[Path, str] = {}
        paths = []
        for row, identifier in enumerate(samples.ids):
            path, *others = self._find_images(samples, row)
            if others:
                raise InputError(f"`images` matches more than one file for {identifier}: {path} and {others[0]}")
            if path.resolve() in ids_by_path:
                raise InputError(f"{path} is the image of two rows: {ids_by_path[path.resolve()]} and {identifier}")
            ids_by_path[path.resolve()] = identifier
            paths.append(path)
        return Maps(tuple(paths))

    def build_scaling_reference(self, samples: SampleTable, group_column: str) -> ScalingReference:
        """Return the maps and groups of those `samples` that have a value in `group_column`."""
        samples = samples.exclude_incomplete([group_column])
        groups = np.array(samples.table[group_column].to_labels())
        return ScalingReference(self.find_maps(samples), samples.rows, groups)

    def _find_series(self, samples: SampleTable, row_count: int) -> Path:
        path, *others = self._find_images(samples, 0)
        if others:
            raise InputError(f"`images` '{self._pattern}' matches several files; add {{{ID_COLUMN}}} to the pattern")
        volume_count = math.prod(open_image(path).shape[3:])
        if volume_count != row_count:
            raise InputError(f"{path} has {volume_count} volume(s), but {samples.table.source} has {row_count} rows")
        return path

    def _find_images(self, samples: SampleTable, row: int) -> list[Path]:
        fields = {name: samples.table[name].text[row] for name in self._field_names if name != ID_COLUMN}
        if not all(fields.values()):
            return []
        label = samples.ids[row].removeprefix("sub-")
        prefix = samples.ids[row].removesuffix(label) if self._prefix is None else self._prefix
        paths = self._expand_pattern(fields | {ID_COLUMN: prefix + label})
        number = strip_padding(label)
        if paths or ID_COLUMN not in self._field_names or not number.isdecimal():
            return paths
        # A spreadsheet drops leading zeros. Files of two widths are reported as ambiguous.
        spellings = (prefix + number.zfill(width) for width in range(len(number), _MAX_PADDED_WIDTH + 1))
        return [path for spelling in spellings for path in self._expand_pattern(fields | {ID_COLUMN: spelling})]

    def _expand_pattern(self, fields: dict[str, str]) -> list[Path]:
        """Return the image files that match the pattern with these values of its `fields`."""
        tokens = _FIELD.split(self._pattern)
        tokens[1::2] = [f"{_FIELD_BOUNDARY}{fields[name]}{_FIELD_BOUNDARY}" for name in tokens[1::2]]
        paths = [self._base]
        for part in Path("".join(tokens).removeprefix(_FIELD_BOUNDARY)).expanduser().parts:
            if "*" not in part:
                paths = [directory / part.replace(_FIELD_BOUNDARY, "") for directory in paths]
                continue
            literal_prefix = part.partition("*")[0].replace(_FIELD_BOUNDARY, "")
            expression = _compile_wildcards(part)
            paths = [
                directory / name
                for directory in paths
                for name in self._list_directory(directory)
                if name.startswith(literal_prefix) and expression.fullmatch(name)
            ]
        images = [
            path
            for path in paths
            if path.name.lower().endswith(IMAGE_EXTENSIONS) and (path.is_symlink() or path.exists())
        ]
        return [path for path in images if not (path.suffix == ".hdr" and path.with_suffix(".img") in images)]


def _list_directory(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir()) if directory.is_dir() else []


def _compile_wildcards(part: str) -> re.Pattern[str]:
    """Compile one path component. Only `*` is special. It never continues a field's digits: sub-1* omits sub-10."""
    expression = re.escape(part).replace(r"\*", ".*").replace(f"{_FIELD_BOUNDARY}.*", r"(?!(?<=\d)\d).*")
    expression = expression.replace(f".*{_FIELD_BOUNDARY}", r".*(?!(?<=\d)\d)")
    return re.compile(r"(?!\.)" + expression.replace(_FIELD_BOUNDARY, ""))
