"""The row filter `where`: columns, literals, comparisons, `in`, `and`, `or` and `not`. It is never run as Python."""

import ast
import operator
from functools import reduce
from typing import Any

import numpy as np

from neurosvm._utils.typing import Array
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.suggestions import format_suggestions
from neurosvm.dataset.tables import Column, Table
from neurosvm.errors import InputError
from neurosvm.io.expressions import Expression, parse_expression

_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Truth values, ordered so that `and` is a minimum, `or` a maximum, and `not` a change of sign.
_FALSE = -1
_UNKNOWN = 0
_TRUE = 1


def list_filter_columns(text: str) -> list[str]:
    """List the columns that the filter `text` names."""
    expression = parse_expression(text, "where")
    names = (expression.get_name(node) for node in ast.walk(expression.root) if isinstance(node, ast.Name))
    return list(dict.fromkeys(names))


def apply_filter(samples: SampleTable, text: str) -> SampleTable:
    """Exclude the rows for which a filter is false, or is unknown because a value is missing.

    Parameters
    ----------
    samples : SampleTable
    text : str
        Such as "site != 'B' and age < 60". Labels match regardless of letter case.

    Returns
    -------
    SampleTable

    Raises
    ------
    InputError
        If the filter has any other syntax, or names a column or a label that the table lacks.
    """
    expression = parse_expression(text, "where")
    try:
        truth_values = _evaluate(expression.root, expression, samples.table)
    except RecursionError:
        raise InputError("`where` is too deeply nested") from None
    reasons = {_TRUE: None, _FALSE: f"does not match {text}", _UNKNOWN: f"lacks a value to test {text}"}
    return samples.exclude([reasons[value] for value in truth_values.tolist()])


def _evaluate(node: ast.expr, expression: Expression, table: Table) -> Array:
    match node:
        case ast.BoolOp(conjunction, operands):
            combine = np.minimum if isinstance(conjunction, ast.And) else np.maximum
            return reduce(combine, [_evaluate(operand, expression, table) for operand in operands])
        case ast.UnaryOp(ast.Not(), operand):
            return -_evaluate(operand, expression, table)
        case ast.Compare(first, comparisons, others):
            results = [
                _evaluate_comparison(left, comparison, right, expression, table)
                for left, comparison, right in zip([first, *others], comparisons, others, strict=False)
            ]
            return reduce(np.minimum, results)
    raise _make_syntax_error(node, expression)


def _evaluate_comparison(
    left_node: ast.expr, comparison: ast.cmpop, right_node: ast.expr, expression: Expression, table: Table
) -> Array:
    left = _read_operand(left_node, expression, table)
    if isinstance(comparison, ast.In | ast.NotIn):
        items = right_node.elts if isinstance(right_node, ast.List | ast.Tuple | ast.Set) else [right_node]
        matches = [_compare(left, operator.eq, _read_operand(item, expression, table)) for item in items]
        is_member = reduce(np.maximum, matches, np.full(len(table), _FALSE))
        return is_member if isinstance(comparison, ast.In) else -is_member
    if type(comparison) not in _COMPARISONS:
        raise InputError("`where` compares with ==, !=, <, <=, >, >= or in")
    return _compare(left, _COMPARISONS[type(comparison)], _read_operand(right_node, expression, table))


def _read_operand(node: ast.expr, expression: Expression, table: Table) -> Column | str | float:
    match node:
        case ast.Name():
            return table[expression.get_name(node)]
        case ast.Constant(bool(value) | str(value)):
            return str(value)
        case ast.Constant(int(number) | float(number)) if abs(number) < 1e300:
            return float(number)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))) if abs(number) < 1e300:
            return -float(number)
    raise _make_syntax_error(node, expression)


def _compare(left: Column | str | float, compare: Any, right: Column | str | float) -> Array:
    operands = (left, right)
    columns = [operand for operand in operands if isinstance(operand, Column)]
    if not columns:
        raise InputError(f"`where` compares {left!r} with {right!r}, and no column; a column name takes no quotes")
    is_equality = compare in (operator.eq, operator.ne)
    labels = [operand for operand in operands if isinstance(operand, str)]
    if labels and not is_equality:
        raise InputError(f"`where` can order only numbers, and not '{labels[0]}'")
    values: list[Any]
    if labels or (is_equality and len(columns) == 2 and not all(column.is_numeric() for column in columns)):
        values = [_get_label_keys(operand, columns[0]) for operand in operands]
    else:
        values = [operand.to_numbers() if isinstance(operand, Column) else operand for operand in operands]
    is_missing = np.any([column.cells.isna().to_numpy(bool) for column in columns], axis=0)
    return np.where(is_missing, _UNKNOWN, np.where(compare(*values), _TRUE, _FALSE))


def _get_label_keys(operand: Column | str | float, column: Column) -> Array | str:
    if isinstance(operand, Column):
        return np.array([column.get_key(cell) for cell in operand.text], str)
    label = str(operand)
    # A misspelt label would silently keep, or exclude, every row.
    if column.get_key(label) not in {column.get_key(cell) for cell in set(column.text) if cell}:
        suggestions = format_suggestions(label, column.to_categorical().levels)
        raise InputError(
            f"{column.source}: `where` names '{label}', which no row has in '{column.name}'; {suggestions}"
        )
    return column.get_key(label)


def _make_syntax_error(node: ast.expr, expression: Expression) -> InputError:
    return InputError(
        f"`where`: '{expression.format_node(node)}' is not allowed; use comparisons of columns with numbers or quoted "
        "labels, joined by and, or and not. A column name with spaces or punctuation goes in backticks"
    )
