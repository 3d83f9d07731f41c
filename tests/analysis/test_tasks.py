import ast
from pathlib import Path

import analysis
from analysis.tasks import KINDS, task_of

ROOT = Path(analysis.__file__).parent
TASKS = [task_of(kind) for kind in KINDS]
NAMES = {task.name for task in TASKS} | {"gaussian"}
CLASSES = {type(task).__name__ for task in TASKS}


def lines_that_test_a_task(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        is_isinstance = isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
        if is_isinstance or isinstance(node, ast.Compare | ast.MatchValue):
            words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            classes = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            if words & NAMES or classes & CLASSES:
                found.append(node.lineno)
    return found


def test_only_the_task_classes_test_which_task_it_is():
    planted = 'a == "regression"\nb in ("values", "gaussian")\nisinstance(c, Multilabel)'
    assert lines_that_test_a_task(planted) == [1, 2, 3]
    found = [
        f"{file.relative_to(ROOT)}:{line}"
        for file in ROOT.rglob("*.py")
        if file.parent != ROOT / "tasks"
        for line in lines_that_test_a_task(file.read_text("utf-8"))
    ]
    assert found == []
