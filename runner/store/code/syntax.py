"""Source text reduced to what it does: without comments, docstrings or formatting."""

import ast
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from ....utils.files import digest

_IMPORTS = (ast.Import, ast.ImportFrom)
#: With these, code can reach a definition without naming it.
_REFLECTION = {"exec", "globals", "__subclasses__", "__init_subclass__"}
_HARMLESS_DECORATORS = {"cache", "lru_cache", "dataclass", "no_grad", "contextmanager"}
_CPP_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S)""", re.DOTALL
)


def _reduced(node: Any) -> Any:
    """Like `ast.dump`, but the same in every Python version."""
    if isinstance(node, list):
        return [_reduced(item) for item in node if not _is_silent(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _reduced(value) for name, value in ast.iter_fields(node)}
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [value for value in fields["values"] if value != "''"]
    return [type(node).__name__, {k: v for k, v in fields.items() if v not in (None, [])}]


def _is_silent(node: Any) -> bool:
    text = isinstance(node, ast.Expr | ast.keyword) and isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass) or (
        text and (isinstance(node, ast.Expr) or node.arg == "description")
    )


def words(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names, attributes and strings in the code."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.alias):
            found.add(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
        elif not _is_silent(node):
            waiting += ast.iter_child_nodes(node)
        if isinstance(node, ast.Attribute):
            waiting.append(node.value)
    return found


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _handles(statement: ast.stmt) -> set[str] | None:
    """Return the names by which a definition is reached, or None if running it may do more."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        names = {statement.name}
        for decorator in statement.decorator_list:
            used = words([decorator])
            if any(word.startswith("register_") for word in used):
                texts = [a.value for a in getattr(decorator, "args", ()) if type(a) is ast.Constant]
                if not texts:
                    return None
                names |= set(map(str, texts))
            elif not used & _HARMLESS_DECORATORS:
                return None
        return names
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        if not calls and all(isinstance(target, ast.Name) for target in targets):
            return words(targets)
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return None if statement.orelse else set()
    return None


class Code:
    """The statements of a Python file that matter to whoever uses `roots` in it.

    A root is a definition's name, or the name that it is registered under. None is the whole file.
    """

    def __init__(self, source: bytes, roots: Collection[str] | None = None) -> None:
        body = [statement for statement in ast.parse(source).body if not _is_silent(statement)]
        self.imports = [statement for statement in body if isinstance(statement, _IMPORTS)]
        self.statements = [statement for statement in body if not isinstance(statement, _IMPORTS)]
        #: The roots that lead to something in this file.
        self.roots: list[str] = []
        self.words = words(self.statements)
        if roots is not None:
            self._keep_reachable(set(roots))

    def _keep_reachable(self, roots: set[str]) -> None:
        handles = {statement: _handles(statement) for statement in self.statements}
        known = {bound_name(alias) for statement in self.imports for alias in statement.names}
        self.roots = sorted(roots & known.union(*filter(None, handles.values())))
        kept, reached = None, set(self.roots)
        while kept != (kept := [s for s, n in handles.items() if n is None or n & reached]):
            reached |= words(kept)
        if reached & _REFLECTION or {"sys", "modules"} <= reached:
            reached |= self.words
        else:
            self.statements = kept
        self.words = reached

    @property
    def hash(self) -> str:
        imported = sorted(
            [
                bound_name(alias),
                getattr(node, "level", 0),
                getattr(node, "module", "") or "",
                alias.name,
            ]
            for node in self.imports
            for alias in node.names
            if alias.name == "*" or bound_name(alias) in self.words
        )
        return digest([imported, _reduced(self.statements)])


@lru_cache(maxsize=1024)
def parsed(source: bytes, roots: frozenset[str] | None = None) -> Code | None:
    """Return the code, or None for text that is not Python."""
    try:
        return Code(source, roots)
    except (SyntaxError, ValueError):
        return None


@lru_cache(maxsize=1024)
def syntax_hash(source: bytes, python: bool = True, roots: frozenset[str] | None = None) -> str:
    """Hash Python or C++ source, leaving out all that cannot change what it computes."""
    if python and (code := parsed(source, roots)):
        return code.hash
    return digest(list(filter(None, _CPP_TOKEN.findall(source.decode(errors="replace")))))
