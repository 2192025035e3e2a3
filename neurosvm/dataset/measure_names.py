"""Recognise brain measures by the names that FreeSurfer, CAT12, FSL and the shipped atlases give them."""

import re
from collections.abc import Iterable
from functools import cache

from neurosvm.atlas import read_region_names

_UNIT = r"(vol|volume|ml|cc|cm3|mm3)"
_TIV_NAME = re.compile(rf"(vol)?([es]?(tiv|icv)|(estimated|segmented)?(total)?intracranial)({_UNIT}{{1,2}})?")
_ANATOMY = re.compile(
    r"hippo|amygd|thal|caudate|putamen|pallid|accumbens|striat|ventric|latvent|ventraldc|cerebel|cerebr|vermis|brain"
    r"|cortex|cortical|subcort|gyrus|sulc|lobe|lobul|front|pariet|tempor|occipit|insula|cingul|cuneus|fusiform|lingual"
    r"|rhinal|calcarine|(pre|post|para)central|supramarginal|bankssts|pars(op|orb|tri)|opercul|callos|chiasm|plexus"
    r"|vessel|intensit|whitematter|gr[ae]ymatter|totalgray|tentorial|maskvol|surfarea|thickness|subiculum"
    r"|fimbria|dentate|medulla|claustrum|nigra|whitesurf|molecularlayer|gcmldg|^cc(mid)?(anterior|posterior|central)$"
)
# Short names have other meanings too: WM is also working memory, and CSF has biomarkers.
_SIDE = r"(left|right|lh|rh|l|r)"
_QUALIFIER = rf"({_SIDE}|{_UNIT}|total|abs|rel|fraction|percent|mean|norm)"
_ABBREVIATION = re.compile(
    rf"{_QUALIFIER}*((gm|wm|csf|tb)v?|wmh|ca[1-4](head|body)?|pons|hata|hc|hip|amy|put|pal|caud|accumb){_QUALIFIER}*"
)
_HEMISPHERE_PREFIX = re.compile(r"(ctx[_-]|wm[_-])?[lr]h[_.-]", re.IGNORECASE)
_CLINICAL_WORDS = {"score", "test", "battery", "scale", "age", "memory", "duration", "injury", "dx", "diagnosis"}


def find_tiv_names(names: Iterable[str]) -> list[str]:
    """Return those of `names` that denote total intracranial volume, with "tiv" first."""
    return sorted(filter(is_tiv_name, names), key=lambda name: name.casefold() != "tiv")


def is_tiv_name(name: str) -> bool:
    """Return whether the column `name` denotes total intracranial volume."""
    return bool(_TIV_NAME.fullmatch(_strip_separators(name)))


def is_brain_measure(name: str) -> bool:
    """Return whether the column `name` denotes an anatomical measure, and not a clinical score."""
    key = _strip_separators(name)
    if _ANATOMY.search(key):
        return _CLINICAL_WORDS.isdisjoint(re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
    return key in _get_atlas_names() or bool(_ABBREVIATION.fullmatch(key) or _HEMISPHERE_PREFIX.match(name))


def _strip_separators(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@cache
def _get_atlas_names() -> set[str]:
    return {_strip_separators(name) for atlas in ("aal", "aal3") for name in read_region_names(atlas).values()}
