import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import ensemblage
from orchestrator.machine import available_cpus
from tests.orchestrator.cluster.servers import free_port

TUTORIAL = Path(__file__).resolve().parents[1] / "docs/tutorial.md"


@pytest.mark.slow
@pytest.mark.skipif(available_cpus() < 2 or not shutil.which("curl"), reason="needs 2 cores, curl")
def test_the_tutorials_commands_run_as_written(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    script = "".join(blocks).replace("5001", str(free_port()))
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").write_text(
        f'PATH="{Path(sys.executable).parent}:$PATH"; export no_proxy=127.0.0.1'
    )
    with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=tmp_path, stdout=out, stderr=err, start_new_session=True
        )
        try:
            assert shell.wait() == 0, (tmp_path / "err").read_text()[-4000:]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    folder = tmp_path / "runs/tutorial"
    found, truth = (pd.read_csv(folder / name) for name in ("predictions.csv", "new.csv"))
    assert (found.prediction == truth.diagnosis).mean() > 0.9
    assert set(found.reason_1) <= set(truth.columns)
    assert list(pd.read_csv(folder / "exported.csv").prediction) == list(found.prediction)
    assert "worst" in (folder / "why.html").read_text()

    printed = (tmp_path / "out").read_text()
    answer = re.search(r'\{"predictions": \[.*\]\}', printed)[0]
    served = pd.DataFrame(json.loads(answer)["predictions"])
    assert list(served.probability_benign) == pytest.approx(found.probability_benign[:2], abs=1e-5)
    assert list(served.set) == [json.loads(own) for own in found.set[:2]]

    for file, expected in {"new.csv": [], "changed.csv": ["mean area"]}.items():
        drift = ensemblage.drift(folder / "first", folder / file)
        assert [name for name in drift.column[drift.drifted] if name in truth] == expected
