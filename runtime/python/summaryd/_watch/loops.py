"""Reads the source of the user's running loops, to learn what counts their turns."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator

_LOOPS = (ast.For, ast.While)


def counters_at(path: str, line: int) -> list[str]:
    """The targets of the loops around a line, and the names to which those loops add 1.

    A loop that has ended, such as a rollout's, does not count. Empty if the source is gone.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(path)), path)
    except (SyntaxError, ValueError):
        return []
    return [ast.unparse(target) for target in _counters_in(tree, line, is_in_loop=False)]


def _counters_in(block: ast.AST, line: int, is_in_loop: bool) -> Iterator[ast.AST]:
    for statement in ast.iter_child_nodes(block):
        if isinstance(statement, ast.AugAssign):
            if is_in_loop and ast.unparse(statement).endswith(" += 1"):
                yield statement.target
        elif isinstance(statement, _LOOPS):
            if statement.lineno <= line <= (statement.end_lineno or 0):
                if isinstance(statement, ast.For):
                    yield from getattr(statement.target, "elts", [statement.target])
                yield from _counters_in(statement, line, is_in_loop=True)
        elif isinstance(statement, (ast.stmt, ast.ExceptHandler, ast.match_case)):
            yield from _counters_in(statement, line, is_in_loop)
