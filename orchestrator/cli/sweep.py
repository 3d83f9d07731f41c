"""`ensemblage sweep`."""

from typing import Annotated

import typer

from orchestrator.cli.train import ConfigArgument, Out, Overrides, Resume, Verbose


def sweep(
    config: ConfigArgument,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the trials, resources and packs; train nothing.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Try sizes, diversity and L2 on Ray Tune, and say whether diversity helped."""
    from analysis.io.text import printable_lines
    from orchestrator.config.files import parse_overrides, split_arguments
    from orchestrator.sweep import api
    from orchestrator.train import prepare

    source, words = split_arguments(config, overrides or [])
    if dry_run:
        settings, space = api.plan(prepare(source, parse_overrides(words), None, out, resume)[0])

        from orchestrator.cli.sweep_summary import print_plan

        placement = api.place_trials(settings, space, verbose)
        print_plan(space, placement, api.plan_packs(settings, space, placement))
        return
    result = api.sweep(source, parse_overrides(words), out=out, resume=resume, verbose=verbose)

    from orchestrator.cli.sweep_summary import print_verdict

    print_verdict(result.analysis, without="training_data")
    folder = printable_lines(result.folder.partition("?")[0].rstrip("/"))
    print(f"Winner: {folder}/best, from {folder}/best.yaml")
    print(f"Ensemble of trials: {folder}/ensemble\nReport: {folder}/report.html")
