"""Text beside a table's columns: data.use_columns, against joining embeddings and columns by hand.

The texts are banking77's. Each row gets generated columns, and a label, "escalated", whose odds
depend on the question's topic, on those columns, and on the two together. By hand, the embeddings
become columns of the table, on which Ensemblage's table model, a logistic regression and gradient
boosting are trained. All are scored on the same test rows.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from turns import DATA

import ensemblage
from analysis.storage import read_predictions

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PLANS = {"free": -1.5, "plus": 0.0, "premium": 1.5}


def tickets(questions: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The table, and each row's true probability."""
    rng, count = np.random.default_rng(seed), len(questions)
    topics, codes = np.unique(questions["category"], return_inverse=True)
    urgency = rng.normal(0, 2, len(topics))[codes]
    table = pd.DataFrame(
        {
            "text": questions["text"].to_numpy(),
            "plan": rng.choice(list(PLANS), count),
            "channel": rng.choice(["app", "chat", "mail", "phone"], count),
            "amount": rng.lognormal(4, 1, count).round(2),
            "earlier_tickets": rng.poisson(2, count),
            "age": rng.integers(18, 80, count),
        }
    )
    odds = urgency * np.where(table["channel"] == "phone", 1.5, 1) + table["plan"].map(PLANS)
    odds += 1.5 * (np.log(table["amount"]) - 4) + 0.7 * (table["earlier_tickets"] - 2)
    truth = expit(odds.to_numpy())
    return table.assign(escalated=(rng.random(count) < truth).astype(int)), truth


@torch.no_grad()
def embed(texts: list[str]) -> pd.DataFrame:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM)
    order, parts = np.argsort([len(text) for text in texts]), []
    for rows in np.array_split(order, max(1, len(texts) // 32)):
        tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        parts.append((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return pd.DataFrame(torch.cat(parts).numpy()[np.argsort(order)]).add_prefix("embedding_")


def ours(table: pd.DataFrame, rows: dict[str, slice], config: dict[str, Any]) -> np.ndarray:
    """[n] the probabilities of the test rows."""
    usual = {"data.target": "escalated", "tracking.uri": "none", "train.baselines": False}
    data = {name: table[own] for name, own in rows.items()}
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        ensemblage.train(usual | config, data=data, out=run, quiet=True)
        stored = read_predictions(run / "predictions" / "test.parquet")
        return np.exp(stored.outputs()).mean(0)[:, 1]


def by_hand(joined: pd.DataFrame, rows: dict[str, slice], model: Any) -> np.ndarray:
    inputs = pd.get_dummies(joined.drop(columns="escalated"))
    inputs["amount"] = np.log(inputs["amount"])
    known = slice(rows["validation"].stop)
    model.fit(inputs[known], joined["escalated"][known])
    return model.predict_proba(inputs[rows["test"]])[:, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    parser.add_argument("--rows", type=int, default=4000, help="texts to sample, of 10,003")
    parser.add_argument("--seeds", type=int, default=3, help="sets of generated columns and labels")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    questions = pd.read_csv(arguments.data / "text" / "banking77" / "train.csv")
    questions = questions.sample(arguments.rows, random_state=0)
    embeddings = embed(list(questions["text"]))
    ends = [round(fraction * arguments.rows) for fraction in (0.6, 0.75)]
    rows = {"train": slice(ends[0]), "validation": slice(*ends), "test": slice(ends[1], None)}
    on_text = {"data.text": "text", "ensemble.backbone": f"hf:{MINILM}", "ensemble.size": 8}

    results = []
    for seed in range(arguments.seeds):
        table, truth = tickets(questions, seed)
        joined = table.drop(columns="text").join(embeddings)
        linear = make_pipeline(StandardScaler(), LogisticRegressionCV(cv=3, scoring="neg_log_loss"))
        found = {
            "text alone": ours(table, rows, on_text),
            "data.use_columns": ours(table, rows, on_text | {"data.use_columns": True}),
            "by hand, Ensemblage's table model": ours(joined, rows, {}),
            "by hand, logistic regression": by_hand(joined, rows, linear),
            "by hand, boosting": by_hand(joined, rows, HistGradientBoostingClassifier()),
            "the true probabilities": truth[rows["test"]],
        }
        labels = table["escalated"][rows["test"]]
        results.append({name: roc_auc_score(labels, own) for name, own in found.items()})
    aucs = pd.DataFrame(results).T
    print(f"Test AUC by seed, on {arguments.rows:,} rows:")
    print(aucs.assign(mean=aucs.mean(axis=1)).round(4).to_string())
    means = aucs.mean(axis=1)
    gap = means["data.use_columns"] - means.filter(like="by hand").max()
    print(f"data.use_columns minus the best by hand: {gap:+.4f}")


if __name__ == "__main__":
    main()
