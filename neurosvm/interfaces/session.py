"""Save one session's derivatives."""

from pathlib import Path
from typing import Any

import numpy as np
from nipype.interfaces.base import File, TraitedSpec, traits

from neurosvm.interfaces.base import Interface, Matrix, VersionedInputSpec
from neurosvm.io.files import write_file
from neurosvm.io.nifti import read_channels, read_volume
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.outputs.session_maps import write_native_maps, write_run_average, write_template_maps
from neurosvm.outputs.sidecar import InputFile
from neurosvm.preprocess.quality import rate_quality
from neurosvm.report.quality import render_scan_report


class _SaveSessionInputSpec(VersionedInputSpec):
    files = traits.Instance(SessionFiles, mandatory=True, desc="the paths of the derivatives")
    scans = traits.List(traits.Instance(InputFile), mandatory=True, desc="described before they were read")
    reference = File(exists=True, mandatory=True)
    transforms = traits.List(Matrix, mandatory=True)
    tissues = File(exists=True, mandatory=True)
    corrected = File(exists=True, mandatory=True)
    skull_stripped = traits.Bool(mandatory=True)
    pose = Matrix
    warp = File(exists=True, mandatory=True)
    modulated_gm = File(exists=True, mandatory=True)
    modulated_wm = File(exists=True, mandatory=True)
    measures = traits.Dict(traits.Str, traits.Float, mandatory=True)
    region_ml = traits.Dict(traits.Str, traits.Float, mandatory=True)


class _SaveSessionOutputSpec(TraitedSpec):
    sidecar = File(exists=True)


class SaveSession(Interface):
    """Write the outputs of `init_anatomical_wf` as derivatives: the quality page first, and the sidecar last."""

    input_spec = _SaveSessionInputSpec
    output_spec = _SaveSessionOutputSpec
    _always_run = True

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write into the output directory; `directory` is unused."""
        inputs = self.inputs
        files = inputs.files
        reference = Path(inputs.reference)
        tissues = read_channels(Path(inputs.tissues))
        rating, limiting_measures = rate_quality(inputs.measures)
        measures = {name: round(value, 3 if value > 10 else 5) for name, value in inputs.measures.items()}
        corrected = read_volume(Path(inputs.corrected))
        pose = np.array(inputs.pose)
        page = render_scan_report(files.session.label, corrected, tissues, pose, measures, rating, limiting_measures)
        write_file(files.page_path, page)

        outputs = [files.page_path, *write_native_maps(files, tissues, reference)]
        outputs += write_template_maps(files, Path(inputs.warp), Path(inputs.modulated_gm), Path(inputs.modulated_wm))
        if len(inputs.transforms) > 1:
            transforms = [np.array(transform) for transform in inputs.transforms]
            outputs += write_run_average(files, reference, transforms, skull_stripped=inputs.skull_stripped)
        files.save_sidecar(
            list(inputs.scans),
            outputs,
            rating=rating,
            limiting_measures=limiting_measures,
            measures=measures,
            region_ml=dict(inputs.region_ml),
        )
        return {"sidecar": files.sidecar_path}
