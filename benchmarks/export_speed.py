"""One row through the exported `tables` ensemble, beside CatBoost, each in a fresh process.

The cold start runs from the process's first import to its first answer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from turns import DATA

import ensemblage

TARGET, TIME = "is_canceled", "arrival_date"
CLIENTS = {
    "onnxruntime": """
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options)
feed = {each.name: np.array([row[each.name]]) for each in session.get_inputs()}
answer = lambda: session.run(None, feed)
""",
    "catboost": """
import catboost
model = catboost.CatBoostClassifier().load_model("model.cbm")
cells = [row[name] for name in model.feature_names_]
answer = lambda: model.predict_proba(cells, thread_count=1)
""",
}
MEASURE = """
import json, statistics, sys, time
row, clock = json.loads(sys.argv[1]), getattr(time, sys.argv[2])
began = clock()
{client}
answer()
cold, times = clock() - began, []
for _ in range(1000):
    began = clock()
    answer()
    times.append(clock() - began)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{{1000 * statistics.median(times):.2f}} ms a row, cold start {{cold:.2f}} s,", end=" ")
print(f"{{int(peak.split()[1]) / 1000:.0f}} MB")
"""


def as_inputs(frame: pd.DataFrame, kinds: dict[str, str]) -> pd.DataFrame:
    """The columns as the file takes them."""
    columns = {}
    for name, kind in kinds.items():
        if kind == "date":
            columns[name] = (pd.to_datetime(frame[name]) - pd.Timestamp(0)).dt.total_seconds()
        elif kind == "number":
            columns[name] = frame[name].astype(float)
        else:
            columns[name] = frame[name].astype("string").fillna("").astype(object)
    return pd.DataFrame(columns)


def main() -> None:
    import catboost
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="of each split; default: all")
    parser.add_argument("--rounds", type=int, default=1000, help="CatBoost's")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    given = parser.parse_args()
    source = given.data / "large/hotel_bookings.parquet"
    data = {"source": str(source), "target": TARGET, "time": TIME, "limit": given.rows}
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"data": data, "tracking.uri": "none", "train.baselines": False}
        run = ensemblage.train("tables", settings, out=Path(scratch, "run"), quiet=True)
        exported = ensemblage.export(run, Path(scratch, "model.onnx"))
        size = exported.files[0].stat().st_size / 1e6
        print(f"{size:.1f} MB, and at most {exported.difference:.1e} from predict")
        metadata = onnxruntime.InferenceSession(exported.files[0]).get_modelmeta()
        kinds = {c["name"]: c["kind"] for c in json.loads(metadata.custom_metadata_map["columns"])}
        frame = pd.read_parquet(source).sample(frac=1, random_state=0)[: given.rows]
        inputs = as_inputs(frame, kinds)
        model = catboost.CatBoostClassifier(given.rounds, verbose=0, allow_writing_files=False)
        categories = [name for name, kind in kinds.items() if kind in ("category", "embedded")]
        model.fit(inputs, frame[TARGET], categories).save_model(f"{scratch}/model.cbm")
        row = json.dumps(inputs.iloc[0].to_dict())
        for name, client in CLIENTS.items():
            print(f"{name}: ", end="", flush=True)
            command = [sys.executable, "-c", MEASURE.format(client=client), row, given.clock]
            subprocess.run(command, cwd=scratch, check=True)


if __name__ == "__main__":
    main()
