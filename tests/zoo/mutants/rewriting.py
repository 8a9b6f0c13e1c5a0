"""Wraps the values of a file's statements in other code. Paths and line numbers stay the same."""

import ast
import collections
import gc
import importlib.machinery
import types
from pathlib import Path

# The functions that exist already, by their file. Their modules will not be imported again.
_functions = collections.defaultdict(list)
helper = None  # Rewritten code has it as the global `_zoo`. The compiler refuses a new builtin.


def note_imported_functions():
    """Call it after any import that comes before `rewrite`, and before `gc.freeze`."""
    for one in gc.get_objects():
        if type(one) is types.FunctionType:
            _functions[one.__code__.co_filename].append(one)


def is_file(path, name):
    """`name` is a path from the folder that holds the library, or the zoo's programs."""
    return path.endswith(f"/{name}")


def rewrite(names, template, its_helper, line=None):
    """From now on the files of those names run as `compile_file` gives them."""
    global helper
    helper = its_helper
    for name in names:
        for path in [path for path in _functions if is_file(path, name)]:
            codes = dict(_codes_in(compile_file(path, template.replace("FILE", name), line)))
            for function in _functions[path]:
                function.__globals__["_zoo"] = helper
                function.__code__ = codes.get(_key(function.__code__), function.__code__)

    loader = importlib.machinery.SourceFileLoader
    original = loader.get_code

    def get_code(self, module):
        for name in names:
            if is_file(self.path, name):
                return compile_file(self.path, template.replace("FILE", name), line)
        return original(self, module)

    loader.get_code = get_code


def compile_file(path, template, line=None):
    """Puts `template` around the value of the statement at `line`, or of every statement.

    In the template, VALUE stands for that value and LINE for the statement's first line.
    """
    tree = ast.parse(Path(path).read_bytes())
    for statement in list(ast.walk(tree)):
        if isinstance(statement, ast.stmt) and line in (None, statement.lineno):
            _wrap(statement, template)
    futures = [i for i, one in enumerate(tree.body) if getattr(one, "module", "") == "__future__"]
    start = futures[-1] + 1 if futures else int(ast.get_docstring(tree) is not None)
    tree.body[start:start] = ast.parse(f"from {__name__} import helper as _zoo").body
    return compile(tree, path, "exec", dont_inherit=True)


def _wrap(statement, template):
    def wrapped(value):
        if value is None or isinstance(value, (ast.Constant, ast.Tuple, ast.List, ast.Dict)):
            return value
        outer = ast.parse(template.replace("LINE", str(statement.lineno)), mode="eval").body
        for node in ast.walk(outer):
            node.lineno = node.end_lineno = statement.lineno
            node.col_offset = node.end_col_offset = statement.col_offset
        return _Fill(value).visit(outer)

    match statement:
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.Return():
            statement.value = wrapped(statement.value)
        case ast.Expr(ast.Call(ast.Attribute(attr="backward"), [loss, *_]) as call) if (
            not isinstance(loss, ast.Starred)
        ):
            call.args[0] = wrapped(loss)
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward") as method)):
            method.value = wrapped(loss)


class _Fill(ast.NodeTransformer):
    def __init__(self, value):
        self._value = value

    def visit_Name(self, node):
        return self._value if node.id == "VALUE" else node


def _key(code):
    return code.co_name, code.co_firstlineno, code.co_freevars


def _codes_in(code):
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if not inner.co_name.startswith("<"):  # A lambda has no statement, and no unique key.
                yield _key(inner), inner
            yield from _codes_in(inner)
