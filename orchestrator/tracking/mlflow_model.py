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

from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR, MODEL_FILE
from analysis.sources.logged_models import served_analysis
from members import references
from orchestrator.machine import version_of
from orchestrator.tracking.signature import input_example, signature_of

_NEEDED = (
    *("mlflow", "numpy", "pandas", "pillow", "pyarrow", "pydantic", "safetensors", "scipy"),
    *("chardet", "openpyxl", "torch"),
)


def save_mlflow_model(run_folder: Path, destination: Path) -> None:
    """Writes a pyfunc model that holds no pickle, and runs where Ensemblage is not installed."""
    description = json.loads((run_folder / MODEL_DIR / MODEL_FILE).read_bytes())
    signature = signature_of(description)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        run = Path(scratch, "run")
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(
            run_folder / MODEL_DIR, run / MODEL_DIR, ignore=ignored, copy_function=shutil.copyfile
        )
        if (run_folder / ANALYSIS_FILE).exists():
            analysis = json.loads((run_folder / ANALYSIS_FILE).read_bytes())
            (run / ANALYSIS_FILE).write_text(served_analysis(analysis))
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(Path(__file__).with_name("served_ensemble.py")),
            artifacts={"run": str(run)},
            code_paths=[str(_zip_packages(Path(scratch, "ensemblage.zip")))],
            signature=signature,
            input_example=input_example(description["preprocessor"]),
            pip_requirements=_requirements(run / MODEL_DIR / "code", description),
        )


def _zip_packages(file: Path) -> Path:
    """One file uploads faster than a hundred, and hides no installed Ensemblage when loaded."""
    root = Path(__file__).parents[2]
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in sorted(references.OUR_PACKAGES - {"ensemblage"}):
            for module in sorted((root / package).rglob("*.py")):
                archive.write(module, module.relative_to(root))
    return file


def _optional_packages(description: dict[str, Any]) -> set[str]:
    backbones = description.get("backbones", {}).values()
    libraries = {about["library"] for about in backbones}
    kind, shape = description["preprocessor"]["kind"], description["data"]["input_shape"]
    takes_images = kind == "images" or len(shape) == 3
    if kind == "multimodal":
        takes_images = description["preprocessor"]["images"] is not None
    needed = {
        "timm": "timm" in libraries,
        "torchvision": takes_images or "torchvision" in libraries,
        "transformers": "hf" in libraries,
        "tokenizers": any(about["takes_text"] for about in backbones),
        "peft": any(member.get("lora") for member in description["members"]),
    }
    needed |= {member["model"]: True for member in description["members"] if "kind" in member}
    return {package for package, is_needed in needed.items() if is_needed}


def _requirements(user_code: Path, description: dict[str, Any]) -> list[str]:
    """The versions in use, of what prediction needs and of what the user's models import."""
    wanted = set(_NEEDED) | _optional_packages(description)
    modules = {name for file in user_code.rglob("*.py") for name in references.imports_of(file)}
    named = filter(None, (references.parse(member["model"]) for member in description["members"]))
    modules |= {reference.place for reference in named if reference.file is None}
    providers = importlib.metadata.packages_distributions() if modules else {}
    for module in modules:
        wanted.update(name.lower() for name in providers.get(module.partition(".")[0], ()))
    versions = {name: version_of(name) for name in sorted(wanted - {"ensemblage"})}
    # A local build such as 2.14.1+cpu is on no index.
    return [f"{name}=={found.partition('+')[0]}" for name, found in versions.items() if found]
