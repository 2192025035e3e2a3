"""A scan to import, and the names that mark a scan as T1-weighted or as another kind."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

T1_NAME = re.compile(
    r"(?<![a-z\d])(3d)?s?t1(?!\d)|mp[ _-]?2?[ _-]?rage|spgr|bravo|(?<![a-z])(mpr|tf[el])(?![a-z])", re.IGNORECASE
)
_OTHER_KINDS = {
    "contrast-enhanced": r"gd|gado?|gadolinium|ce|km|t1(w?c|ce|gd)|(post|with)[ _-]?(contrast|con|gd|gad|c)|\+ ?c|c\+",
    "a localiser": r"locali[sz]er|scout|aahead\w*|survey|loc",
    "not T1-weighted": r"t2\w*|(?<!t1.)flair|pdw?|dwi|dti|adc|bold|fmri|swi|tof|asl|inv[ _-]?[12]|t1[ _-]?map",
    "not a scan": r"mask|seg|dseg|aseg|labels?|lesion|roi",
}


@dataclass(frozen=True)
class Scan:
    """The image file `path`, which messages call `name`, and the fields of its BIDS `sidecar`."""

    name: str
    path: Path
    sidecar: dict[str, Any]


def find_other_kind(name: str) -> str | None:
    """Return why a scan whose file or series has this `name` is not a plain T1-weighted one, or None."""
    for kind, words in _OTHER_KINDS.items():
        match = re.search(rf"(?:(?<![a-z\d])|(?=\+))(?:{words})(?![a-z\d])", name, re.IGNORECASE)
        if match:
            return f"'{match[0]}' in its name marks it as {kind}"
    return None
