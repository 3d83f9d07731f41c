"""Prints the figures behind the paper's claims from finished sweeps, and can save the plots."""

import argparse
import base64
import re
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.stats import spearmanr

from analysis.intervals import over_seeds
from analysis.sweep.metrics import member_scores

WEIGHT, MEASURE = "objective.diversity", "objective.measure"


def show(rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(*("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n")


def interval(mean: float, low: float, high: float) -> str:
    return f"{mean:+.4f} ({low:+.4f} to {high:+.4f})"


def methods(folder: Path) -> list[dict[str, Any]]:
    points = pd.read_parquet(folder / "points.parquet").to_dict("records")
    classifies = "test_accuracy" in points[0]
    return [
        {
            "Data": folder.name,
            "Weight": f"{p[WEIGHT]:g}" + (f" `{p[MEASURE]}`" if classifies and p[WEIGHT] else ""),
            "Validation": f"{p['validation_loss']:.4f}",
            "Test": f"{p['test_loss']:.4f}",
            "Against weight 0": interval(*(p[f"loss_change{end}"] for end in ("", "_low", "_high")))
            if p[WEIGHT]
            else "",
            "Members": f"{p['test_member_loss']:.4f}",
            "Diversity": f"{p['test_diversity_tight' if classifies else 'test_diversity']:.4f}",
            "Accuracy": f"{p['test_accuracy']:.1%}" if classifies else "",
        }
        for p in points
    ]


def claims(folder: Path) -> dict[str, Any]:
    trials = pd.read_parquet(folder / "trials.parquet")
    runs = [member_scores(folder / "trials" / name, "test") for name in trials["trial"]]
    losses = [
        {k: v.to_dict() for k, v in scores.decompose(scores.uniform).items()} for scores in runs
    ]
    every = [parts for run in losses for parts in run.values()]
    holds = sum(p["ensemble"] <= p.get("bound_tight", p["bound"]) + 1e-9 for p in every)
    best = [parts["best_member"] for parts in every]
    met = [each["beaten"] for each in best if each["beaten_by_bound"]]
    diversity = trials.get("test_diversity_tight", trials["test_diversity"])
    gap = trials["test_member_loss"] - trials["test_loss"]
    p2b = diversity[(trials[WEIGHT] == 1) & (trials[MEASURE] == "tight")].to_numpy()
    rise = over_seeds(p2b - diversity[trials[WEIGHT] == 0].to_numpy())
    return {
        "Data": folder.name,
        "Bound holds": f"{holds} of {len(every)}",
        "Rank correlation of diversity and gap": f"{spearmanr(diversity, gap).statistic:.2f}",
        "P2B's rise in diversity": interval(rise["mean"], *rise["interval"]),
        "Condition met": len(met),
        "Then beats the best member": sum(met),
    }


def save_plots(folder: Path, into: Path) -> None:
    page = (folder / "report.html").read_text()
    for tag in re.findall(r"<img [^>]*>", page):
        title, image = (re.findall(pattern, tag)[0] for pattern in ('alt="(.*?)"', 'base64,(.*?)"'))
        name = re.sub(r"\W+", "-", f"{folder.name} {title}".lower())
        (into / f"{name}.svg").write_bytes(base64.b64decode(image))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--plots", type=Path, help="a folder for the plots of each report")
    arguments = parser.parse_args()
    show([row for folder in arguments.sweeps for row in methods(folder)])
    show([claims(folder) for folder in arguments.sweeps])
    for folder in arguments.sweeps if arguments.plots else []:
        save_plots(folder, arguments.plots)
