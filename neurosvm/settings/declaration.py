"""Declare an option once, as a dataclass field, and validate a settings object against its declarations.

The annotation of a field gives its value type and arity: ``bool`` is a flag, and ``tuple[X, ...]`` takes several
values. The metadata gives the rest. `neurosvm.cli.options` derives the parser and the recipe reader from both.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum
from numbers import Real
from typing import Any, Self, get_args, get_origin

from neurosvm.errors import require_option


class Section(Enum):
    """A group of options. The value is its title in the command's help."""

    SCANS = "scans"
    TABLES = "tables"
    MAPS = "maps"
    FEATURES = "features"
    DESIGN = "design"
    VOXELS = "voxels"
    MACHINE = "machine (several values are searched, inside the folds)"
    SELECTION = "selection and reduction, inside the folds"
    VALIDATION = "validation"
    PREDICTION = "prediction"
    IMPORT = "import"
    JOBS = "jobs"
    RUNNING = "running"


@dataclass(frozen=True)
class Constraint:
    """A condition on one value.

    Attributes
    ----------
    predicate : callable
        Returns whether a value is valid.
    description : str
        Completes the error message "`name` must be ...".
    """

    predicate: Callable[[Any], bool]
    description: str

    @classmethod
    def from_range(
        cls, lower: float, upper: float = math.inf, *, closed: str = "both", integer: bool = False, unit: str = ""
    ) -> Self:
        """Build a constraint that accepts the real numbers of an interval.

        Parameters
        ----------
        lower, upper : float
            The bounds. An infinite bound that is closed accepts infinity.
        closed : {"both", "left", "right", "neither"}
            The bounds that belong to the interval.
        integer : bool
            Whether the fractional part must be 0.
        unit : str
            The unit of the bounds, for the description.

        Returns
        -------
        Constraint
        """
        includes_lower = closed in ("both", "left")
        includes_upper = closed in ("both", "right")

        def is_in_range(value: Any) -> bool:
            if not isinstance(value, Real):
                return False
            number: Any = value
            is_inside = (
                lower < number < upper or (includes_lower and number == lower) or (includes_upper and number == upper)
            )
            return is_inside and (not integer or number % 1 == 0)

        bounds = []
        if math.isfinite(lower):
            bounds.append(f"{'>=' if includes_lower else '>'} {lower:,g}")
        if math.isfinite(upper):
            bounds.append(f"{'<=' if includes_upper else '<'} {upper:,g}")
        noun = "a finite number" if upper == math.inf and not includes_upper else "a number"
        words = ["an integer" if integer else noun, " and ".join(bounds), unit]
        return cls(is_in_range, " ".join(filter(None, words)))

    @classmethod
    def from_choices(cls, choices: Iterable[str]) -> Self:
        """Build a constraint that accepts the given strings.

        Parameters
        ----------
        choices : iterable of str

        Returns
        -------
        Constraint
        """
        allowed = tuple(choices)
        return cls(allowed.__contains__, f"one of {', '.join(allowed)}")

    @classmethod
    def from_pattern(cls, pattern: str, description: str) -> Self:
        """Build a constraint that accepts the strings that match a regular expression.

        Parameters
        ----------
        pattern : str
            Must match the whole string.
        description : str
            Completes the error message "`name` must be ...".

        Returns
        -------
        Constraint
        """
        return cls(lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value)), description)


AT_LEAST_ONE = Constraint.from_range(1)
OPEN_UNIT_INTERVAL = Constraint.from_range(0, 1, closed="neither")


def declare_option(
    default: Any,
    section: Section,
    help: str,
    *,
    metavar: str | None = None,
    choices: Iterable[str] | None = None,
    constraint: Constraint | None = None,
    converter: Callable[[str], Any] | None = None,
    default_factory: Any = MISSING,
) -> Any:
    """Declare a dataclass field that is also a command-line option and a recipe key.

    Parameters
    ----------
    default : object
        The default value; `dataclasses.MISSING` for a required field, or with `default_factory`.
    section : Section
        Determines which commands take the option.
    help : str
        The help text, with other options in backticks. A `default` other than None, False and () is appended to it.
    metavar : str, optional
        The placeholder of a value in the help. By default FILE for a path, N for an int and X for a float.
    choices : iterable of str, optional
        The valid values.
    constraint : Constraint, optional
        The condition on each value. By default, membership of `choices`.
    converter : callable, optional
        Converts a command-line or recipe value. By default, the value type of the annotation.
    default_factory : callable, optional
        As in `dataclasses.field`.

    Returns
    -------
    dataclasses.Field
    """
    if choices is not None:
        choices = tuple(choices)
        constraint = constraint or Constraint.from_choices(choices)
    metadata = {
        "section": section,
        "help": help,
        "metavar": metavar,
        "choices": choices,
        "constraint": constraint,
        "converter": converter,
    }
    return field(default=default, default_factory=default_factory, metadata=metadata)


def get_value_type(declaration: Field[Any]) -> Any:
    """Get the type of one value of a field: the first concrete type in its annotation.

    Parameters
    ----------
    declaration : dataclasses.Field

    Returns
    -------
    type
        For example `float`, for both ``float | None`` and ``tuple[float, ...]``.
    """
    annotation = declaration.type
    while get_args(annotation):
        annotation = get_args(annotation)[0]
    return annotation


def is_multivalued(declaration: Field[Any]) -> bool:
    """Check whether a field holds a tuple of values.

    Parameters
    ----------
    declaration : dataclasses.Field

    Returns
    -------
    bool
    """
    return get_origin(declaration.type) is tuple


def validate_fields(settings: Any) -> None:
    """Check each field against the "constraint" in its metadata.

    A tuple is checked item by item. None is valid where it is the default.

    Parameters
    ----------
    settings : dataclass instance
        After `neurosvm.settings.coercion.coerce_fields`.

    Raises
    ------
    InputError
        Names the first invalid field.
    """
    for declaration in fields(settings):
        constraint = declaration.metadata.get("constraint")
        value = getattr(settings, declaration.name)
        if constraint is None or value is declaration.default:
            continue
        items = value if is_multivalued(declaration) else (value,)
        require_option(all(map(constraint.predicate, items)), declaration.name, constraint.description)
