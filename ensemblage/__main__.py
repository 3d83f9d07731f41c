import atexit
import gc
import io
import sys
from pathlib import Path


def main() -> None:
    # `python -m` searches the working folder first, where a user's analysis.py would hide ours.
    here, home = Path.cwd().resolve(), Path(__file__).resolve().parents[1]
    if here != home:
        first = [entry for entry in sys.path if Path(entry).resolve() != here]
        sys.path[:] = first + [entry for entry in sys.path if entry not in first]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal's encoding lacks must not cost a finished run its table.
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # Collecting torch's objects at exit would take seconds.
    from orchestrator.cli.app import app

    app(prog_name="ensemblage")


if __name__ == "__main__":
    main()
