"""The interfaces that convert one session's scans to modulated tissue maps, in ITK's world coordinates."""

from pathlib import Path
from typing import Any

import numpy as np
from nipype.interfaces.base import File, InputMultiObject, TraitedSpec, traits

from neurosvm.atlas import load_atlas
from neurosvm.images import Volume
from neurosvm.interfaces.base import Interface, Matrix, VersionedInputSpec
from neurosvm.io.nifti import (
    read_channels,
    read_itk_transform,
    read_scan,
    write_native_volume,
    write_volume,
    write_warp,
)
from neurosvm.preprocess.normalise import modulate, normalise
from neurosvm.preprocess.quality import check_template_fit
from neurosvm.preprocess.realign import realign_runs
from neurosvm.preprocess.segment import segment

_FRACTION_STEP = 1 / 255
_CORRECTED_STEP = 1 / 160  # of the white matter's intensity


class _RealignInputSpec(VersionedInputSpec):
    t1w = InputMultiObject(File(exists=True), mandatory=True, desc="the repeated runs of one session")


class _RealignOutputSpec(TraitedSpec):
    reference = File(exists=True, desc="the only run, or the average of the runs")
    transforms = traits.List(
        Matrix, desc="for each run, the rigid 4 x 4 matrix from the reference's world coordinates to the run's"
    )


class Realign(Interface):
    """Realign repeated runs and average them."""

    input_spec = _RealignInputSpec
    output_spec = _RealignOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the average into `directory`, unless there is one run."""
        scans = [Path(scan) for scan in self.inputs.t1w]
        if len(scans) == 1:
            return {"reference": scans[0], "transforms": [np.eye(4).tolist()]}
        result = realign_runs([read_scan(scan) for scan in scans])
        average = directory / "average.nii"
        write_native_volume(average, result.average, scans[result.reference_index])
        from_reference = np.linalg.inv(read_itk_transform(average))
        transforms = [
            (read_itk_transform(scan) @ transform @ from_reference).tolist()
            for scan, transform in zip(scans, result.transforms, strict=True)
        ]
        return {"reference": average, "transforms": transforms}


class _SegmentInputSpec(VersionedInputSpec):
    reference = File(exists=True, mandatory=True, desc="a T1-weighted scan")


class _SegmentOutputSpec(TraitedSpec):
    tissues = File(exists=True, desc="GM, WM and CSF fractions as one 4D image, cropped to the head")
    corrected = File(exists=True, desc="the denoised scan without its bias field, cropped likewise")
    pose = Matrix
    measures = traits.Dict(traits.Str, traits.Float, desc="quality measures, and tissue volumes in ml")
    skull_stripped = traits.Bool(desc="whether the scan holds only the brain")


class Segment(Interface):
    """Segment a scan into tissue fractions."""

    input_spec = _SegmentInputSpec
    output_spec = _SegmentOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the fractions and the corrected scan into `directory`."""
        reference = Path(self.inputs.reference)
        result = segment(read_scan(reference))
        to_itk = read_itk_transform(reference)
        tissues = directory / "tissues.nii"
        corrected = directory / "corrected.nii"
        write_volume(tissues, result.tissues.quantise(_FRACTION_STEP).apply_transform(to_itk), step=_FRACTION_STEP)
        write_volume(
            corrected, result.corrected.quantise(_CORRECTED_STEP).apply_transform(to_itk), step=_CORRECTED_STEP
        )
        return {
            "tissues": tissues,
            "corrected": corrected,
            "pose": (to_itk @ result.pose).tolist(),
            "measures": result.measures,
            "skull_stripped": result.skull_stripped,
        }


class _NormaliseInputSpec(VersionedInputSpec):
    tissues = File(exists=True, mandatory=True, desc="from Segment")
    pose = Matrix
    measures = traits.Dict(traits.Str, traits.Float, desc="from Segment")


class _NormaliseOutputSpec(TraitedSpec):
    warp = File(exists=True, desc="the whole transform, as an ITK displacement field on the template's grid")
    measures = traits.Dict(traits.Str, traits.Float, desc="the input's, with the fit to the template")


class Normalise(Interface):
    """Register tissue fractions to the template."""

    input_spec = _NormaliseInputSpec
    output_spec = _NormaliseOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the warp into `directory`."""
        tissues = read_channels(Path(self.inputs.tissues))
        warp = normalise(tissues, np.array(self.inputs.pose))
        measures = {**self.inputs.measures, "template_fit": check_template_fit(tissues, warp)}
        write_warp(directory / "warp.nii", warp)
        return {"warp": directory / "warp.nii", "measures": measures}


class _ModulateInputSpec(VersionedInputSpec):
    tissues = File(exists=True, mandatory=True, desc="from Segment")
    warp = File(exists=True, mandatory=True, desc="from Normalise")


class _ModulateOutputSpec(TraitedSpec):
    modulated_gm = File(exists=True, desc="unsmoothed, in the template's space")
    modulated_wm = File(exists=True, desc="unsmoothed, in the template's space")
    region_ml = traits.Dict(traits.Str, traits.Float, desc="the grey matter of each AAL region")


class Modulate(Interface):
    """Warp GM and WM to the template, and scale them by the Jacobian."""

    input_spec = _ModulateInputSpec
    output_spec = _ModulateOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the two maps into `directory`."""
        return write_modulated_maps(Path(self.inputs.tissues), read_channels(Path(self.inputs.warp)), directory)


def write_modulated_maps(tissues_path: Path, warp: Volume, directory: Path) -> dict[str, Any]:
    """Modulate the GM and WM of `tissues_path` by `warp` into `directory`, and return the outputs of `Modulate`."""
    tissues = read_channels(tissues_path)
    maps = modulate(tissues.with_data(tissues.data[:2]), warp)
    gm, wm = maps.data
    gm_path, wm_path = (directory / f"{tissues_path.stem}_{tissue}.nii.gz" for tissue in ("gm", "wm"))
    write_volume(gm_path, maps.with_data(gm), space="mni")
    write_volume(wm_path, maps.with_data(wm), space="mni")
    atlas = load_atlas()
    volumes = np.bincount(atlas.labels.data.ravel(), gm.ravel(), len(atlas.names)) * maps.grid.voxel_ml
    return {
        "modulated_gm": str(gm_path),
        "modulated_wm": str(wm_path),
        "region_ml": dict(zip(atlas.names[1:], volumes[1:].round(4).tolist(), strict=True)),
    }
