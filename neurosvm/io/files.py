"""Write files atomically, and compute their digests and signatures."""

import csv
import hashlib
import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def make_partial_path(path: Path) -> Path:
    """Return a unique hidden path beside `path`, which `remove_partial_files` recognises."""
    return path.with_name(f".{_hash_name(path.name)}-{uuid.uuid4().hex[:12]}.partial")


def _hash_name(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def remove_partial_files(directory: Path, name: str | None = None) -> None:
    """Remove the partial files of a killed process. The caller must hold the lock that protects them.

    Parameters
    ----------
    directory : Path
        The directory to search.
    name : str, optional
        Remove only the partial versions of this entry.
    """
    for path in directory.glob(f".{_hash_name(name) if name else '*'}-*.partial"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` if the block succeeds. Parent directories are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = make_partial_path(path)
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{path} could not be written: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Write `content` to `path` atomically, with text as UTF-8, and create its parent directories."""
    with atomic_file(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def format_json(content: Any) -> str:
    """Return `content` as indented JSON, with arrays as lists and paths as strings. NaN raises `ValueError`."""

    def convert_value(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(content, indent=2, default=convert_value, ensure_ascii=False, allow_nan=False) + "\n"


def read_json_record(path: Path) -> dict[str, Any] | None:
    """Read the JSON object in `path`. Return None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def write_tsv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table atomically.

    Parameters
    ----------
    path : Path
        The file.
    columns : sequence of str
        The header.
    rows : iterable of mapping
        Values by column. None or an absent key is written as n/a, and a float with 7 significant digits.
    """
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)
    write_file(path, text.getvalue())


def write_records(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Call `write_tsv` with every column that any of `rows` has, in order of first appearance."""
    write_tsv(path, list(dict.fromkeys(column for row in rows for column in row)), rows)


def _format_cell(value: Any) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, float):
        return f"{value:.7g}"
    text = str(value)
    # A spreadsheet would evaluate a formula, unless a quotation mark precedes it.
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-][\d.]*", text)
    return f"'{text}" if is_formula else text


def get_file_signature(path: Path) -> list[int]:
    """Return the size, mtime and ctime (in ns) of `path`, which change whenever its content may have."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
