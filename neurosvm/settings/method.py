"""The options of one model: feature selection, reduction, learner and kernel. Several values define a search."""

import math
import re
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from typing import Any

from neurosvm.errors import InputError, reject_unused_options, require_option
from neurosvm.settings.coercion import coerce_fields
from neurosvm.settings.declaration import (
    AT_LEAST_ONE,
    OPEN_UNIT_INTERVAL,
    Constraint,
    Section,
    declare_option,
    get_value_type,
    is_multivalued,
    validate_fields,
)

# The hyperparameters of each kernel, with their defaults. Kernels are ordered from the simplest.
KERNELS: dict[str, dict[str, float]] = {
    "linear": {},
    "polynomial": {"degree": 3, "gamma": 1, "offset": 1},
    "rbf": {"gamma": 1},
    "laplace": {"gamma": 1},
    "sigmoid": {"gamma": 1, "offset": 0},
    "bessel": {"degree": 1, "gamma": 1, "order": 1},
    "anova": {"degree": 1, "gamma": 1},
    "spline": {},
}
# In the order that breaks ties.
HYPERPARAMETER_NAMES = ("degree", "C", "nu", "gamma", "epsilon", "offset", "order", "neighbours")
RANKINGS = ("t", "cat")
FORWARD_CRITERIA = ("scatter", "score")
DEFAULT_CUT_LEVELS = {"p": 0.001, "fdr": 0.05, "fwe": 0.05, "fndr": 0.8, "top": 1000}

Candidate = dict[str, Any]  # one kernel, and one value for each hyperparameter that applies

_POSITIVE_INTEGER = Constraint.from_range(1, integer=True)
_KERNEL_CONSTRAINT = Constraint(lambda kernel: callable(kernel) or kernel in KERNELS, f"one of {', '.join(KERNELS)}")
_BOOLEAN_LITERALS = {"": True, "true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True, kw_only=True)
class Method:
    """The options of one model.

    Each field is the option of the same name, and its declaration holds its description. None and () select a default
    that depends on the data or on other fields.
    """

    # The choices of `machine` and `reduce` are the registries of `neurosvm.learn`, which also validates them.
    machine: str | None = declare_option(
        None, Section.MACHINE, "the learner (default: c-svc, or epsilon-svr for a numeric target)"
    )
    kernel: tuple[str | Callable[..., Any], ...] = declare_option(
        (),
        Section.MACHINE,
        f"{', '.join(KERNELS)} (default: linear)",
        metavar="NAME",
        choices=KERNELS,
        constraint=_KERNEL_CONSTRAINT,
    )
    C: tuple[float, ...] = declare_option(
        (),
        Section.MACHINE,
        "the cost of an error (default: 1); inf is a hard margin",
        constraint=Constraint.from_range(1e-6),
    )
    nu: tuple[float, ...] = declare_option(
        (), Section.MACHINE, "default: 0.5, or 0.1 for one-class", constraint=OPEN_UNIT_INTERVAL
    )
    epsilon: tuple[float, ...] = declare_option(
        (),
        Section.MACHINE,
        "in standard deviations of the target (default: 0.1)",
        constraint=Constraint.from_range(0, 100),
    )
    gamma: tuple[float, ...] = declare_option(
        (),
        Section.MACHINE,
        "kernlab's sigma or scale (default: 1)",
        constraint=Constraint.from_range(0, closed="neither"),
    )
    degree: tuple[int, ...] = declare_option(
        (), Section.MACHINE, "default: 3 for polynomial, 1 for bessel and anova", constraint=_POSITIVE_INTEGER
    )
    offset: tuple[float, ...] = declare_option(
        (),
        Section.MACHINE,
        "default: 1 for polynomial, 0 for sigmoid",
        constraint=Constraint.from_range(-math.inf, closed="neither"),
    )
    order: tuple[float, ...] = declare_option(
        (), Section.MACHINE, "the order of the Bessel function (default: 1)", constraint=Constraint.from_range(0, 100)
    )
    neighbours: tuple[int, ...] = declare_option(
        (), Section.MACHINE, "k of knn (default: 5)", constraint=_POSITIVE_INTEGER
    )
    class_weight: tuple[str, ...] = declare_option(
        (), Section.MACHINE, "balanced (default), none, or LABEL=WEIGHT ...", metavar="RULE"
    )
    multiclass: str = declare_option("ovo", Section.MACHINE, "one-vs-one or one-vs-rest", choices=("ovo", "ovr"))
    probability: bool = declare_option(False, Section.MACHINE, "add probabilities, calibrated inside each fold")
    scale: str | None = declare_option(
        None,
        Section.MACHINE,
        "raw (default for maps), standard (default for tables), or within each `cv_group`",
        choices=("raw", "standard", "within-group"),
    )
    no_kernel_scaling: bool = declare_option(
        False, Section.MACHINE, "do not scale samples to a mean squared norm of 1: C and gamma are e1071's"
    )

    select: tuple[str, ...] = declare_option(
        (),
        Section.SELECTION,
        "rank by t or cat, search forward by scatter or score, or both (default: t for vbm-mask, none for a table)",
        metavar="STEP",
        choices=RANKINGS + FORWARD_CRITERIA,
    )
    cut: str = declare_option("p", Section.SELECTION, "how a ranking is thresholded", choices=DEFAULT_CUT_LEVELS)
    cut_level: float | None = declare_option(
        None, Section.SELECTION, "default: 0.001 for p, 0.05 for fdr and fwe, 0.8 for fndr, 1000 for top"
    )
    min_cluster: int = declare_option(1, Section.SELECTION, "drop clusters of fewer voxels", constraint=AT_LEAST_ONE)
    min_features: int | None = declare_option(
        None,
        Section.SELECTION,
        "if fewer features pass, use this many of the top-ranked (default: 100 voxels, or 1 column)",
        constraint=AT_LEAST_ONE,
    )
    max_features: int = declare_option(
        10, Section.SELECTION, "the maximum number of features of a forward search", constraint=AT_LEAST_ONE
    )

    reduce: str | None = declare_option(
        None, Section.SELECTION, "principal components, or classical multidimensional scaling"
    )
    variance: float = declare_option(
        0.95,
        Section.SELECTION,
        "the fraction of the variance that pca keeps",
        constraint=Constraint.from_range(0, 1, closed="right"),
    )
    components: int | None = declare_option(
        None, Section.SELECTION, "the maximum number for pca; the number for mds (default: 2)", constraint=AT_LEAST_ONE
    )

    def __post_init__(self) -> None:
        coerce_fields(self)
        validate_fields(self)
        steps = tuple(filter(None, (self.ranking, self.forward_criterion)))
        require_option(self.select == steps, "select", "t or cat, then scatter or score; either step may be omitted")
        if self.cut == "top":
            require_option(_POSITIVE_INTEGER.predicate(self.threshold), "cut_level", "a count of features")
        else:
            require_option(OPEN_UNIT_INTERVAL.predicate(self.threshold), "cut_level", "a probability between 0 and 1")

    @property
    def threshold(self) -> float:
        """`cut_level`, or the default for `cut`."""
        return DEFAULT_CUT_LEVELS[self.cut] if self.cut_level is None else self.cut_level

    @property
    def ranking(self) -> str | None:
        """The ranking step of `select`, if any."""
        return next((step for step in self.select if step in RANKINGS), None)

    @property
    def forward_criterion(self) -> str | None:
        """The criterion of the forward search in `select`, if any."""
        return next((step for step in self.select if step in FORWARD_CRITERIA), None)

    @property
    def has_search(self) -> bool:
        """Whether each fold costs many times one fit."""
        has_grid = any(len(getattr(self, name)) > 1 for name in ("kernel", *HYPERPARAMETER_NAMES))
        return has_grid or self.cut == "fndr" or self.select not in ((), ("t",))

    def reject_unused_options(self, *, has_voxels: bool) -> None:
        """Reject a non-default option that would be ignored, since it is probably a mistake.

        Parameters
        ----------
        has_voxels : bool
            Whether the features are voxels, as opposed to table columns.

        Raises
        ------
        InputError
            Names the first such option.
        """
        has_ranking = bool(self.ranking)
        # For each option: whether it is used, and what it applies to.
        usage = {
            "cut": (has_ranking, "`select` t or cat"),
            "cut_level": (has_ranking, "`select` t or cat"),
            "min_features": (has_ranking and self.cut != "top", "`select` t or cat, with a `cut` other than top"),
            "min_cluster": (has_ranking and has_voxels, "a ranking of voxels"),
            "max_features": (self.forward_criterion, "`select` scatter or score"),
            "variance": (self.reduce == "pca", "`reduce` pca"),
            "components": (self.reduce, "`reduce`"),
        }
        for name, (is_used, scope) in usage.items():
            reject_unused_options({name: not is_used and getattr(self, name) != getattr(Method, name)}, scope)

    def get_min_features(self, *, has_voxels: bool) -> int:
        """Get the minimum number of features that a ranking keeps.

        Parameters
        ----------
        has_voxels : bool
            Whether the features are voxels, as opposed to table columns.

        Returns
        -------
        int
        """
        if self.cut == "top":
            return int(self.threshold)
        return self.min_features or (100 if has_voxels else 1)


def parse_pipeline(text: str) -> tuple[str, dict[str, Any]]:
    """Parse one value of `Analysis.compare`.

    Parameters
    ----------
    text : str
        Space-separated KEY=VALUE tokens, such as "select=cat kernel=rbf C=1,10". KEY is "name" or a field of `Method`.

    Returns
    -------
    name : str
        The name of the model. By default it is derived from the tokens.
    options : dict
        Keyword arguments for `Method`.

    Raises
    ------
    InputError
        If a key is unknown or repeated, a value has the wrong type, or the name is invalid.
    """
    declarations = {declaration.name.lower(): declaration for declaration in fields(Method)}
    options: dict[str, Any] = {}
    name = None
    name_parts = []
    for token in text.split():
        key, _, value = token.partition("=")
        if key == "name":
            name = value
            continue
        declaration = declarations.get(key.lower().replace("-", "_"))
        if declaration is None or declaration.name in options:
            raise InputError(
                f"`compare` '{text}': '{key}' is not an option, or is repeated; the syntax is 'kernel=rbf C=1,10'"
            )
        try:
            options[declaration.name] = _parse_value(declaration, value)
        except (KeyError, ValueError):
            raise InputError(f"`compare` '{text}': '{value}' is not a value of {key}") from None
        name_part = value if get_value_type(declaration) is str else key + value
        name_parts.append(name_part.replace(",", "+").replace("=", ""))
    if name is None:
        name = "-".join(name_parts)
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9+.-]{0,99}", name):
        raise InputError(f"`compare` '{text}' needs a name=... of letters, digits and hyphens")
    return name, options


def _parse_value(declaration: Field[Any], text: str) -> Any:
    value_type = get_value_type(declaration)
    if value_type is bool:
        return _BOOLEAN_LITERALS[text.lower()]
    if is_multivalued(declaration):
        return tuple(map(value_type, text.split(",")))
    return value_type(text)


def serialise_candidate(candidate: Candidate) -> dict[str, Any]:
    """Convert a candidate to JSON values.

    Parameters
    ----------
    candidate : dict
        A kernel and its hyperparameters.

    Returns
    -------
    dict
        A callable becomes its name, and infinity becomes "inf". A learner's internal kernel is omitted.
    """
    serialised: dict[str, Any] = {}
    for name, value in candidate.items():
        if callable(value):
            serialised[name] = getattr(value, "__name__", "callable")
        elif value == math.inf:
            serialised[name] = "inf"
        elif name != "kernel" or value in KERNELS:
            serialised[name] = value
    return serialised
