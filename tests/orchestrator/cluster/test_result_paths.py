"""Results avoid Ray's copy of a working folder, and no folder's name makes it one."""

import shlex
import sys
from pathlib import Path

import pytest

from orchestrator.machine import persistent_path

IMPORT = "from orchestrator.machine import persistent_path as path"
HERE = f"{IMPORT}; print(path('runs'))"
TASK = f"{IMPORT}; import ray; print(ray.get(ray.remote(path).remote('runs')))"


def test_a_folder_that_is_named_like_rays_keeps_its_results(tmp_path, monkeypatch):
    folder = tmp_path / "runtime_resources" / "working_dir_files"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    assert persistent_path("runs") == folder / "runs"


@pytest.mark.xdist_group("cluster")
def test_jobs_and_tasks_redirect_results_only_from_within_the_copy(two_nodes, project):
    root = Path(__file__).parents[3]
    (project.folder / "here.py").write_text(HERE)
    (project.folder / "task.py").write_text(TASK)
    python = f"PYTHONPATH={shlex.quote(str(root))} {shlex.quote(sys.executable)}"
    script = f"{python} here.py; {python} task.py; cd {project.folder}; {python} here.py"
    submit = "job", "submit", "--address", two_nodes.url, "--working-dir", ".", "--"

    result = project.run(*submit, "sh", "-c", script, module="ray.scripts.scripts")

    printed = [line for line in result.stdout.splitlines() if line.endswith("/runs")]
    assert [Path(line).parent.name for line in printed[:2]] == ["ensemblage"] * 2, result.stdout
    assert printed[2:] == [str(project.folder / "runs")]
