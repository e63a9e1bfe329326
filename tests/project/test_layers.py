"""The rules between packages that import-linter cannot see."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("ka", "ndrange", "ka_cpu", "ka_cuda", "ka_debug", "ka_opencl")
IMPORTS_BY_STRING = {
    "ka/__init__.py": "the public names, at first use",
    "ka/device/registry.py": "backends, by name",
    "ka/compiler/frontend/statements.py": "the imports that a user's kernel holds",
    "backends/ka_cpu/runtime/numba_pool.py": "whichever threading layer Numba has chosen",
}
OTHER_LIBRARIES = {("ka/forking.py", "_lock"), ("backends/ka_opencl/device.py", "_build")}  # llvmlite's and pyopencl's
RELEASED_TWICE = {"Const": 2, "Kernel": 2, "Stream": 2}  # one is the users', and one the backend authors'
RELEASED_PATHS = ("ka/runtime/", "ka/passes/", "ka/codegen/")  # they re-export private names that pickles hold


@pytest.fixture(scope="module")
def source():
    paths = sorted(path for folder in ("ka", "ndrange", "backends") for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


def package_of(path):
    """A layer of .importlinter."""
    parts = path.removeprefix("backends/").removesuffix(".py").split("/")
    return ".".join(parts[: 3 if parts[:2] == ["ka", "compiler"] else 2 if parts[0] == "ka" else 1])


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_fields", "_asdict")


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def called(node):
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def strings(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
        return node.attr
    return None


def members_used(node):
    if isinstance(node, ast.Attribute) and not is_own(node):
        return [node.attr]
    return strings(node.args) if called(node) in ("attrgetter", "getattr", "hasattr", "setattr") else []


def private_reads(source):
    """Without types, a name counts as another package's if that defines it and the reader's does not."""
    owners, found = defaultdict(set), []
    for path, tree in source.items():
        for node in ast.walk(tree):
            owners[defined(node)].add(package_of(path))
    for path, tree in source.items():
        here = package_of(path)
        for node in () if path.startswith(RELEASED_PATHS) else ast.walk(tree):
            names = [name for name in members_used(node) if owners[name] and here not in owners[name]]
            is_ours = isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in PACKAGES
            if is_ours and package_of(node.module.replace(".", "/")) != here:
                names = [alias.name for alias in node.names]
            names = filter(is_private, names)
            found += [f"{path}:{node.lineno} {name}" for name in names if (path, name) not in OTHER_LIBRARIES]
    return found


def names_our_module(nodes):
    return any(text.split(".")[0] in PACKAGES for node in nodes for text in strings(ast.walk(node)))


def imports_by_string(node):
    """Or finds a module of ours by its name, which hides the dependence just as well."""
    if called(node) in ("import_module", "__import__"):
        is_submodule = ast.unparse(node.args[0]).startswith("f'{__name__}.")
        return not is_submodule and (not strings(node.args[:1]) or names_our_module(node.args[:1]))
    if isinstance(node, ast.Call | ast.Subscript | ast.Compare):
        operands = [getattr(child, "value", child) if called(node) else child for child in ast.iter_child_nodes(node)]
        asks = any(getattr(operand, "attr", None) in ("modules", "__module__") for operand in operands)
        return asks and names_our_module([node])
    return False


def string_imports(source):
    trees = [(path, tree) for path, tree in source.items() if path not in IMPORTS_BY_STRING]
    return [f"{path}:{node.lineno}" for path, tree in trees for node in ast.walk(tree) if imports_by_string(node)]


def shared_class_names(source):
    """A leading underscore does not make a name another one."""
    places = defaultdict(list)
    for path, tree in source.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(path)
    return {name: paths for name, paths in places.items() if len(paths) > RELEASED_TWICE.get(name, 1)}


def test_no_package_reads_the_private_members_of_another(source):
    assert private_reads(source) == []


def test_nothing_is_imported_by_string(source):
    assert string_imports(source) == []


def test_no_two_classes_share_a_name(source):
    assert shared_class_names(source) == {}


@pytest.mark.parametrize(
    "check, text",
    [
        (private_reads, "array._address"),
        (private_reads, "attrgetter('_address')"),
        (private_reads, "from ka.memory.arrays import _address"),
        (string_imports, "import_module('ka.memory.arrays')"),
        (string_imports, "importlib.import_module(name)"),
        (string_imports, "sys.modules.get('ka.ad')"),
        (string_imports, "'ka.ad' in sys.modules"),
        (string_imports, "type(x).__module__ == 'ka.ad.annotations'"),
        (shared_class_names, "class _Array: pass"),
    ],
)
def test_each_check_finds_its_fault(check, text):
    below = {"ka/memory/arrays.py": ast.parse("class Array:\n _address = 0\nArray._address")}
    assert not check(below) and check(below | {"ka/launch/calls.py": ast.parse(text)})
