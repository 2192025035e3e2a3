"""The interfaces that relate the sessions of one subject to their template, and save the result."""

from pathlib import Path
from typing import Any

from nipype.interfaces.base import File, InputMultiObject, TraitedSpec, traits

from neurosvm.interfaces.anatomical import write_modulated_maps
from neurosvm.interfaces.base import Interface, VersionedInputSpec
from neurosvm.io.files import compute_file_digest
from neurosvm.io.nifti import read_channels, read_scan, read_volume, write_volume
from neurosvm.outputs.subject_files import SessionResult, SubjectFiles
from neurosvm.preprocess.longitudinal.change import measure_changes
from neurosvm.preprocess.subject import build_subject_template

_Files = traits.List(File(exists=True))
_Numbers = traits.Dict(traits.Str, traits.Float)


class _BuildTemplateInputSpec(VersionedInputSpec):
    t1w = InputMultiObject(File(exists=True), mandatory=True, desc="one scan for each session")
    names = traits.List(traits.Str, mandatory=True, desc="a distinct name for each session")


class _BuildTemplateOutputSpec(TraitedSpec):
    template = File(exists=True, desc="the mean of the accepted sessions, in the space midway between them")
    sessions = _Files
    accepted = traits.List(traits.Str, desc="the name of each of `sessions`")
    failures = traits.Dict(traits.Str, traits.Str, desc="why each other session was rejected, by name")


class BuildTemplate(Interface):
    """Align the sessions of a subject, and average them."""

    input_spec = _BuildTemplateInputSpec
    output_spec = _BuildTemplateOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write the template and the aligned sessions into `directory`."""
        paths = dict(zip(self.inputs.names, map(Path, self.inputs.t1w), strict=True))
        # In order of content, so that not even the rounding depends on which session is the first.
        names = sorted(paths, key=lambda name: compute_file_digest(paths[name]))
        result = build_subject_template([read_scan(paths[name]) for name in names], names)
        write_volume(directory / "template.nii", result.average)
        sessions = [directory / f"session{index}.nii" for index in range(len(result.sessions))]
        for path, volume in zip(sessions, result.sessions.values(), strict=True):
            write_volume(path, volume)
        return {
            "template": directory / "template.nii",
            "sessions": list(map(str, sessions)),
            "accepted": list(result.sessions),
            "failures": result.failures,
        }


class _MeasureChangesInputSpec(VersionedInputSpec):
    sessions = _Files
    tissues = File(exists=True, mandatory=True, desc="of the template, from Segment")
    corrected = File(exists=True, mandatory=True, desc="of the template, from Segment")


class _MeasureChangesOutputSpec(TraitedSpec):
    amounts = _Files
    volumes_ml = traits.List(_Numbers, desc="for each session: gm_ml, wm_ml, csf_ml and tiv")


class MeasureChanges(Interface):
    """Compute each session's amounts of GM and WM, in the space of the subject's template."""

    input_spec = _MeasureChangesInputSpec
    output_spec = _MeasureChangesOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write one 4D image for each session into `directory`."""
        tissues = read_channels(Path(self.inputs.tissues))
        sessions = [read_volume(Path(path)) for path in self.inputs.sessions]
        tiv = float(tissues.millilitres().sum())
        paths = []
        volumes_ml = []
        for index, amounts in enumerate(measure_changes(sessions, read_volume(Path(self.inputs.corrected)), tissues)):
            paths.append(directory / f"amounts{index}.nii")
            write_volume(paths[-1], amounts)
            gm_ml, wm_ml = amounts.millilitres().tolist()
            volumes_ml.append({"gm_ml": gm_ml, "wm_ml": wm_ml, "csf_ml": tiv - gm_ml - wm_ml, "tiv": tiv})
        return {"amounts": list(map(str, paths)), "volumes_ml": volumes_ml}


class _ModulateSessionsInputSpec(VersionedInputSpec):
    amounts = _Files
    warp = File(exists=True, mandatory=True, desc="of the template, from Normalise")


class _ModulateSessionsOutputSpec(TraitedSpec):
    modulated_gm = _Files
    modulated_wm = _Files
    region_ml = traits.List(_Numbers, desc="for each session: the grey matter of each AAL region")


class ModulateSessions(Interface):
    """Do as `Modulate` does for each session, through one warp."""

    input_spec = _ModulateSessionsInputSpec
    output_spec = _ModulateSessionsOutputSpec

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write two maps for each session into `directory`."""
        warp = read_channels(Path(self.inputs.warp))
        outputs = [write_modulated_maps(Path(path), warp, directory) for path in self.inputs.amounts]
        return {name: [session[name] for session in outputs] for name in outputs[0]}


class _SaveSubjectInputSpec(VersionedInputSpec):
    files = traits.Instance(SubjectFiles, mandatory=True, desc="the paths of the derivatives")
    accepted = traits.List(traits.Str, mandatory=True)
    failures = traits.Dict(traits.Str, traits.Str, usedefault=True)
    modulated_gm = _Files
    modulated_wm = _Files
    volumes_ml = traits.List(_Numbers, mandatory=True)
    region_ml = traits.List(_Numbers, mandatory=True)


class _SaveSubjectOutputSpec(TraitedSpec):
    sidecar = File(exists=True)


class SaveSubject(Interface):
    """Write the outputs of `init_longitudinal_wf` as derivatives, the sidecar last."""

    input_spec = _SaveSubjectInputSpec
    output_spec = _SaveSubjectOutputSpec
    _always_run = True

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Write into the output directory; `directory` is unused."""
        inputs = self.inputs
        results = {label: SessionResult(failure=failure) for label, failure in inputs.failures.items()}
        maps = {}
        for index, label in enumerate(inputs.accepted):
            volumes_ml = {name: round(value, 3) for name, value in inputs.volumes_ml[index].items()}
            results[label] = SessionResult(volumes_ml=volumes_ml, region_ml=dict(inputs.region_ml[index]))
            maps[label] = {"GM": Path(inputs.modulated_gm[index]), "WM": Path(inputs.modulated_wm[index])}
        inputs.files.save_results(results, maps)
        return {"sidecar": inputs.files.sidecar_path}
