"""A trained ensemble on disk, and back in memory."""

import dataclasses
import json
import logging
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from members import references
from members.data.base import DataInfo, Inputs
from members.data.preprocessing import Preprocessor
from members.models.building import ModelBuilder, find_factory, torchvision_names, unsaved_tensors
from members.models.calling import run_module
from members.models.weights import unpack
from members.specs import MemberConfig, MemberSpec
from members.task import Task, make_task

FORMAT = 1


def weights_file(folder: Path, index: int) -> Path:
    return folder / f"member-{index}.safetensors"


def describe_model(
    folder: Path, specs: Sequence[MemberSpec], info: DataInfo, preprocessor: Preprocessor
) -> None:
    """Writes model.json beside the weights, with a copy of the user's model code."""
    stored = {model: _keep_code(folder, model) for model in {s.config.model for s in specs}}
    description = {
        "format": FORMAT,
        "data": dataclasses.asdict(info),
        "preprocessor": preprocessor.to_json(),
        "members": [
            {
                "name": s.name,
                "model": stored[s.config.model],
                "model_args": s.config.model_args,
                "seed": s.init_seed,
                "dtype": s.config.dtype,
            }
            for s in specs
        ],
    }
    atomic_write(folder / "model.json", json.dumps(description, indent=1).encode())


def _keep_code(folder: Path, model: str) -> str:
    """Copies the user's modules to code/, and returns the reference that finds them there."""
    place, _, name = model.rpartition(":")
    if not references.is_reference(model) or place == references.LOCAL:
        return model
    root = Path(place).resolve().parent if place.endswith(".py") else Path.cwd()
    files = [Path(str(module.__file__)) for module in references.user_modules()]
    # A folder of its own, since two models may come from files of the same name.
    kept = Path("code", references.folder_name(root))
    for file in files:
        if file.suffix == ".py" and file.is_relative_to(root):
            copy = folder / kept / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return f"{(kept / Path(place).name).as_posix()}:{name}" if place.endswith(".py") else model


@dataclasses.dataclass
class TrainedEnsemble:
    task: Task
    preprocessor: Preprocessor
    names: list[str]
    modules: list[nn.Module]

    @classmethod
    def load(
        cls, folder: Path, models: Iterable[Callable[..., Any]] = (), trust_code: bool = True
    ) -> "TrainedEnsemble":
        """Loads onto the CPU. `models` are factories that were defined in a notebook."""
        description = read_description(folder)
        for factory in models:
            references.register(factory)
        stored = dict.fromkeys(member["model"] for member in description["members"])
        if foreign := [model for model in stored if not _is_ours(model)]:
            _allow_code(folder, foreign, trust_code)
        builder = ModelBuilder(
            make_task(DataInfo(**description["data"])),
            {model: find_factory(_located(folder, model)) for model in stored},
        )
        members = description["members"]
        modules = [load_member(folder, index, each, builder) for index, each in enumerate(members)]
        if foreign:
            _warn_of_other_code(folder)
        preprocessor = Preprocessor.from_json(description["preprocessor"])
        return cls(builder.task, preprocessor, [member["name"] for member in members], modules)

    def outputs(self, inputs: Inputs) -> np.ndarray:
        return member_outputs(self.modules, inputs, self.task)


@torch.no_grad()
def member_outputs(modules: Sequence[nn.Module], inputs: Inputs, task: Task) -> np.ndarray:
    """[M, n, C] log-probabilities, or values in the targets' own units."""
    raw = torch.stack([run_module(module, inputs, task).float() for module in modules])
    return task.outputs_in_own_units(task.outputs(raw).cpu().numpy())


def load_member(
    folder: Path, index: int, member: dict[str, Any], builder: ModelBuilder
) -> nn.Module:
    """The module that an entry of model.json describes, in evaluation mode."""
    config = MemberConfig(
        member["model"], member["model_args"], dtype=member.get("dtype", "float32")
    )
    module, file = builder.build(config, member.get("seed", 0)), weights_file(folder, index)
    if "seed" not in member and (drawn := unsaved_tensors(module)):
        again = unsaved_tensors(builder.build(config, 1))
        if names := [name for name in drawn if not torch.equal(drawn[name], again[name])]:
            warnings.warn(
                f"{member['name']} draws {', '.join(names)} at random, and this run did not store "
                "how, so its predictions are not those that were analysed. Train it again.",
                stacklevel=2,
            )
    try:
        module.load_state_dict(unpack(file.read_bytes()))
    except (OSError, SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{file} does not load into {member['name']}: {cause}") from None
    return module.eval()


def _is_ours(model: str) -> bool:
    """Whether it is a built-in model or one of torchvision's."""
    place, _, name = model.rpartition(":")
    return name in torchvision_names() if place == "torchvision.models" else not place


def _allow_code(folder: Path, models: list[str], trust_code: bool) -> None:
    named = ", ".join(repr(model) for model in models)
    if not trust_code:
        raise InputError(
            f"Loading this run would run {named}, which is neither Ensemblage's nor torchvision's "
            "code. If you trust it, leave out --no-trust-code (trust_code=False)."
        )
    logging.getLogger("ensemblage").warning("Running code that this run names: %s.", named)
    for code in sorted(folder.resolve().glob("code/*")):
        references.search_stored_code(code)


def _located(folder: Path, model: str) -> str:
    return str(folder / model) if model.rpartition(":")[0].endswith(".py") else model


def _warn_of_other_code(folder: Path) -> None:
    """Python imports a module once, so one of the same name wins over the stored copy."""
    for stored in folder.glob("code/*/**/*.py"):
        parts = stored.relative_to(folder).with_suffix("").parts[2:]
        module = sys.modules.get(".".join(parts).removesuffix(".__init__"))
        used = Path(getattr(module, "__file__", None) or stored)
        is_users = module in references.user_modules() and used.is_file()
        if is_users and used.read_bytes() != stored.read_bytes():
            warnings.warn(
                f"{used} is in use, and differs from the copy that the run was trained with, "
                f"{stored}. Predictions may differ too.",
                stacklevel=2,
            )


def read_description(folder: Path) -> dict[str, Any]:
    file = folder / "model.json"
    try:
        description: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
        version = int(description["format"])
    except OSError:
        raise InputError(f"{folder} holds no trained model. Did the run finish?") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged.") from None
    if version > FORMAT:
        raise InputError(
            f"{file} has format {version}, from a newer Ensemblage. Upgrade to open it."
        )
    return description
