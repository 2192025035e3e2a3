"""Fit an analysis into the memory and the disk space that it has, or refuse it before it starts."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from neurosvm import matrix
from neurosvm.dataset.study import Study
from neurosvm.errors import InputError
from neurosvm.io.nifti import open_image
from neurosvm.learn.models import list_model_methods
from neurosvm.learn.specification import ModelSpec
from neurosvm.settings import Resources

_GIBIBYTE = 2**30
_BASE_BYTES = 0.45 * _GIBIBYTE  # the libraries, the atlas and the report
_DEFAULT_MEMORY_FRACTION = 0.75  # for matrices, when other programs may need the rest
_MAX_MKL_BYTES = 2 * _GIBIBYTE
_SAMPLE_OUTPUT_BYTES = 2e6  # a z-map and its page


@dataclass(frozen=True)
class MemoryNeeds:
    """The estimated peak memory of an analysis, in bytes.

    Attributes
    ----------
    minimum : float
        With the working matrices on disk.
    matrices : float
        What keeping them in memory adds.
    """

    minimum: float
    matrices: float


@dataclass(frozen=True)
class Budget:
    """The `thread_count` of an analysis, and the bytes of working matrices that go to disk: all of them, or 0."""

    thread_count: int
    scratch_bytes: float


def estimate_memory(study: Study, thread_count: int) -> MemoryNeeds:
    """Estimate the peak memory of `study` on `thread_count` threads, each of which has arrays of its own."""
    analysis = study.analysis
    sample_count, feature_count = study.shape
    matrix_bytes = 4 * sample_count * feature_count
    tile_bytes = 2**15 * sample_count * thread_count
    test_bytes = (
        600 if analysis.tfce else 40
    ) * feature_count * thread_count + 8 * analysis.vbm_permutations * sample_count
    normative_bytes = bool(analysis.normative) * sample_count * (2e5 if study.space else 300 * feature_count)
    step_bytes = max(test_bytes, _estimate_model_bytes(study, thread_count), _estimate_4d_bytes(study), normative_bytes)
    loaded_bytes = matrix_bytes if study.space is None or matrix_bytes <= matrix.MAX_LOADED_BYTES else 0
    minimum = _BASE_BYTES + 150 * feature_count + loaded_bytes + tile_bytes + step_bytes
    return MemoryNeeds(minimum, matrix_bytes * (1 + bool(analysis.harmonize)))


def plan_budget(study: Study, resources: Resources) -> Budget:
    """Choose the most threads that fit in the memory of `resources`, or raise `InputError` if `study` does not fit."""
    limit = resources.memory_bytes
    for thread_count in range(resources.nprocs, 0, -1):
        needs = estimate_memory(study, thread_count)
        if needs.minimum <= limit:
            fits = needs.minimum + needs.matrices <= limit * (1 if resources.mem_gb else _DEFAULT_MEMORY_FRACTION)
            return Budget(thread_count, 0 if fits else needs.matrices)
    source = "`mem_gb` allows" if limit == (resources.mem_gb or 0) * _GIBIBYTE else "the job has"
    required_gib = math.ceil(10 * needs.minimum / _GIBIBYTE) / 10
    has_dense_model = any(map(_count_dense_copies, _list_specs(study)))
    raise InputError(
        f"{study.shape[0]:,} rows of {study.shape[1]:,} values need about {required_gib} GiB of "
        f"memory, and {source} {limit / _GIBIBYTE:.2g} GiB"
        + ("; these models hold every value, so use a smaller `mask` or a linear kernel" if has_dense_model else "")
    )


def check_prediction_memory(sample_count: int, feature_count: int, resources: Resources) -> None:
    """Raise `InputError` unless `resources` hold `sample_count` maps of `feature_count` voxels, for `predict`."""
    row_bytes = 3 * 4 * feature_count
    max_count = max(int((resources.memory_bytes - _BASE_BYTES) // row_bytes), 0)
    if sample_count > max_count:
        raise InputError(
            f"{resources.memory_bytes / _GIBIBYTE:.2g} GiB of memory holds {max_count:,} maps for this model, and "
            f"there are {sample_count:,}; predict them in parts, or raise `mem_gb`"
        )


def check_disk_space(study: Study, budget: Budget, output_dir: Path, scratch_dir: Path, *, is_cached: bool) -> None:
    """Raise `InputError` if a file system lacks the space for an analysis.

    Parameters
    ----------
    study : Study
    budget : Budget
    output_dir, scratch_dir : Path
        They need not exist yet.
    is_cached : bool
        Whether the smoothed maps are on disk already.
    """
    sample_count, feature_count = study.shape
    new_bytes = 0 if is_cached or study.space is None else 4 * sample_count * feature_count
    result_bytes = new_bytes + bool(study.analysis.normative and study.space) * sample_count * _SAMPLE_OUTPUT_BYTES
    output_dir, scratch_dir = (
        next(filter(Path.exists, (path, *path.parents))) for path in (output_dir.absolute(), scratch_dir.absolute())
    )
    needs: Counter[Path] = Counter({output_dir: int(result_bytes)})
    needs[output_dir if scratch_dir.stat().st_dev == output_dir.stat().st_dev else scratch_dir] += int(
        budget.scratch_bytes
    )
    needs[output_dir] = max(needs[output_dir], 2 * new_bytes)  # the matrix is written by row, and then by column
    for directory, required_bytes in needs.items():
        free_bytes = shutil.disk_usage(directory).free
        if required_bytes > free_bytes:
            raise InputError(
                f"{sample_count:,} rows of {feature_count:,} values need {required_bytes / _GIBIBYTE:.2f} GiB of disk "
                f"space in {directory}, which has {free_bytes / _GIBIBYTE:.2f} GiB free; make room, or use a "
                "smaller `mask`"
            )


def _list_specs(study: Study) -> list[ModelSpec]:
    if not study.analysis.has_models:
        return []
    methods = list_model_methods(study.analysis, has_voxels=study.space is not None)
    return [ModelSpec.from_method(method, study.cohort.model_cohort.design) for method in methods.values()]


def _count_dense_copies(spec: ModelSpec) -> tuple[int, int] | None:
    """Count the whole matrices that a model holds, in all and for each thread; None if it reads only tiles."""
    method = spec.method
    is_stepwise = method.ranking == "cat" or method.cut == "fndr" or (method.select and not method.ranking)
    if is_stepwise or spec.transforms_rows or (spec.task.one_class and method.scale == "standard"):
        return 0, 3
    saves_rows = not (spec.is_linear or method.reduce or method.select) or spec.machine == "gp"
    return (3, 0) if saves_rows else None


def _estimate_model_bytes(study: Study, thread_count: int) -> float:
    design = study.cohort.model_cohort.design
    row_count = len(design)
    feature_count = study.shape[1]
    estimates = [0.0]
    for spec in _list_specs(study):
        if spec.is_batched:
            gram_bytes = max(20, 8 + 4 * thread_count)
        elif spec.is_linear and spec.learner.has_support_vectors and not spec.method.reduce:
            gram_bytes = 8 + 16 * thread_count
        else:
            gram_bytes = 16 + 48 * thread_count
        total = gram_bytes * row_count**2 + 150 * feature_count * thread_count
        shared_count, thread_copies = _count_dense_copies(spec) or (0, 0)
        total += 4 * row_count * feature_count * (shared_count + thread_copies * thread_count)
        total += (
            30
            * row_count
            * len(spec.task.contrasts)
            * study.analysis.get_model_permutation_count(has_search=spec.has_search)
        )
        if spec.machine == "mkl":
            total += min(4 * (250 if study.space else feature_count) * row_count**2, _MAX_MKL_BYTES)
        estimates.append(total)
    site_count = len(design.site.levels) if study.analysis.harmonize and design.site else 0
    return max(estimates) + 64 * site_count * feature_count


def _estimate_4d_bytes(study: Study) -> float:
    """A 4D image is read whole."""
    return sum(6 * math.prod(map(int, open_image(maps.paths[0]).shape)) for maps in study.maps if maps.volumes)
