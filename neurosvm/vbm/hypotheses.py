"""Named hypotheses about a model's coefficients: terms, linear combinations, and pairwise follow-ups."""

import ast
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.errors import InputError
from neurosvm.io.expressions import check_length, parse_expression
from neurosvm.vbm.formula import Formula, parse_formula
from neurosvm.vbm.model_matrix import EncodedFactor, EncodedTerm, ModelMatrix

MAX_FOLLOW_UP_LEVELS = 6  # the pairs of more levels would each cost as much as the analysis itself
_MAX_HYPOTHESES = 50
_MAX_LABEL_LENGTH = 80
_MAX_LISTED_COEFFICIENTS = 20
_COMPONENT = r"(`[^`]+`|[^\W\d][\w.]*(?:\([^()]*\))?)(?:\[([^\]]*)\])?"  # a factor, and one of its levels
_COEFFICIENT_PATTERN = re.compile(rf"(?<![\w.]){_COMPONENT}(?:\s*:\s*{_COMPONENT})*")
_NAMED_PATTERN = re.compile(r"\s*([^=()\[\]`]+?)\s*=(.*)", re.DOTALL)
_Parser = Callable[[str], Formula]


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """The null hypothesis `weights @ coefficients == 0`, with the words that describe its rejection.

    Attributes
    ----------
    name : str
        A term, the name of a linear combination, or "b vs a".
    weights : ndarray of shape (n_contrasts, n_columns)
        On the columns of `ModelMatrix.values`.
    directions : tuple of str
        The meaning of a positive statistic, and of a negative one.
    is_term : bool
        Whether it tests all the columns of one term.
    is_difference : bool
        Whether it is the difference between two levels, whose effect size is Cohen's d.
    is_follow_up : bool
        Whether it was added to compare two of a tested term's levels.
    definition : str or None
        The text of a linear combination.
    """

    name: str
    weights: Array
    directions: tuple[str, str]
    is_term: bool = False
    is_difference: bool = False
    is_follow_up: bool = False
    definition: str | None = None

    @property
    def label(self) -> str:
        """The letters and digits of `name`, for file names."""
        return re.sub(r"[^A-Za-z0-9]", "", self.name)[:_MAX_LABEL_LENGTH]

    def list_terms(self, model: ModelMatrix) -> list[EncodedTerm]:
        """List the terms of `model` that have a non-zero weight."""
        return [model.terms[index] for index in np.unique(model.column_terms[self.weights.any(axis=0)])]


def build_hypotheses(
    model: ModelMatrix, contrasts: Sequence[str | int], aliases: Mapping[str, str] | None = None
) -> tuple[Hypothesis, ...]:
    """Translate contrasts into hypotheses, and add pairwise follow-ups to each main effect of 3 to 6 levels.

    Parameters
    ----------
    model : ModelMatrix
    contrasts : sequence of str or int
        A term, or its index in `model.terms`; or "NAME=combination", where a combination adds multiples of
        coefficients such as `age`, `group[patient]` and `group[patient]:age`. Commas separate the rows of an F test.
    aliases : mapping of str to str, optional
        The column for which each other name, in lower case, may stand.

    Returns
    -------
    tuple of Hypothesis
        In the order of `contrasts`, each term followed by its follow-ups.
    """

    def parse(text: str) -> Formula:
        return parse_formula(text, "contrast").rename_columns(lambda name: (aliases or {}).get(name.lower(), name))

    hypotheses = []
    for contrast in contrasts:
        if isinstance(contrast, int):
            hypotheses += _build_term_hypotheses(model, contrast)
            continue
        check_length(contrast, "contrast")
        named = _NAMED_PATTERN.fullmatch(contrast)
        if named:
            name = named[1]
            weights = _parse_combination(model, name, named[2], parse)
            directions = (f"{name} > 0", f"{name} < 0") if len(weights) == 1 else ("any effect",) * 2
            hypotheses.append(Hypothesis(name, weights, directions, definition=named[2].strip()))
        else:
            hypotheses += _build_term_hypotheses(model, _find_term(model, contrast, parse))
    if len(hypotheses) > _MAX_HYPOTHESES:
        raise InputError(f"there are {len(hypotheses)} contrasts with their follow-ups; the limit is {_MAX_HYPOTHESES}")
    names = [hypothesis.name for hypothesis in hypotheses]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise InputError(f"`contrast` names '{repeated[0]}' twice")
    return tuple(hypotheses)


def list_file_labels(hypotheses: Sequence[Hypothesis]) -> list[str]:
    """Return each `Hypothesis.label`, with its position appended where it is empty or not unique."""
    keys = [hypothesis.label.casefold() for hypothesis in hypotheses]
    return [
        hypothesis.label if key and keys.count(key) == 1 else f"{hypothesis.label}n{number}"
        for number, (hypothesis, key) in enumerate(zip(hypotheses, keys, strict=True), 1)
    ]


def _find_term(model: ModelMatrix, text: str, parse: _Parser) -> int:
    if "[" in re.sub(r"`[^`]*`", "", text):
        raise InputError(f"`contrast` '{text}' needs a name, as in 'NAME={text}'")
    parsed_terms = parse(text).terms
    keys = [term.term.key for term in model.terms]
    if len(parsed_terms) > 1 or parsed_terms[0].key not in keys:
        names = ", ".join(term.term.name for term in model.terms)
        raise InputError(f"`contrast` '{text}' is not one term of the formula, whose terms are {names}")
    return keys.index(parsed_terms[0].key)


def _build_term_hypotheses(model: ModelMatrix, index: int) -> list[Hypothesis]:
    term = model.terms[index]
    weights = np.eye(len(model.column_terms))[model.column_terms == index]
    levels = term.factors[0].variable.levels if len(term.factors) == 1 else ()
    if not levels:
        if len(weights) == 1:  # two levels are coded -1 and 1, so this makes the estimate a difference between them
            weights *= 2 ** sum(bool(factor.variable.levels) for factor in term.factors)
        return [Hypothesis(term.term.name, weights, _describe_directions(term), is_term=True)]

    level_weights = term.factors[0].coding @ weights
    if len(levels) == 2:
        difference = np.diff(level_weights, axis=0)
        return [Hypothesis(term.term.name, difference, _compare_levels(*levels), is_term=True, is_difference=True)]
    hypotheses = [Hypothesis(term.term.name, weights, ("groups differ",) * 2, is_term=True)]
    if len(levels) <= MAX_FOLLOW_UP_LEVELS:
        for first, second in itertools.combinations(range(len(levels)), 2):
            hypotheses.append(
                Hypothesis(
                    f"{term.term.name}: {levels[second]} vs {levels[first]}",
                    level_weights[[second]] - level_weights[[first]],
                    _compare_levels(levels[first], levels[second]),
                    is_difference=True,
                    is_follow_up=True,
                )
            )
    return hypotheses


def _compare_levels(first: str, second: str) -> tuple[str, str]:
    return f"{second} > {first}", f"{second} < {first}"


def _describe_directions(term: EncodedTerm) -> tuple[str, str]:
    name = term.term.name
    if term.values.shape[1] > 1:
        return "any effect", "any effect"
    groupings = [factor for factor in term.factors if _get_levels(factor)]
    if not groupings:
        return f"rises with {name}", f"falls with {name}"
    others = [factor for factor in term.factors if factor is not groupings[0]]
    prefix = f"{' by '.join(map(_describe_effect, others))}: " if others else ""
    positive, negative = _compare_levels(*_get_levels(groupings[0]))
    return prefix + positive, prefix + negative


def _get_levels(factor: EncodedFactor) -> tuple[str, ...]:
    variable = factor.variable
    if variable.levels or factor.factor.function:
        return variable.levels
    return tuple(f"{variable.name} {level}" for level in variable.to_groups().levels)


def _describe_effect(factor: EncodedFactor) -> str:
    levels = _get_levels(factor)
    return f"{levels[1]} minus {levels[0]}" if levels else f"slope of {factor.factor.name}"


def _parse_combination(model: ModelMatrix, name: str, text: str, parse: _Parser) -> Array:
    """The linearly independent rows of weights."""
    coefficients: dict[str, Array] = {}

    def replace_coefficient(match: re.Match[str]) -> str:
        placeholder = f"coefficient_{len(coefficients)}"
        coefficients[placeholder] = _find_coefficient(model, name, match[0], parse)
        return placeholder

    invalid = InputError(f"`contrast` '{name}' must add or subtract multiples of coefficients, and is '{text.strip()}'")

    def evaluate(node: ast.expr) -> Array:
        """A number as a 0D array, or weights as a 1D array."""
        match node:
            case ast.Constant(int(number) | float(number)) if abs(number) < 1e100:
                return np.array(float(number))
            case ast.Name(placeholder) if placeholder in coefficients:
                return coefficients[placeholder]
            case ast.UnaryOp(ast.USub(), operand):
                return -evaluate(operand)
            case ast.UnaryOp(ast.UAdd(), operand):
                return evaluate(operand)
            case ast.BinOp(left_node, operator, right_node):
                left = evaluate(left_node)
                right = evaluate(right_node)
                if isinstance(operator, ast.Add | ast.Sub) and left.ndim == right.ndim:
                    return left + right if isinstance(operator, ast.Add) else left - right
                if isinstance(operator, ast.Mult) and left.ndim + right.ndim < 2:
                    return left * right
                if isinstance(operator, ast.Div) and right.ndim == 0 and right != 0:
                    return left / right
        raise invalid

    try:
        root = parse_expression(_COEFFICIENT_PATTERN.sub(replace_coefficient, text), "contrast").root
        rows = [evaluate(node) for node in (root.elts if isinstance(root, ast.Tuple) else [root])]
    except RecursionError:
        raise invalid from None
    if not rows or any(row.ndim != 1 or not np.isfinite(row).all() for row in rows):
        raise invalid
    independent_rows: list[Array] = []
    for row in rows:
        if np.linalg.matrix_rank(np.array([*independent_rows, row.round(12)])) > len(independent_rows):
            independent_rows.append(row.round(12))
    if not independent_rows:
        raise InputError(f"`contrast` '{name}' is not estimable: its weights cancel, as the effects of all levels do")
    return np.array(independent_rows)


def _find_coefficient(model: ModelMatrix, name: str, text: str, parse: _Parser) -> Array:
    """The weights of one coefficient. The first level has no column, and is minus the sum of the others."""
    labels = {}
    for factor_text, label in re.findall(_COMPONENT, text):
        labels[parse(factor_text).factors[0].key] = _normalise_level(label.strip().strip("'\""))
    for index, term in enumerate(model.terms):
        if term.term.key != labels.keys():
            continue
        rows = []
        for factor in term.factors:
            known_labels = [_normalise_level(label) for label in factor.variable.levels or factor.labels]
            if labels[factor.factor.key] in known_labels:
                rows.append(factor.coding[known_labels.index(labels[factor.factor.key])])
        if len(rows) == len(term.factors):
            weights = np.zeros(len(model.column_terms))
            weights[model.column_terms == index] = reduce(np.kron, rows)
            return weights
    listed = ", ".join(model.column_names[1 : 1 + _MAX_LISTED_COEFFICIENTS])
    raise InputError(
        f"`contrast` '{name}' is not estimable: the model has no coefficient '{text}'. It has {listed}, "
        "and the same for the first level of each factor"
    )


def _normalise_level(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0*$", r"\1", label.casefold())
