"""Inspects a compiled function: what it computes, and the globals and modules that it refers to."""

import ast
import dis
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class ImportStatement(NamedTuple):
    """The arguments of `__import__` for an import statement inside a function."""

    module_name: str
    imported_names: tuple[str, ...]  # empty for `import module`
    level: int  # the number of leading dots


def _iter_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of each function, class and generator that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_nested_code(constant)


def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


def _describe_constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _describe_bytecode(value)
    if isinstance(value, frozenset):
        return repr(sorted(map(_describe_constant, value)))
    return repr(value)


def _describe_bytecode(code: CodeType) -> str:
    """Returns the signature and the instructions of `code`, without its file name, line numbers and docstring."""
    signature = (code.co_name, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames)
    instructions = [(item.opname, _describe_constant(item.argval)) for item in _get_instructions(code)]
    return repr((signature, instructions, code.co_exceptiontable))


@functools.lru_cache(maxsize=16)
def _index_functions(source: str) -> dict[tuple[str, str], str]:
    """Maps each `def` in the module `source`, by qualified name and bytecode, to its normalized source."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has reported them when it ran the file
            tree = ast.parse(source)
            module_code = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError:  # the file has been edited since it was imported, or it is a notebook cell with `await`
        return {}
    nodes = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            if ast.get_docstring(node) is not None:
                node.body = node.body[1:]
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            nodes[node.name, first_line] = node
    return {
        (code.co_qualname, _describe_bytecode(code)): ast.unparse(nodes[code.co_name, code.co_firstlineno])
        for code in _iter_nested_code(module_code)
        if (code.co_name, code.co_firstlineno) in nodes
    }


def describe_code(code: CodeType) -> str:
    """Returns a text that changes with what `code` computes, but not with its comments, docstring or location.

    It is the normalized source, which is independent of the Python version, if that source compiles to `code`.
    Otherwise it is the bytecode: the function may have no file, or its file may have changed since it was imported.
    """
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    bytecode = _describe_bytecode(code)
    return _index_functions(source).get((code.co_qualname, bytecode), bytecode)


def find_global_references(code: CodeType) -> list[tuple[str, ...]]:
    """Returns each global that `code` reads, followed by the attributes read from it, such as `("jnp", "tanh")`."""
    references = set()
    for nested_code in _iter_nested_code(code):
        instructions = _get_instructions(nested_code)
        for index, instruction in enumerate(instructions):
            if instruction.opname in _GLOBAL_LOADS:
                attributes = itertools.takewhile(lambda item: item.opname == "LOAD_ATTR", instructions[index + 1 :])
                references.add((instruction.argval, *(attribute.argval for attribute in attributes)))
    return sorted(references)


def find_loaded_attributes(code: CodeType) -> set[str]:
    """Returns the name of each attribute that `code` reads, from any object."""
    instructions = (item for nested_code in _iter_nested_code(code) for item in _get_instructions(nested_code))
    return {instruction.argval for instruction in instructions if instruction.opname == "LOAD_ATTR"}


def find_imports(code: CodeType) -> list[ImportStatement]:
    """Returns the import statements in `code`."""
    statements = []
    for nested_code in _iter_nested_code(code):
        instructions = _get_instructions(nested_code)
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":  # the two instructions before it push its arguments
                level, imported_names = (item.argval for item in instructions[index - 2 : index])
                statements.append(ImportStatement(instruction.argval, imported_names or (), level))
    return statements
