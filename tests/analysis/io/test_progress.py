from types import SimpleNamespace

from analysis.io import progress as showing
from analysis.io.progress import hidden_progress, progress


def test_only_a_slow_unfinished_phase_is_shown(capsys, monkeypatch):
    with progress("Predicting", 4000) as advance:
        advance(1000)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(showing, "SILENT_SECONDS", 0)
    with progress("Predicting", 4000) as advance:
        advance(1000)
        advance(1000)  # Too soon for another line.
    with progress("Reading") as advance:
        advance(7)
    with progress("Encoding", 5) as advance:
        advance(5)
    with hidden_progress(), progress("Analysing") as advance:
        advance(1)
    assert capsys.readouterr().err.splitlines() == [
        "Predicting: 1,000 of 4,000 rows",
        "Reading: 7 rows",
    ]


def test_the_time_left_leaves_out_a_slow_start(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 100, 110]).__next__)
    monkeypatch.setattr(showing, "time", clock)
    with progress("Predicting", 900) as advance:
        advance(100)
        advance(100)
    assert capsys.readouterr().err.endswith("200 of 900 rows, 1:10 left\n")
