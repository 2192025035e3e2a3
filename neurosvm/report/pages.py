"""Render the HTML templates. Every value is escaped, so a user's label cannot inject markup."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from neurosvm import __version__

# By attribute of `analysis.metrics.Performance`, in the order of display.
MEASURE_NAMES = {
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "auc": "AUC",
    "r": "Correlation r",
    "r2": "R²",
    "mae": "Mean absolute error",
    "baseline_mae": "Error of predicting the training mean",
}
TISSUE_NAMES = {"GM": "grey matter", "WM": "white matter"}


def render_template(template_name: str, **context: Any) -> str:
    """Render a file of `templates/`.

    Parameters
    ----------
    template_name : str
        Its file name.
    **context
        Its variables. Reading an undefined one is an error.

    Returns
    -------
    str
        HTML.
    """
    return _build_environment().get_template(template_name).render(version=__version__, **context)


def encode_data_url(content: bytes, media_type: str) -> str:
    """Encode `content` as a base64 data URL of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def lowercase_first(text: str) -> str:
    """Convert the first letter of `text` to lower case, unless `text` is an acronym."""
    return text if text.isupper() else text[0].lower() + text[1:]


def _format_number(value: Any, format_spec: str = ".4g") -> str:
    """Apply `format_spec` to a float, or "," to an int. None is "n/a", and other values are unchanged."""
    if value is None:
        return "n/a"
    number_type = int if format_spec == "," else float
    if format_spec.startswith("."):
        format_spec = f"z{format_spec}"  # no negative zero
    return format(value, format_spec) if isinstance(value, number_type) else str(value)


def _format_p_value(p_value: float) -> str:
    """Format as journals do, with enough digits to show on which side of 0.05 it lies."""
    if p_value < 0.0009995:
        return "< 0.001"
    text = f"{p_value:.3f}"
    return f"{p_value:.5f}" if text == "0.050" and p_value != 0.05 else text


def _allow_breaks(text: str) -> Markup:
    """Let a long name wrap after each underscore, so that a wide table fits the page."""
    return Markup("_<wbr>").join(str(text).split("_"))


def _list_columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _group_by_reason(excluded: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Map each reason to its identifiers, both sorted."""
    ids_by_reason: dict[str, list[str]] = {}
    for participant_id, reason in sorted(set(excluded)):
        ids_by_reason.setdefault(reason, []).append(participant_id)
    return dict(sorted(ids_by_reason.items()))


@cache
def _build_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("neurosvm.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_number": _format_number,
        "allow_breaks": _allow_breaks,
        "format_p_value": _format_p_value,
        "lowercase_first": lowercase_first,
        "measure_name": MEASURE_NAMES.get,
        "tissue_name": TISSUE_NAMES.get,
        "list_columns": _list_columns,
        "group_by_reason": _group_by_reason,
    }
    # The page's Content Security Policy allows only the script with this hash.
    script = (files("neurosvm.report") / "templates" / "page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_hash": script_hash}
    return environment
