"""What a report says where the examples have weights, or the loss is the user's own."""

from analysis.report import units
from analysis.report.tables import METRICS
from analysis.report.task_tables import baseline_name
from analysis.schema import Results
from analysis.wording import number, percent


def weighted_verdict(results: Results) -> str | None:
    sentences = []
    if results.own_loss is not None:
        units_note = ", on standardised targets" if results.point_loss == "squared" else ""
        sentences.append(
            f"By your own loss the ensemble has {number(results.own_loss)}{units_note}."
        )
    if (weighted := results.example_weighted) is None:
        return " ".join(sentences) or None
    metrics, loss = weighted.metrics, results.point_loss
    if "rmse" in metrics:
        figures = f"the RMSE is {number(metrics['rmse'])} and the MAE {number(metrics['mae'])}"
    else:
        key = results.task.key_metrics[0]
        figures = f"the {METRICS[key]} is {percent(metrics[key])}"
        if "nll" in metrics:
            figures += f" and the cross-entropy {number(metrics['nll'])}"
    sentences.append(
        f"Weighted by {' and '.join(weighted.by)}, {figures}, on the equivalent of "
        f"{weighted.effective_examples:,.0f} examples."
    )
    if weighted.baselines:
        name, difference = min(weighted.baselines.items(), key=lambda item: item[1].reference)
        sentences.append(f"Against {baseline_name(name)}: {units.versus(loss, difference)}.")
    sentences.append(
        "All other figures count every example once, whatever its weight: certificates, intervals, "
        "sets and the threshold too."
    )
    return " ".join(sentences)
