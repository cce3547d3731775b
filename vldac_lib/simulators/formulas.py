"""Exact evaluation of arithmetic formulas, and a solver for EZPoints and Points24.

A formula is a sequence of symbols, each an integer, an operator or a parenthesis: ("2", "*", "10").
"""

import ast
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

UNARY_OPERATORS: dict[type, Callable[[Fraction], Fraction]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
BINARY_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def evaluate_formula(formula: Sequence[str]) -> Fraction | None:
    """Return the exact value of `formula`, or None if it is malformed or divides by zero. Nothing is executed."""
    # The spaces keep "2", "4" from parsing as 24, and "*", "*" as a power.
    source = " ".join(formula).strip()
    try:
        tree = ast.parse(source, mode="eval")
        return _evaluate_node(tree.body)
    except (SyntaxError, ZeroDivisionError):
        return None


def _evaluate_node(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(op, operand) if type(op) in UNARY_OPERATORS:
            return UNARY_OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in BINARY_OPERATORS:
            return BINARY_OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
    raise SyntaxError(f"unsupported {type(node).__name__} node in a formula")


class Term(NamedTuple):
    """A number or a parenthesized subformula, with its value."""

    value: Fraction
    symbols: tuple[str, ...]


@cache
def find_formula(numbers: tuple[int, ...], operators: str, target: int) -> tuple[str, ...]:
    """Return a formula that equals `target` and uses each of `numbers` once, or () if there is none.

    Args:
        numbers: Two or more operands.
        operators: The allowed binary operators, such as "+*". Other characters are ignored.
    """
    terms = [Term(Fraction(number), (str(number),)) for number in numbers]
    return next(_search_formulas(terms, operators, target), ())


def _search_formulas(terms: list[Term], operators: str, target: int) -> Iterator[tuple[str, ...]]:
    """Yield the formulas that equal `target`, by a depth-first search that merges two of `terms` at each level."""
    if len(terms) == 1 and terms[0].value == target:
        yield terms[0].symbols[1:-1]  # without the outermost parentheses
    for left_index, right_index in itertools.permutations(range(len(terms)), 2):
        other_terms = [term for index, term in enumerate(terms) if index not in (left_index, right_index)]
        left = terms[left_index]
        right = terms[right_index]
        for symbol, value in _apply_operators(left.value, right.value).items():
            is_commuted_duplicate = symbol in "+*" and left_index > right_index
            if symbol not in operators or is_commuted_duplicate:
                continue
            merged_term = Term(value, ("(", *left.symbols, symbol, *right.symbols, ")"))
            yield from _search_formulas([*other_terms, merged_term], operators, target)


def _apply_operators(left: Fraction, right: Fraction) -> dict[str, Fraction]:
    """Return the result of each binary operator that is defined on `left` and `right`, keyed by its symbol."""
    results = {"+": left + right, "-": left - right, "*": left * right}
    if right != 0:
        results["/"] = left / right
    return results
