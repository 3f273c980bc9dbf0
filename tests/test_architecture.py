"""The rules of docs/architecture.md, held against the source."""

import ast

import pytest

from tests.ranks import ROOT

# The parts of the package, from the bottom. Each may import `_core`, and the parts that its line names.
MAY_IMPORT = {
    "_core": "",
    "_chat": "",
    "losses": "",
    "metrics": "",
    "_scoring": "",
    "_models": "_chat losses",
    "_checkpoint": "_models",
    "_data": "_chat _checkpoint losses",
    "_reference": "_checkpoint _models _scoring",
    "_export": "_checkpoint _models",
    "_objective": "_checkpoint losses metrics",
    "_rater": "_data _scoring",
    "_generation": "_chat _data _models _rater _scoring",
    "_report": "_chat _checkpoint _data _generation _models _rater _scoring losses",
    "_lightning": "_checkpoint _data _export _models _objective _reference _scoring losses",
    "_sweep": "_data _export _generation _lightning _models _report",
    "module": "_checkpoint _data _export _generation _lightning _models _objective losses",
    "datamodule": "_checkpoint _data _lightning",
    "strategies": "_lightning _models module",
    "callbacks": "_checkpoint _data _export _generation _lightning _models _objective _report datamodule losses module",
    "_api": "_data _export _models _report callbacks datamodule losses module",
}
# Attributes of libraries' objects that we set, and that a class of ours happens to have too.
LIBRARIES_OWN = {
    "gradient_checkpointing",
    "config",
    "data",
    "trainer",
    "threshold",
    "policy",
    "reference",
    "chat_template",
}


def parsed(part="*"):
    package = ROOT / "lit_align"
    files = [*package.glob(f"{part}/**/*.py"), *package.glob(f"{part}.py")]
    assert files
    return [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    nodes = [node for _, node in parsed(part) if isinstance(node, ast.ImportFrom)]
    paths = {f"{node.module}.{name.name}" for node in nodes for name in node.names}
    imported = {path.split(".")[1] for path in paths if path.startswith("lit_align.")}
    allowed = MAY_IMPORT[part].split()
    assert imported <= {part, "_core", *allowed}
    assert all(list(MAY_IMPORT).index(other) < list(MAY_IMPORT).index(part) for other in allowed)


def test_every_class_says_what_it_is():
    assert [node.name for _, node in parsed() if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []


def test_no_object_assigns_to_the_fields_of_another():
    nodes = parsed()
    stores = [
        (file, node) for file, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    fields = {node.attr for _, node in stores if ast.unparse(node.value) == "self"}
    for _, node in nodes:
        if isinstance(node, ast.ClassDef):
            fields |= {item.target.id for item in node.body if isinstance(item, ast.AnnAssign)}
    # `ctx` is autograd's scratch object, and `cell` is what a `__new__` makes.
    foreign = [
        f"{file.name}:{node.lineno} {ast.unparse(node)}"
        for file, node in stores
        if ast.unparse(node.value) not in ("self", "ctx", "cell") and node.attr in fields - LIBRARIES_OWN
    ]
    assert foreign == []


def test_only_the_module_touches_its_parts():
    parts = {"_models", "_objective", "_optimization", "_saved_state", "_scoring"}
    reaches = [node for _, node in parsed() if isinstance(node, ast.Attribute) and node.attr in parts]
    assert reaches and all(ast.unparse(node.value) == "self" for node in reaches)


def test_few_files_know_that_a_path_may_be_the_copy_of_a_url():
    imports = [(file, ast.unparse(node)) for file, node in parsed() if isinstance(node, ast.ImportFrom)]
    assert 0 < len({file for file, text in imports if "_core" in text and "remote" in text}) <= 10
