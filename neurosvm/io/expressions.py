"""Parse a user's expression into a syntax tree. The tree is interpreted by its caller, and never compiled or run."""

import ast
import re
from dataclasses import dataclass

from neurosvm.errors import InputError

_MAX_LENGTH = 2000  # characters
_QUOTED_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|`([^`]+)`""")


@dataclass(frozen=True)
class Expression:
    """An expression whose column names may be in backticks.

    Attributes
    ----------
    root : ast.expr
        The syntax tree, with a placeholder for each name in backticks.
    quoted_names : dict of str to str
        The name that each placeholder stands for.
    """

    root: ast.expr
    quoted_names: dict[str, str]

    def get_name(self, node: ast.Name) -> str:
        """Return the column name that `node` stands for."""
        return self.quoted_names.get(node.id, node.id)

    def format_node(self, node: ast.AST) -> str:
        """Return the text of `node`, for an error message."""
        return re.sub(r"\w+", lambda match: self.quoted_names.get(match[0], match[0]), ast.unparse(node))


def check_length(text: str, parameter: str) -> None:
    """Raise `InputError` if `text`, the value of `parameter`, is too long to parse."""
    if len(text) > _MAX_LENGTH:
        raise InputError(f"`{parameter}` has {len(text):,} characters; the limit is {_MAX_LENGTH:,}")


def parse_expression(text: str, parameter: str) -> Expression:
    """Parse one expression of Python's grammar.

    Parameters
    ----------
    text : str
        The expression.
    parameter : str
        The option that it is part of, for error messages.

    Returns
    -------
    Expression
    """
    check_length(text, parameter)
    quoted_names: dict[str, str] = {}

    def replace_name(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        placeholder = f"_quoted_name_{len(quoted_names)}"
        quoted_names[placeholder] = match[1]
        return f" {placeholder} "

    try:
        tree = ast.parse(_QUOTED_PATTERN.sub(replace_name, text).strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f"`{parameter}`: cannot parse {text!r} ({getattr(error, 'msg', 'too deeply nested')}); "
            "equality is ==, a label takes quotes, and a column name with spaces or punctuation goes in backticks"
        ) from None
    return Expression(tree.body, quoted_names)
