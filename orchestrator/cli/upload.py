"""`ensemblage upload`."""

from typing import Annotated

import typer

from analysis.io.run_folder import CONFIG_FILE
from orchestrator.errors import ConfigError


def upload(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's or sweep's folder, or URI.")],
    tracking_uri: Annotated[
        str | None, typer.Option(metavar="URI", help="The MLflow store; by default the run's own.")
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default the run's own.")
    ] = None,
) -> None:
    """Log a folder to MLflow, as after an outage. What is already there is not repeated."""
    from analysis.io.text import printable_lines
    from orchestrator.config.files import load_config
    from orchestrator.storage.run_folder import open_folder
    from orchestrator.tracking.target import find_target
    from orchestrator.tracking.tracker import MlflowUploader, describe

    with open_folder(run, resume=True, existing=True) as folder:
        given = {"tracking.uri": tracking_uri, "tracking.experiment": experiment}
        overrides = {key: value for key, value in given.items() if value is not None}
        target = find_target(load_config(folder.path / CONFIG_FILE, overrides).tracking)
        if target is None:
            raise ConfigError("This run has tracking.uri=none. Name a store with --tracking-uri.")
        target = target.continuing(folder.record())
        logged = MlflowUploader(folder, target, verbose=False, again=True).finish()
    print(printable_lines(describe(target, logged)))
