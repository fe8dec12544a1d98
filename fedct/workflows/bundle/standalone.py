"""A module's source together with all that it takes from fedct, so that a bundle needs no second version."""

import ast
import importlib
import inspect
from types import ModuleType


def standalone_source(module: ModuleType) -> str:
    """Follows `from fedct... import name` at the top of each module, and takes only the definitions in use."""
    imports: set[str] = set()
    definitions: list[str] = []
    origins: dict[str, str] = {}

    def take(source: ModuleType, names: list[str] | None = None) -> None:
        bindings = {name: node for node in ast.parse(inspect.getsource(source)).body for name in _bound(node)}
        for name in bindings if names is None else filter(bindings.__contains__, names):
            node = bindings[name]
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("fedct."):
                take(importlib.import_module(node.module or ""), [name])
            elif isinstance(node, ast.Import | ast.ImportFrom):
                imports.add(_import_of(name, node))
            elif name not in origins:
                origins.update(dict.fromkeys(_bound(node), source.__name__))
                take(source, [part.id for part in ast.walk(node) if isinstance(part, ast.Name)])
                definitions.append(ast.unparse(node))  # which spells it as older Pythons do too
            elif origins[name] != source.__name__:
                raise NameError(f"{origins[name]} and {source.__name__} both define {name}")

    take(module)
    head = [f'"""{module.__doc__}"""\n', "from __future__ import annotations\n", *sorted(imports)]
    return "\n\n\n".join(["\n".join(head), *definitions]) + "\n"


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    assigns = isinstance(node, ast.Assign | ast.AnnAssign)
    return [part.id for part in parts if assigns and isinstance(part.ctx, ast.Store)]


def _import_of(name: str, node: ast.Import | ast.ImportFrom) -> str:
    (alias,) = (alias for alias in node.names if name == (alias.asname or alias.name))
    prefix = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
    return f"{prefix}import {ast.unparse(alias)}"
