"""The paths of one subject's longitudinal derivatives, their sidecar in format 1, and whether they are up to date."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from neurosvm import METHOD_VERSION, __version__
from neurosvm.dataset.bids import Session
from neurosvm.dataset.preprocessed import PreprocessedSession
from neurosvm.io.files import format_json, read_json_record, remove_partial_files, write_file
from neurosvm.io.locks import file_lock
from neurosvm.io.nifti import copy_image
from neurosvm.outputs.ownership import reject_overwrite
from neurosvm.outputs.session_files import SessionFiles
from neurosvm.settings import TISSUES

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class SessionResult:
    """One session's tissue volumes and regional grey matter through its subject's template, or why it has none."""

    failure: str | None = None
    volumes_ml: dict[str, float] = field(default_factory=dict)
    region_ml: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class SubjectFiles:
    """The longitudinal derivatives of one subject.

    Attributes
    ----------
    sessions : tuple of SessionFiles
        The sessions that have cross-sectional maps.
    digests : dict of str to list of str
        By session label, the SHA-256 of each scan from which those maps were made.
    """

    sessions: tuple[SessionFiles, ...]
    digests: dict[str, list[str]]

    @property
    def label(self) -> str:
        """The subject, with its `sub-`."""
        return self.sessions[0].session.subject

    @property
    def sidecar_path(self) -> Path:
        """The sidecar."""
        return self._directory / f"{self.label}_longitudinal.json"

    @property
    def was_interrupted(self) -> bool:
        """Whether a job was killed while processing this subject, or is still processing it."""
        return self._lock_path.exists()

    def read_current_results(self) -> dict[str, SessionResult] | None:
        """Read each session's result by its label; None unless they are of these scans, and every output exists."""
        content = read_json_record(self.sidecar_path) or {}
        if content.get("method_version") != METHOD_VERSION or content.get("inputs") != self.digests:
            return None
        try:
            if any((self._directory / name).stat().st_size != size for name, size in content["outputs"].items()):
                return None
            return {
                label: SessionResult(
                    failure=entry["failure"], volumes_ml=entry["volumes_ml"], region_ml=entry["region_ml"]
                )
                for label, entry in content["sessions"].items()
            }
        except (OSError, KeyError, TypeError):
            return None

    def restrict_to_stored(self) -> "SubjectFiles":
        """Keep the sessions that the sidecar names, which `session_label` may have chosen; all if it names none."""
        labels = (read_json_record(self.sidecar_path) or {}).get("inputs") or {}
        sessions = tuple(files for files in self.sessions if files.label in labels) or self.sessions
        return SubjectFiles(sessions, {files.label: self.digests[files.label] for files in sessions})

    def check_overwrite(self) -> None:
        """Raise `InputError` if files that the sidecar does not list have the output names."""
        owned = self._list_outputs()
        paths = [session.get_longitudinal_path(tissue) for session in self.sessions for tissue in TISSUES]
        reject_overwrite([path for path in paths if path not in owned])
        if "method_version" not in (read_json_record(self.sidecar_path) or {}):
            reject_overwrite([self.sidecar_path])

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Wait for any other job on this subject, and remove the partial files of a killed one."""
        with file_lock(self._lock_path) as is_locked:
            if is_locked:
                remove_partial_files(self._directory, self.sidecar_path.name)
                for session in self.sessions:
                    for tissue in TISSUES:
                        remove_partial_files(session.anat_directory, session.get_longitudinal_path(tissue).name)
            yield

    def save_results(self, results: Mapping[str, SessionResult], maps: Mapping[str, Mapping[str, Path]]) -> None:
        """Replace the subject's maps, and then write the sidecar that completes them.

        Parameters
        ----------
        results : mapping of str to SessionResult
            By session label.
        maps : mapping of str to mapping of str to Path
            The images to copy, by session label and tissue.
        """
        sources = {
            session.get_longitudinal_path(tissue): source
            for session in self.sessions
            for tissue, source in maps.get(session.label, {}).items()
        }
        old_paths = self._list_outputs()
        # The files are listed before they are written, so that none is taken for the user's after a crash.
        self._write_sidecar(None, {}, dict.fromkeys([*old_paths, *sources], 0))
        for path in old_paths:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()
        for path, source in sources.items():
            copy_image(source, path)
        self._write_sidecar(self.digests, results, {path: path.stat().st_size for path in sources})

    def apply_results(
        self, results: Mapping[str, SessionResult], preprocessed: Mapping[Session, PreprocessedSession]
    ) -> dict[Session, PreprocessedSession]:
        """Return this subject's `preprocessed` sessions with the maps, volumes and failures of `results`."""
        updated = {}
        for files in self.sessions:
            result = results[files.label]
            cross_sectional = preprocessed[files.session]
            updated[files.session] = replace(
                cross_sectional,
                failure=result.failure,
                measures=cross_sectional.measures | result.volumes_ml,
                region_ml=result.region_ml,
                modulated_maps={tissue: files.get_longitudinal_path(tissue) for tissue in TISSUES},
            )
        return updated

    @property
    def _directory(self) -> Path:
        return self.sessions[0].output_dir / self.label

    @property
    def _lock_path(self) -> Path:
        return self._directory / ".longitudinal.lock"

    def _list_outputs(self) -> list[Path]:
        names = (read_json_record(self.sidecar_path) or {}).get("outputs", {})
        return [
            self._directory / name
            for name in names
            if "desc-longitudinal" in name and ".." not in Path(name).parts and not Path(name).is_absolute()
        ]

    def _write_sidecar(
        self, digests: dict[str, list[str]] | None, results: Mapping[str, SessionResult], sizes: Mapping[Path, int]
    ) -> None:
        content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "method_version": METHOD_VERSION,
            "neurosvm_version": __version__,
            "participant_id": self.label,
            "inputs": digests,
            "outputs": {path.relative_to(self._directory).as_posix(): size for path, size in sizes.items()},
            "sessions": {
                label: {"failure": result.failure, "volumes_ml": result.volumes_ml, "region_ml": result.region_ml}
                for label, result in sorted(results.items())
            },
        }
        write_file(self.sidecar_path, format_json(content))


def list_subject_files(output_dir: Path, sessions: Sequence[Session]) -> list[SubjectFiles]:
    """Group `sessions` by subject, without those that have no maps of the current method in `output_dir`."""
    by_subject: dict[str, dict[SessionFiles, list[str]]] = {}
    for session in sessions:
        files = SessionFiles(output_dir, session)
        sidecar = files.read_matching_sidecar()
        if sidecar and not sidecar.failure and sidecar.method_version == METHOD_VERSION:
            by_subject.setdefault(session.subject, {})[files] = [scan.digest for scan in sidecar.inputs]
    return [
        SubjectFiles(tuple(digests), {files.label: values for files, values in digests.items()})
        for digests in by_subject.values()
    ]
