"""Model formulas in Wilkinson notation. `formulaic` expands the operators; no factor is ever evaluated as Python."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from neurosvm.errors import InputError
from neurosvm.io.expressions import check_length, parse_expression

_GRAMMAR = "columns, + - * : ( ), C(x), I(x**2), log(x) and bs(x, df=N)"
_MAX_PRODUCTS = 10  # `*` operators, each of which doubles the number of terms
_MAX_POWER = 6
_MIN_SPLINE_DF = 3  # of a cubic spline without an intercept
_MAX_SPLINE_DF = 20


@dataclass(frozen=True)
class Factor:
    """One column of the table, or a function of it.

    Attributes
    ----------
    column : str
        The column name, as the formula spells it.
    function : {"", "I", "log", "bs", "ns"}
        The function; empty for the column itself. Only a normative model has ns, a natural cubic spline.
    order : int
        The exponent of I, or the degrees of freedom of a spline.
    is_categorical : bool
        Whether it is written as C(column).
    """

    column: str
    function: Literal["", "I", "log", "bs", "ns"] = ""
    order: int = 0
    is_categorical: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        """The factor in normal form."""
        column = self.column
        return {
            "": f"C({column})" if self.is_categorical else column,
            "I": f"I({column}**{self.order})",
            "log": f"log({column})",
            "bs": f"bs({column}, df={self.order})",
            "ns": f"ns({column}, df={self.order})",
        }[self.function]

    @property
    def key(self) -> tuple[str, str, int]:
        """Equal for spellings of one factor that differ in letter case, in C(), or as a space does from "_"."""
        return "_".join(self.column.casefold().split()), self.function, self.order


@dataclass(frozen=True)
class ModelTerm:
    """A main effect, or the interaction of several factors."""

    factors: tuple[Factor, ...]

    @property
    def name(self) -> str:
        """The term in normal form, such as "group:age"."""
        return ":".join(factor.name for factor in self.factors)

    @property
    def quoted_name(self) -> str:
        """`name` with every column in backticks, so that it can be parsed again."""
        return ":".join(replace(factor, column=f"`{factor.column}`").name for factor in self.factors)

    @property
    def key(self) -> frozenset[tuple[str, str, int]]:
        """Equal for spellings of one term."""
        return frozenset(factor.key for factor in self.factors)


@dataclass(frozen=True)
class Formula:
    """The terms of a linear model, besides its intercept."""

    terms: tuple[ModelTerm, ...]

    def __str__(self) -> str:
        return " + ".join(term.name for term in self.terms)

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The distinct factors, in order of first use."""
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term.factors))

    @property
    def columns(self) -> tuple[str, ...]:
        """The distinct column names, in order of first use."""
        return tuple(dict.fromkeys(factor.column for factor in self.factors))

    def rename_columns(self, rename: Callable[[str], str]) -> "Formula":
        """Return the formula with `rename(column)` in place of each column."""
        terms = [tuple(replace(factor, column=rename(factor.column)) for factor in term.factors) for term in self.terms]
        return Formula(tuple(map(ModelTerm, terms)))

    def add_main_effects(self, factors: list[Factor]) -> "Formula":
        """Return the formula with a term for each of `factors` that has none."""
        terms = {term.key: term for term in self.terms}
        for factor in factors:
            terms.setdefault(frozenset([factor.key]), ModelTerm((factor,)))
        return Formula(tuple(terms.values()))


def parse_formula(text: str, parameter: str = "formula") -> Formula:
    """Parse the right-hand side of a formula.

    Parameters
    ----------
    text : str
        Such as "group * age + sex".
    parameter : str
        The option that it is part of, for error messages.

    Returns
    -------
    Formula
        Main effects first, then interactions by their order.

    Raises
    ------
    InputError
        If `text` has anything but columns, + - * : ( ), C(x), I(x**N), log(x) and bs(x, df=N).
    """
    import formulaic  # deferred: it takes 0.5 s, and most analyses have no formula

    _check_operators(text, parameter)
    try:
        parsed_terms = list(formulaic.Formula(text.strip().removeprefix("~")))
    except (formulaic.errors.FormulaicError, SyntaxError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"`{parameter}`: cannot parse {text!r} ({cause}); a name with spaces or punctuation goes in backticks"
        ) from None
    if not any(term == "1" for term in parsed_terms):
        raise InputError(f"`{parameter}`: the intercept cannot be removed from {text!r}; a contrast can compare levels")

    terms = {}
    for parsed_term in parsed_terms:
        if parsed_term != "1":
            factors = [
                Factor(factor.expr) if factor.eval_method.value == "lookup" else _parse_call(factor.expr, parameter)
                for factor in parsed_term.factors
            ]
            term = ModelTerm(tuple(factors))
            terms[term.key] = term
    if not terms:
        raise InputError(f"`{parameter}` {text!r} has no term")
    return Formula(tuple(terms.values()))


def _check_operators(text: str, parameter: str) -> None:
    check_length(text, parameter)
    operators = re.sub(r"`[^`]*`|\bI\([^()]*\)", "x", re.sub(r"`[^`]*`", "x", text)).strip().removeprefix("~")
    if "~" in operators:
        raise InputError(f"`{parameter}` takes only the right-hand side; the maps or features are the response")
    if "|" in operators:
        raise InputError(f"`{parameter}` has no random effects; name the column of repeated measures in `subject`")
    unknown = re.search(r"\*\*|[^\w\s+\-*:(),=.]", operators)
    if unknown:
        raise InputError(f"`{parameter}`: '{unknown[0]}' in {text!r} is not allowed; use {_GRAMMAR}")
    if operators.count("*") > _MAX_PRODUCTS:
        raise InputError(f"`{parameter}` has {operators.count('*')} `*` operators; the limit is {_MAX_PRODUCTS}")


def _parse_call(text: str, parameter: str) -> Factor:
    expression = parse_expression(text, parameter)
    match expression.root:
        case ast.Call(ast.Name("C"), [ast.Name() as column], []):
            return Factor(expression.get_name(column), is_categorical=True)
        case ast.Call(ast.Name("log"), [ast.Name() as column], []):
            return Factor(expression.get_name(column), "log")
        case ast.Call(ast.Name("I"), [ast.BinOp(ast.Name() as column, ast.Pow(), ast.Constant(int(power)))], []):
            if not 2 <= power <= _MAX_POWER:
                raise InputError(f"`{parameter}`: the exponent of '{text}' must be from 2 to {_MAX_POWER}")
            return Factor(expression.get_name(column), "I", power)
        case ast.Call(ast.Name("bs"), [ast.Name() as column], [ast.keyword("df", ast.Constant(int(df)))]):
            if not _MIN_SPLINE_DF <= df <= _MAX_SPLINE_DF:
                raise InputError(f"`{parameter}`: df of '{text}' must be from {_MIN_SPLINE_DF} to {_MAX_SPLINE_DF}")
            return Factor(expression.get_name(column), "bs", df)
    raise InputError(f"`{parameter}`: the term '{text}' is not allowed; use {_GRAMMAR}")
