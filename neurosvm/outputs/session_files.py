"""The paths of one session's derivatives, and whether they are up to date."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from neurosvm import METHOD_VERSION
from neurosvm.atlas import SPACE
from neurosvm.dataset.bids import Session
from neurosvm.io.files import compute_file_digest, get_file_signature, remove_partial_files
from neurosvm.io.locks import file_lock
from neurosvm.outputs.ownership import is_neurosvm_page, reject_overwrite
from neurosvm.outputs.sidecar import (
    SIDECAR_SUFFIX,
    InputFile,
    Sidecar,
    get_modulated_suffix,
    read_sidecar,
    write_sidecar,
)


@dataclass(frozen=True)
class SessionFiles:
    """The derivatives of `session` under `output_dir`."""

    output_dir: Path
    session: Session

    @cached_property
    def prefix(self) -> str:
        """The file name prefix: the session's label, with more entities if other scans' maps use that label."""
        label = self.session.label
        for prefix in (label, label + self.session.shared_entities):
            if not self._has_other_selection(prefix):
                return prefix
        checksum = zlib.crc32(os.fsencode(" ".join(scan.name for scan in self.session.scans)))
        return f"{label}_acq-{checksum:08x}"

    @property
    def label(self) -> str:
        """The session's label, such as "sub-01_ses-2"."""
        return self.session.label

    @property
    def reference_path(self) -> Path:
        """The session's only scan, or else the average of its runs."""
        return self.session.scans[0] if len(self.session.scans) == 1 else self.average_path

    @property
    def anat_directory(self) -> Path:
        """The directory of the maps, which exists only for a session that has them."""
        return self.output_dir / self.session.relative_directory

    @property
    def brain_mask_path(self) -> Path:
        """The intracranial mask."""
        return self._get_anat_path("desc-brain_mask.nii.gz")

    @property
    def warp_path(self) -> Path:
        """The ITK displacement field to the template."""
        return self._get_anat_path(f"from-T1w_to-{SPACE}_mode-image_xfm.nii.gz")

    @property
    def average_path(self) -> Path:
        """The average of repeated runs."""
        return self._get_anat_path("desc-average_T1w.nii.gz")

    @property
    def page_path(self) -> Path:
        """The quality page."""
        return self.anat_directory.parent / f"{self.prefix}_quality.html"

    @property
    def sidecar_path(self) -> Path:
        """The sidecar."""
        return self.anat_directory.parent / f"{self.prefix}{SIDECAR_SUFFIX}"

    @property
    def was_interrupted(self) -> bool:
        """Whether a job was killed while processing this session, or is still processing it."""
        return self._lock_path.exists()

    def get_tissue_path(self, tissue: str) -> Path:
        """Return the path of the native-space fractions of `tissue`."""
        return self._get_anat_path(f"label-{tissue}_probseg.nii.gz")

    def get_modulated_path(self, tissue: str) -> Path:
        """Return the path of the modulated map of `tissue`."""
        return self._get_anat_path(get_modulated_suffix(tissue))

    def get_longitudinal_path(self, tissue: str) -> Path:
        """Return the path of the map of `tissue` through the subject's template."""
        return self._get_anat_path(get_modulated_suffix(tissue, "longitudinal"))

    def get_run_transform_path(self, scan: Path) -> Path:
        """Return the path of the rigid transform of the run `scan`."""
        # A run may be part of several selections, each with a reference of its own.
        selection = self.prefix.removeprefix(self.session.label).replace("_", "").replace("-", "")
        return self.anat_directory / f"{scan.name.rpartition('_')[0]}_from-orig_to-T1w{selection}_mode-image_xfm.txt"

    def read_matching_sidecar(self) -> Sidecar | None:
        """Read the sidecar if it names this session's scans, whatever their content and its method."""
        sidecar = read_sidecar(self.sidecar_path)
        scan_names = [scan.name for scan in self.session.scans]
        return sidecar if sidecar and [scan.name for scan in sidecar.inputs] == scan_names else None

    def read_current_sidecar(self, *, any_method: bool = False) -> Sidecar | None:
        """Read the sidecar if the scans are unchanged and every output exists.

        Parameters
        ----------
        any_method : bool
            Whether an earlier preprocessing method counts too.

        Returns
        -------
        Sidecar or None
            None if the session must be processed.
        """
        sidecar = self.read_matching_sidecar()
        if not sidecar or not (any_method or sidecar.method_version == METHOD_VERSION):
            return None
        inputs = []
        try:
            for stored, scan in zip(sidecar.inputs, self.session.scans, strict=True):
                signature = get_file_signature(scan)
                if signature != stored.signature and compute_file_digest(scan) != stored.digest:
                    return None
                inputs.append(replace(stored, signature=signature))
            directory = self.anat_directory.parent
            if any((directory / name).stat().st_size != size for name, size in sidecar.output_sizes.items()):
                return None
        except OSError:
            return None
        if inputs != sidecar.inputs:
            self._refresh_signatures(sidecar, inputs)
        return sidecar

    def check_overwrite(self) -> None:
        """Raise `InputError` if other files have the output names. The page is written first and removed last."""
        if self.sidecar_path.exists() or is_neurosvm_page(self.page_path) or self.was_interrupted:
            return
        maps = [*map(self.get_tissue_path, ("GM", "WM", "CSF")), *map(self.get_modulated_path, ("GM", "WM"))]
        reject_overwrite([self.page_path, *maps, self.brain_mask_path, self.warp_path, self.average_path])

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Wait for any other job on this session, and remove the partial files of a killed one."""
        with file_lock(self._lock_path) as is_locked:
            if is_locked:
                remove_partial_files(self.anat_directory.parent)
                remove_partial_files(self.anat_directory)
            yield

    def remove_stale_lock(self) -> None:
        """Remove the lock of a job that was killed after it had finished this session."""
        if self.was_interrupted:
            with suppress(OSError), file_lock(self._lock_path, wait=False):
                pass  # releasing a lock removes its file

    def remove_outputs(self) -> None:
        """Remove the sidecar, and then the files that it lists."""
        sidecar = read_sidecar(self.sidecar_path)
        self.sidecar_path.unlink(missing_ok=True)
        for name in reversed(sidecar.output_sizes) if sidecar else ():
            if Path(name).parent.as_posix() in (".", "anat"):
                (self.anat_directory.parent / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.anat_directory.rmdir()

    def save_sidecar(self, inputs: list[InputFile], outputs: Sequence[Path], **sidecar_fields: Any) -> Sidecar:
        """Write the sidecar, which completes the session.

        Parameters
        ----------
        inputs : list of InputFile
            The scans, described before they were read.
        outputs : sequence of Path
            Every file that was written.
        **sidecar_fields
            Further fields of `Sidecar`.

        Returns
        -------
        Sidecar
            As written.
        """
        directory = self.anat_directory.parent
        sidecar = Sidecar(
            participant_id=self.session.subject,
            session_id=self.session.session,
            inputs=inputs,
            unselected=list(self.session.unselected),
            output_sizes={path.relative_to(directory).as_posix(): path.stat().st_size for path in outputs},
            **sidecar_fields,
        )
        write_sidecar(self.sidecar_path, sidecar)
        return sidecar

    @property
    def _lock_path(self) -> Path:
        return self.anat_directory.parent / ".lock"

    def _get_anat_path(self, suffix: str) -> Path:
        return self.anat_directory / f"{self.prefix}_{suffix}"

    def _has_other_selection(self, prefix: str) -> bool:
        """Whether the maps under `prefix` are of scans that a filter chose in place of these."""
        sidecar = read_sidecar(self.anat_directory.parent / f"{prefix}{SIDECAR_SUFFIX}")
        if not sidecar or sidecar.failure:
            return False
        names = {scan.name for scan in self.session.scans}
        other_names = {scan.name for scan in sidecar.inputs} - names
        other_exists = any(os.path.lexists(self.session.scans[0].with_name(name)) for name in other_names)
        return other_exists or not names.isdisjoint(sidecar.unselected)

    def _refresh_signatures(self, sidecar: Sidecar, inputs: list[InputFile]) -> None:
        """After a copy, new signatures save hashing the scans on every run."""
        with suppress(OSError), file_lock(self._lock_path, wait=False) as is_locked:
            if is_locked and read_sidecar(self.sidecar_path) == sidecar:
                write_sidecar(self.sidecar_path, replace(sidecar, inputs=inputs))
