"""What a constructor takes, from its signature and its docstring."""

import ast
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hookcore._contracts.arguments import signature

REQUIRED = inspect.Parameter.empty
SCHEDULE = "Schedule"

_SEQUENCES = {"list", "List", "Sequence", "Iterable", "Collection", "tuple", "Tuple"}
_SAME_AS = {
    **dict.fromkeys(_SEQUENCES, "list"),
    **dict.fromkeys(("Dict", "Mapping"), "dict"),
    **dict.fromkeys(("Path", "PathLike", "PosixPath"), "path"),
    "NoneType": "None",
}
_BY_DEFAULT: dict[type, str] = {bool: "bool | int | None", int: "int | Any", float: "float | Any"}
_COMMON = {
    "priority": "Lower runs first: a number, or a name from HIGHEST to LOWEST.",
    "name": "The key of the hook's state in a checkpoint.",
}


class Option(NamedTuple):
    name: str
    kinds: frozenset[str] = frozenset()
    """The names of the types in its annotation. A list's item types start with "[]"."""
    default: Any = REQUIRED
    doc: str = ""
    choices: tuple[str, ...] = ()


class Signature(NamedTuple):
    options: dict[str, Option]
    takes_more: bool


def signature_of(factory: Callable[..., Any]) -> Signature:
    """A constructor with `**kwargs` is taken to pass them on to its base classes."""
    functions, docs = [factory], _documented(factory)
    if isinstance(factory, type):
        bases = factory.__mro__[:-1]
        functions = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
        for owner in reversed([*bases, *functions]):
            docs = _documented(owner) | docs if owner in functions else docs | _documented(owner)
    options: dict[str, Option] = {}
    takes_more = False
    for index, function in enumerate(functions):
        parameters = list(signature(function).parameters.values())
        for it in parameters[isinstance(factory, type) :]:
            is_named = it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)
            # A base's required argument is most often supplied by the subclass.
            if is_named and not (index and it.default is REQUIRED):
                doc = docs.get(it.name) or _COMMON.get(it.name, "")
                options.setdefault(it.name, _option(it, doc))
        if not any(it.kind is it.VAR_KEYWORD for it in parameters):
            break
        takes_more = True
    return Signature(options, takes_more)


def summary_of(kind: type) -> str:
    """The first paragraph of the class's own docstring, on one line."""
    return " ".join(inspect.cleandoc(kind.__doc__ or "").split("\n\n")[0].split())


def _documented(owner: object) -> dict[str, str]:
    text = inspect.cleandoc(owner.__doc__ or "")
    section = re.search(r"(?ms)^(?:Args|Arguments):\n(.*?)(?=^\S|\Z)", text)
    entries = re.findall(
        r"(?m)^( +)(\w+)(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", section[1] if section else ""
    )
    return {name: " ".join(doc.split()) for _, name, doc in entries}


def _option(parameter: inspect.Parameter, doc: str) -> Option:
    annotation, default = parameter.annotation, parameter.default
    if annotation is REQUIRED:
        # The default is only a hint: an untyped `every=1` may well take 0.5 or "2 epochs".
        annotation = _BY_DEFAULT.get(type(default), "Any")
    if not isinstance(annotation, str):
        annotation = inspect.formatannotation(annotation)
    try:  # Annotations are read, not evaluated: they may name what only a type checker imports.
        tree = ast.parse(annotation, mode="eval").body
    except SyntaxError:
        tree = ast.Name("Any")
    kinds = _kinds(tree) | ({"None"} if default is None else set())
    words = re.findall(r'"([a-z]+)"', doc)
    literals = re.findall(r"""['"](\w+)['"]""", annotation) if "Literal" in annotation else []
    choices = literals or (words if len(set(words)) > 1 else [])
    return Option(parameter.name, frozenset(kinds), default, doc, tuple(choices))


def _kinds(node: ast.expr) -> set[str]:
    if isinstance(node, ast.BinOp):
        return _kinds(node.left) | _kinds(node.right)
    if isinstance(node, ast.Tuple):
        return {kind for item in node.elts for kind in _kinds(item)}
    if not isinstance(node, ast.Subscript):
        name = ast.unparse(node).rpartition(".")[2]
        return set() if not name else {_SAME_AS.get(name, name)}
    outer = ast.unparse(node.value).rpartition(".")[2]
    if outer in ("Union", "Optional"):
        return _kinds(node.slice) | ({"None"} if outer == "Optional" else set())
    if outer == "Literal":
        return {type(it.value).__name__ for it in ast.walk(node) if isinstance(it, ast.Constant)}
    if outer == "Callable" and ast.unparse(node.slice) == "([int], float)":
        return {SCHEDULE}
    items = {f"[]{kind}" for kind in _kinds(node.slice)} if outer in _SEQUENCES else set()
    return {_SAME_AS.get(outer, outer), *items}
