"""Packs a trained run as an MLflow model. Imports no torch: every tracked run waits for it."""

import importlib.metadata
import json
import shutil
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from analysis.io.run_folder import (
    ANALYSIS_FILE,
    MODEL_DIR,
    MODEL_FILE,
)
from members.references import OUR_PACKAGES, imports_of
from orchestrator.machine import version_of
from orchestrator.storage.prediction_table import prediction_columns

_NEEDED = (
    *("mlflow", "numpy", "pandas", "pillow", "pyarrow", "pydantic", "safetensors", "scipy"),
    *("chardet", "openpyxl", "torch", "torchvision"),
)
_PARAMS: tuple[tuple[str, str, Any], ...] = (
    ("predictor", "string", "uniform"),
    ("coverage", "double", 0.0),
    ("uncertainty", "boolean", False),
    ("abstain", "double", 0.0),
)
_LABEL_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}


def save_mlflow_model(run_folder: Path, destination: Path) -> None:
    """Writes a pyfunc model that holds no pickle, and runs where Ensemblage is not installed."""
    description = json.loads((run_folder / MODEL_DIR / MODEL_FILE).read_bytes())
    signature = ModelSignature(
        _input_schema(description["preprocessor"]),
        _output_schema(description["data"]["task"], description["data"]["names"]),
        ParamSchema([ParamSpec(*param) for param in _PARAMS]),
    )
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # MLflow asks for an example of the inputs, but the user's data stays out of the model.
        warnings.simplefilter("ignore")
        run = Path(scratch, "run")
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(
            run_folder / MODEL_DIR, run / MODEL_DIR, ignore=ignored, copy_function=shutil.copyfile
        )
        if (run_folder / ANALYSIS_FILE).exists():
            _copy_predictors(run_folder / ANALYSIS_FILE, run / ANALYSIS_FILE)
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(Path(__file__).with_name("served_ensemble.py")),
            artifacts={"run": str(run)},
            code_paths=[str(_zip_packages(Path(scratch, "ensemblage.zip")))],
            signature=signature,
            pip_requirements=_requirements(run / MODEL_DIR / "code", description),
            uv_project_path=scratch,  # Else the working folder's uv.lock would decide.
        )


def _copy_predictors(source: Path, target: Path) -> None:
    """Copies what prediction reads of an analysis. The rest grows with the pairs of members."""
    analysis = json.loads(source.read_bytes())
    keys = [key for key in ("format", "predictors", "calibration") if key in analysis]
    target.write_text(json.dumps({key: analysis[key] for key in keys}, separators=(",", ":")))


def _input_schema(preprocessor: dict[str, Any]) -> Schema:
    kind = preprocessor["kind"]
    if kind == "table":
        return _table_schema(preprocessor)
    if kind == "text":
        return Schema(
            [ColSpec(AnyType(), preprocessor["column"] if preprocessor["named"] else None)]
        )
    if kind == "images":
        colour = [3] * (preprocessor["shape"][0] == 3)
        dtype = np.dtype(preprocessor.get("dtype") or "uint8")
        return Schema([TensorSpec(dtype, [-1, -1, -1, *colour])])
    if kind == "array":
        return Schema([TensorSpec(np.dtype(preprocessor["dtype"]), [-1, *preprocessor["shape"]])])
    named = preprocessor["structure"] != "tensor"
    return Schema(
        [
            TensorSpec(np.dtype(preprocessor["dtypes"][key]), [-1, *shape], key if named else None)
            for key, shape in preprocessor["shapes"].items()
        ]
    )


def _table_schema(preprocessor: dict[str, Any]) -> Schema:
    """Leaves types to the preprocessing: as `double`, MLflow would refuse a column of integers."""
    layout, targets = preprocessor["layout"], preprocessor["targets"]
    inputs = [name for name in layout if name not in targets]
    # MLflow cuts surplus unnamed columns off the end, which is right only if the target is there.
    if not preprocessor["named"] and inputs == layout[: len(inputs)]:
        return Schema([ColSpec(AnyType()) for _ in inputs])
    return Schema([ColSpec(AnyType(), column["name"]) for column in preprocessor["columns"]])


def _output_schema(task: str, names: list[Any]) -> Schema:
    types = dict.fromkeys(prediction_columns(task, names), "double")
    if task == "classification":
        types["prediction"] = _LABEL_TYPES[type(names[0])]
    return Schema([ColSpec(kind, name) for name, kind in types.items()])


def _zip_packages(file: Path) -> Path:
    """One file uploads faster than a hundred, and hides no installed Ensemblage when loaded."""
    root = Path(__file__).parents[2]
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in sorted(OUR_PACKAGES - {"ensemblage"}):
            for module in sorted((root / package).rglob("*.py")):
                archive.write(module, module.relative_to(root))
    return file


def _backbone_packages(description: dict[str, Any]) -> set[str]:
    backbones = description.get("backbones", {}).values()
    libraries = {about["library"] for about in backbones}
    needed = {
        "timm": "timm" in libraries,
        "transformers": "hf" in libraries,
        "tokenizers": any(about["takes_text"] for about in backbones),
        "peft": any(member.get("lora") for member in description["members"]),
    }
    return {package for package, is_needed in needed.items() if is_needed}


def _requirements(user_code: Path, description: dict[str, Any]) -> list[str]:
    """The versions in use, of what prediction needs and of what the user's models import."""
    wanted = set(_NEEDED) | _backbone_packages(description)
    if files := list(user_code.rglob("*.py")):
        providers = importlib.metadata.packages_distributions()
        for module in {name.partition(".")[0] for file in files for name in imports_of(file)}:
            wanted.update(name.lower() for name in providers.get(module, ()))
    versions = {name: version_of(name) for name in sorted(wanted - {"ensemblage"})}
    # A local build such as 2.14.1+cpu is on no index.
    return [f"{name}=={found.partition('+')[0]}" for name, found in versions.items() if found]
