"""Rules of the code's shape that the import contracts cannot state."""

import ast
import re
from pathlib import Path

import pytest

import seqmill
from seqmill.core.registry import BUILT_IN, task_named_by_user

ROOT = Path(__file__).parents[1]
PACKAGE = Path(seqmill.__file__).parent
FRAGMENT = re.compile(r"(Of|It|Its|Those|That|They|The same)\b")


def nodes_in(folder):
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield f"{path.relative_to(PACKAGE)}:{getattr(node, 'lineno', 1)}", node


def test_the_manual_names_every_member_of_a_small_task_interface():
    members = {name for name in vars(seqmill.Task) if not name.startswith("_")}
    members |= {"settings", "tokenizer"}
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    assert len(members) <= 18
    assert not [name for name in members if not re.search(rf"`{name}[`(]", page)]


def test_the_manual_names_all_of_the_kit():
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    assert not [name for name in seqmill.extending.__all__ if not re.search(rf"`{name}[`(]", page)]


@pytest.mark.parametrize(("folder", "most"), [(".", 5), ("tasks", 5), ("training", 12)])
def test_a_folder_of_folders_has_few_loose_files(folder, most):
    assert len([path for path in (PACKAGE / folder).iterdir() if path.is_file()]) <= most


def test_the_command_line_uses_no_private_member_of_another_object():
    private = [
        where
        for where, node in nodes_in(PACKAGE / "cli")
        if isinstance(node, ast.Attribute)
        and re.match(r"_[a-z]", node.attr)
        and ast.unparse(node.value) != "self"
    ]
    assert not private


def test_docstrings_can_be_read_alone():
    """Every class, top-level function and method needs one, except for dunder methods."""
    faults = []
    for where, node in nodes_in(PACKAGE):
        if isinstance(node, ast.Module | ast.ClassDef):
            faults += [
                f"{where} {x.name}"
                for x in node.body
                if isinstance(x, ast.ClassDef | ast.FunctionDef)
                and not re.fullmatch(r"__\w+__", x.name)
                and not ast.get_docstring(x)
                and "overload" not in map(ast.unparse, x.decorator_list)
            ]
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text = ast.get_docstring(node)
            if text and (
                FRAGMENT.match(text) or not text.partition("\n\n")[0].endswith((".", "?"))
            ):
                faults.append(f"{where} {text[:40]}")
    assert not faults


@pytest.mark.parametrize("task", BUILT_IN)
def test_key_descriptions_can_be_read_alone(task):
    descriptions = {key: x.description for key, x in task_named_by_user(task).recipe_type.walk()}
    assert not [
        key
        for key, text in descriptions.items()
        if re.match(r"Default:", text) or FRAGMENT.match(text)
    ]
