import subprocess
import sys

import pytest


@pytest.fixture
def ensemblage_command(tmp_path):
    """Runs the command in a fresh process, in the test's own folder."""

    def run(*words, cwd=tmp_path, **options):
        command = [sys.executable, "-m", "ensemblage", *map(str, words)]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)

    return run
