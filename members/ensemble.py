"""A trained ensemble on disk, and back in memory.

Files:
    model.json: `format` is 2, 3 with trees, or 4 for the task `multilabel`. `members` has each
        one's `name`, `model` and `model_args`, and the `seed` and default `dtype` that it was built
        under. `data` has `task`, `input_shape`, the `names` of the classes, targets or labels,
        `target_mean`, `target_scale`, and the `embedded` features. `loss` is `gaussian` or `auto`.
        `preprocessor` turns raw inputs into tensors.
    member-N.safetensors: The Nth network's plain `state_dict`, which also loads without Ensemblage.
        A classifier outputs logits, and a regression member
        `(target - target_mean) / target_scale`.
    trees-HASH.txt, trees-HASH.cbm: Trees in their library's format. Their entries in `model.json`
        have a `kind` and `files`, and all members then have a `weight`.
    input_range.json: For tables and arrays, what the encoded training inputs spanned: the positions
        of the `numbers` (null for all) with their `low` and `high`, and the start and end of each
        block of `categories` in which all zeros mean an unknown one.
    data_summary.json: Histograms and made-up rows, for drift and reasons. It holds no real row.
    backbones/KEY/: A backbone's frozen `model.safetensors`, and its `tokenizer.json`. `model.json`
        then has `backbones`, each one's architecture, and `inputs`, what members take from it. A
        member's entry names its `inputs`, `finetune` and `lora`, and its file holds only what it
        trained.
    code/: Copies of your own model files, which loading runs. A module that is already importable
        under the same name takes the place of its copy, with a warning if they differ.
"""

import dataclasses
import json
import shutil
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
from analysis.io.redaction import redact_values
from analysis.io.run_folder import MODEL_FILE
from analysis.io.table import Table
from members import references
from members.backbones.finetuned import FinetunedMember
from members.backbones.lora import one_batch
from members.backbones.preprocessing import BackbonePreprocessor
from members.data.base import DataInfo, Inputs
from members.data.batches import split_inputs
from members.data.preprocessing import Preprocessor
from members.models.building import ModelBuilder, find_factory, unsaved_tensors
from members.models.calling import run_module
from members.models.weights import unpack
from members.specs import LoraConfig, MemberConfig, MemberSpec
from members.stored_code import allow_code, is_trusted, store_code, warn_of_other_code
from members.task import Task, make_task
from members.trees.imported import IMPORTED, ImportedMember
from members.trees.member import TREES, TreeMember

FORMAT = 4
# A model has the lowest format that holds it, so that earlier versions open what they can.
_FORMAT_OF_TREES = 3
_OTHER_KINDS: dict[str, Callable[[Path, dict[str, Any], DataInfo], nn.Module]] = {
    TREES: TreeMember.load,
    IMPORTED: ImportedMember.load,
}
"""How to load a member that is no network, by its `kind`. Its entry lists its `files`."""
# What a backbone holds for each example is far more than the example itself.
_FINETUNED_BATCH = 64


def weights_file(folder: Path, index: int) -> Path:
    """`index` counts the networks alone."""
    return folder / f"member-{index}.safetensors"


def networks_of(description: dict[str, Any]) -> list[dict[str, Any]]:
    """Their entries, in the order of their files."""
    return [entry for entry in description["members"] if "kind" not in entry]


def describe_model(
    folder: Path,
    specs: Sequence[MemberSpec],
    info: DataInfo,
    preprocessor: Preprocessor,
    loss: str,
    others: Iterable[Path] = (),
) -> None:
    """Writes model.json beside the weights, with the backbones and a copy of the user's code.

    A backbone that one of the `others` models holds is linked to, and takes no further space.
    """
    stored = {model: store_code(folder, model) for model in {s.config.model for s in specs}}
    description: dict[str, Any] = {
        "format": make_task(info, loss).model_format,
        "loss": loss,
        "data": dataclasses.asdict(info),
        "preprocessor": preprocessor.to_json(),
        "members": [
            {
                "name": s.name,
                "model": stored[s.config.model],
                "model_args": redact_values(s.config.model_args),
                "seed": s.init_seed,
                "dtype": s.config.dtype,
            }
            | _backbone_entry(s.config)
            for s in specs
        ],
    }
    if isinstance(preprocessor, BackbonePreprocessor):
        description |= preprocessor.save(folder, [spec.config for spec in specs], others)
        for about in _factories(description):
            about["name"] = store_code(folder, about["name"])
    atomic_write(folder / MODEL_FILE, json.dumps(description, indent=1).encode())


def add_members(
    folder: Path,
    entries: list[dict[str, Any]],
    source: Path,
    order: list[tuple[int, int]],
    weights: Sequence[float],
) -> None:
    """Adds members whose files are in `source` to a model of networks, and weighs them all.

    `order` has (0, position) for a network, and (1, position) for one of the `entries`.
    """
    description = read_description(folder)
    for name in {name for entry in entries for name in entry["files"]}:
        atomic_write(folder / name, (source / name).read_bytes())
    both = networks_of(description), entries
    pairs = zip(order, weights, strict=True)
    members = [both[side][place] | {"weight": weight} for (side, place), weight in pairs]
    description |= {"format": max(description["format"], _FORMAT_OF_TREES), "members": members}
    atomic_write(folder / MODEL_FILE, json.dumps(description, indent=1).encode())


def model_inputs(folder: Path) -> list[Any]:
    """What stored models must have in common for their members to form one ensemble."""
    description = read_description(folder)
    frozen = {key: about["frozen"] for key, about in description.get("backbones", {}).items()}
    # Through their classes, which fill in the keys that an earlier version did not write.
    preprocessor = Preprocessor.from_json(description["preprocessor"]).to_json()
    return [frozen, DataInfo(**description["data"]), preprocessor, description.get("inputs")]


def join_models(models: dict[str, Path], order: list[tuple[int, int]], folder: Path) -> None:
    """Writes one model of the (model, member) pairs in `order`, named MODEL/MEMBER."""
    names, sources = list(models), list(models.values())
    descriptions, members = list(map(read_description, sources)), []
    shutil.copytree(sources[0], folder, ignore=shutil.ignore_patterns("member-*.safetensors"))
    for code in (source / "code" for source in sources if (source / "code").is_dir()):
        shutil.copytree(code, folder / "code", dirs_exist_ok=True)  # Named by their content.
    networks = 0
    for model, member in order:
        entry = descriptions[model]["members"][member]
        if "kind" in entry:
            for name in entry["files"]:  # Named by their content too.
                shutil.copyfile(sources[model] / name, folder / name)
        else:
            own = weights_file(sources[model], networks_of(descriptions[model]).index(entry))
            shutil.copyfile(own, weights_file(folder, networks))
            networks += 1
        members.append(entry | {"name": f"{names[model]}/{entry['name']}"})
    description = descriptions[0] | {"members": members}
    description["format"] = max(each["format"] for each in descriptions)
    atomic_write(folder / MODEL_FILE, json.dumps(description, indent=1).encode())


def _backbone_entry(config: MemberConfig) -> dict[str, Any]:
    if config.inputs is None:
        return {}
    lora = config.lora and dataclasses.asdict(config.lora)
    return {"inputs": config.inputs, "finetune": config.finetune, "lora": lora}


def _factories(description: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries of the backbones that the user's own code builds."""
    return [b for b in description.get("backbones", {}).values() if b["library"] == "factory"]


@dataclasses.dataclass
class TrainedEnsemble:
    task: Task
    preprocessor: Preprocessor
    names: list[str]
    modules: list[nn.Module]
    weights: list[float | None]
    """Each member's in the default predictor, where training fitted one."""

    @classmethod
    def load(
        cls, folder: Path, models: Iterable[Callable[..., Any]] = (), trust_code: bool = True
    ) -> "TrainedEnsemble":
        """Loads onto the CPU. `models` are factories that were defined in a notebook."""
        description = read_description(folder)
        for factory in models:
            references.register(factory)
        stored = dict.fromkeys(member["model"] for member in networks_of(description))
        foreign = [model for model in stored if not is_trusted(model)]
        if foreign := foreign + [about["name"] for about in _factories(description)]:
            allow_code(folder, foreign, trust_code)
        for about in _factories(description):
            about["name"] = references.relocated(about["name"], folder.joinpath)
        backbones = (
            BackbonePreprocessor.load(folder, description) if "inputs" in description else None
        )
        builder = ModelBuilder(
            make_task(DataInfo(**description["data"]), description.get("loss", "auto")),
            {model: find_factory(references.relocated(model, folder.joinpath)) for model in stored},
            backbones=backbones,
        )
        members, networks, modules = description["members"], networks_of(description), []
        for entry in members:
            if "kind" in entry:
                modules.append(_OTHER_KINDS[entry["kind"]](folder, entry, builder.task.info))
            else:
                modules.append(load_member(folder, networks.index(entry), entry, builder))
        if foreign:
            warn_of_other_code(folder)
        preprocessor = backbones or Preprocessor.from_json(description["preprocessor"])
        names, weights = [e["name"] for e in members], [e.get("weight") for e in members]
        return cls(builder.task, preprocessor, names, modules, weights)

    @property
    def needs_table(self) -> bool:
        """Whether a member takes the table's columns as they come, and not the encoded inputs."""
        return any(isinstance(module, ImportedMember) for module in self.modules)


@torch.no_grad()
def member_outputs(
    modules: Sequence[nn.Module], inputs: Inputs, task: Task, table: Table | None = None
) -> np.ndarray:
    """[M, n, C] log-probabilities, logits of labels, or values in the targets' own units.

    `table` holds the rows that were encoded as `inputs`, for the members that need them.
    """

    def run(module: nn.Module, batch: Inputs) -> torch.Tensor:
        if isinstance(module, ImportedMember):
            return module(table).float().to(getattr(batch, "device", "cpu"))
        return run_module(module, batch, task).float()

    batches = [inputs]
    if any(isinstance(module, FinetunedMember) for module in modules):
        batches = split_inputs(inputs, _FINETUNED_BATCH)
    parts = []
    for batch in batches:
        with one_batch():
            parts.append(torch.stack([run(each, batch) for each in modules]))
    raw = torch.cat(parts, dim=1)
    return task.outputs_in_own_units(task.outputs(raw).cpu().numpy())


def load_member(
    folder: Path, index: int, member: dict[str, Any], builder: ModelBuilder
) -> nn.Module:
    """The module that an entry of model.json describes, in evaluation mode."""
    config = MemberConfig(
        member["model"], member["model_args"], dtype=member.get("dtype", "float32")
    )
    if "inputs" in member:
        lora = member["lora"]
        lora = lora and LoraConfig(
            lora["rank"], lora["blocks"], lora["targets"] and tuple(lora["targets"])
        )
        config = dataclasses.replace(
            config, inputs=member["inputs"], finetune=member["finetune"], lora=lora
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


def read_description(folder: Path) -> dict[str, Any]:
    file = folder / MODEL_FILE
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
