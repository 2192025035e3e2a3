"""Find the files and directories to import, and take each one's labels from its path."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from neurosvm.errors import InputError, require_option
from neurosvm.importing.scans import T1_NAME, find_other_kind

_IMAGE_NAME = re.compile(r"(.+?)\.(nii|nii\.gz|hdr|mgz)", re.IGNORECASE)
_FIELDS = {"subject": "sub", "session": "ses", "run": "run"}
_TOKEN = re.compile(r"(\{[^{}]*\}|\*)")
_T1_SUFFIX = re.compile(r"[_. -]+(t1w?|mprage)$", re.IGNORECASE)

Skipped = list[tuple[str, str]]


@dataclass(frozen=True)
class Source:
    """An image file, or a directory of DICOM files.

    Attributes
    ----------
    path : Path
    name : str
        Its path within the source directory.
    subject, session, run : str
        BIDS labels without their prefixes; empty if there is none.
    """

    path: Path
    name: str
    subject: str
    session: str
    run: str

    @property
    def is_dicom(self) -> bool:
        """Whether it is a directory."""
        return self.path.is_dir()

    @property
    def directory(self) -> Path:
        """Its session's directory within a BIDS data set."""
        return Path(f"sub-{self.subject}", f"ses-{self.session}" if self.session else "")

    @property
    def label(self) -> str:
        """Such as "sub-01_ses-2"."""
        return "_".join(self.directory.parts)


def find_sources(root: Path, pattern: str | None) -> tuple[list[Source], Skipped]:
    """Find what to import.

    Parameters
    ----------
    root : Path
    pattern : str or None
        As in `run_import`. By default each image and each directory in `root` is a subject.

    Returns
    -------
    sources : list of Source
        Sorted by their labels.
    skipped : list of (str, str)
        What else is there, and why it is not imported.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    template = pattern.strip("/") if pattern is not None else "{subject}"
    fields = [token[1:-1] for token in _TOKEN.findall(template) if token != "*"]
    require_option(
        "subject" in fields and _FIELDS.keys() >= set(fields) and ".." not in template.split("/"),
        "pattern",
        "a path within SOURCE that has {subject}, and may have {session}, {run} and *",
    )
    sources = []
    skipped: Skipped = []
    spellings: dict[tuple[str, str], str] = {}
    for path in _iter_entries(root, template.count("/") + 1, skipped):
        name = path.relative_to(root).as_posix()
        image_name = _IMAGE_NAME.fullmatch(name)
        if not (image_name or path.is_dir()):
            skipped.append((name, "it is not a NIfTI file or a directory"))
            continue
        if pattern is None:
            values = {"subject": _T1_SUFFIX.sub("", image_name[1]) if image_name else name}
            remainder = name if image_name else ""
        else:
            values, remainder = _match_pattern(template, name)
        reason = find_other_kind(remainder) if values else remainder
        if reason:
            skipped.append((name, reason))
            continue
        labels = {field: _to_label(field, values[field], spellings) if field in values else "" for field in _FIELDS}
        sources += [
            Source(item, item.relative_to(root).as_posix(), **labels) for item in _select_images(path, root, skipped)
        ]
    if not sources:
        example = "".join(f"; {name}: {reason}" for name, reason in skipped[:1])
        raise InputError(
            f"{root} has nothing to import{example}. Give NIfTI files, or a directory of DICOM files for each subject; "
            "`pattern` describes their names"
        )
    return sorted(sources, key=lambda source: (source.label, source.run.zfill(9), source.name)), skipped


def _iter_entries(directory: Path, depth: int, skipped: Skipped) -> Iterator[Path]:
    """Yield the entries at `depth` below `directory`, without hidden ones."""
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if depth == 1:
            yield path
        elif path.is_dir():
            yield from _iter_entries(path, depth - 1, skipped)
        else:
            skipped.append((path.name, "it does not match `pattern`"))


def _match_pattern(pattern: str, name: str) -> tuple[dict[str, str], str]:
    """Return the fields of `name` and the rest of it; or no fields, and the reason."""

    def match(field_expression: str, wildcard: str) -> re.Match[str] | None:
        parts = []
        for token in _TOKEN.split(pattern):
            field = token[1:-1]
            if token == "*":
                parts.append(wildcard)
            elif _TOKEN.fullmatch(token):
                is_repeated = any(f"<{field}>" in part for part in parts)
                parts.append(f"(?P={field})" if is_repeated else f"(?P<{field}>{field_expression})")
            else:
                parts.append(re.escape(token))
        return re.fullmatch("".join(parts), name, re.IGNORECASE)

    # A field ends at "_" or "." if that fits. Otherwise its longest and its shortest reading must agree.
    found = match("[^/_.]+", "[^/]*?")
    if not found:
        found, shortest = match("[^/]+", "[^/]*?"), match("[^/]+?", "[^/]*")
        if not (found and shortest):
            return {}, "it does not match `pattern`"
        if found.groupdict() != shortest.groupdict():
            return {}, f"`pattern` reads it in two ways: {found.groupdict()} and {shortest.groupdict()}"
    remainder = list(name)
    for field in found.groupdict():
        remainder[slice(*found.span(field))] = " " * len(found[field])
    return found.groupdict(), "".join(remainder)


def _to_label(field: str, text: str, spellings: dict[tuple[str, str], str]) -> str:
    """Keep the letters and digits of `text`. `spellings` holds the text of every label so far."""
    text = re.sub(rf"^{_FIELDS[field]}[-_]", "", text, flags=re.IGNORECASE)
    label = re.sub(r"[^a-zA-Z0-9]", "", unicodedata.normalize("NFKD", text))
    if not label:
        raise InputError(f"the {field} '{text}' has no Latin letter or digit, which a BIDS label needs; rename it")
    other = spellings.setdefault((field, label.casefold()), text)
    if other != text:
        raise InputError(f"'{other}' and '{text}' would both be the {field} {_FIELDS[field]}-{label}; rename one")
    return label


def _select_images(path: Path, root: Path, skipped: Skipped) -> list[Path]:
    """Return the images in `path` that could be T1-weighted, or else `path` itself: a file, or DICOM files."""
    if not path.is_dir():
        return [path]
    files = [Path(parent, name) for parent, _, names in os.walk(path) for name in sorted(names) if name[0] != "."]
    images = [file for file in files if _IMAGE_NAME.fullmatch(file.name)]
    if not images:
        return [path]
    reasons = {image: find_other_kind(image.name) for image in images}
    if any(T1_NAME.search(image.name) for image in images if not reasons[image]):
        reasons = {
            image: reason or (None if T1_NAME.search(image.name) else "another file is named as T1-weighted")
            for image, reason in reasons.items()
        }
    skipped += [(image.relative_to(root).as_posix(), reason) for image, reason in reasons.items() if reason]
    candidates = [image for image, reason in reasons.items() if not reason]
    return candidates or [path]
