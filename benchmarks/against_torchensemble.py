"""Time per epoch beside TorchEnsemble, with the same model, data, batch, optimiser and cores."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchensemble
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.transforms import v2
from turns import Figures, in_turns, options, train

from members.data.loading import load_data
from members.models.builtin import BUILT_IN
from orchestrator.config.files import load_config

# TorchEnsemble's modes, and the processes that each may use.
MODES = {"fusion": {}, "voting": {}, "voting, n_jobs=2": {"n_jobs": 2}}


def cases(data: Path) -> dict[str, dict[str, Any]]:
    wine = {
        "data.source": str(data / "tabular/winequality-white.csv"),
        "data": {"target": "quality", "task": "regression"},
        "ensemble": {"model": "mlp", "model_args": {"hidden": [50]}},
        "train": {"epochs": 5, "batch_size": 32, "lr": 5e-3},
    }
    cifar = {
        "data": {"source": str(data / "cifar10"), "limit": 10240, "augment": ["crop", "flip"]},
        "data.validation": 0.036,  # 1,800 images: beside 10,240, the default's proportion.
        "ensemble": {"model": "lenet5", "size": 4},
        # TorchEnsemble's decay steps once an epoch, which over three is another schedule.
        "train": {"epochs": 3, "batch_size": 128, "lr": 2e-3, "schedule": "constant"},
    }
    return {
        "wine16": wine | {"ensemble.size": 16},
        "wine64": wine | {"ensemble.size": 64},
        "cifar10": cifar,
    }


class CroppedAndFlipped(Dataset):
    """Spares TorchEnsemble the decoding and normalising, which Ensemblage does at every step."""

    def __init__(self, examples: TensorDataset) -> None:
        self.examples = examples
        self.move = v2.Compose([v2.RandomCrop(32, padding=2), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = self.examples[index]
        return self.move(image), label


class Stopwatch(DataLoader):
    """As the validation loader, notes when each epoch ends."""

    def __iter__(self) -> Any:
        yield from super().__iter__()
        self.ends = [*getattr(self, "ends", []), time.perf_counter()]


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """TorchEnsemble prints from its child processes too."""
    shown = os.dup(1)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(shown, 1)
            os.close(shown)


def torchensemble_run(given: dict[str, Any], mode: str) -> Figures:
    config = load_config(given)
    data = load_data(config.data)
    info, regression = data.info, data.info.task == "regression"
    sets: dict[str, Any] = {}
    for name, split in data.splits.items():
        targets = split.targets
        if regression:
            targets = ((targets - info.target_mean) / info.target_scale).astype(np.float32)
        inputs = split.inputs(np.arange(len(split))).contiguous()
        sets[name] = TensorDataset(inputs, torch.from_numpy(targets))
    if config.data.augment:
        sets["train"] = CroppedAndFlipped(sets["train"])

    torch.manual_seed(config.seed)
    kind = mode.partition(",")[0].title() + ("Regressor" if regression else "Classifier")
    model = functools.partial(
        BUILT_IN[config.ensemble.model],
        info.input_shape,
        info.outputs,
        **config.ensemble.model_args,
    )
    ensemble = getattr(torchensemble, kind)(
        estimator=model, n_estimators=config.ensemble.size, cuda=False, **MODES[mode]
    )
    # It takes a class or one module to copy, and copies would all start from the same weights.
    ensemble._make_estimator = model
    ensemble.set_optimizer("Adam", lr=config.train.lr, weight_decay=config.objective.l2)
    if config.train.schedule == "cosine":
        ensemble.set_scheduler("CosineAnnealingLR", T_max=config.train.epochs)
    validation = Stopwatch(sets["validation"], 4 * config.train.batch_size)
    with silenced():
        ensemble.fit(
            DataLoader(sets["train"], config.train.batch_size, shuffle=True),
            epochs=config.train.epochs,
            log_interval=10**9,
            test_loader=validation,
            save_model=False,
        )
    score = ensemble.evaluate(DataLoader(sets["test"], len(sets["test"])))
    return {
        "epoch": float(np.diff(validation.ends).mean()),
        "quality": score * info.target_scale[0] ** 2 if regression else score / 100,
    }


def main() -> None:
    arguments = options(__doc__, *cases(Path()))
    for case in arguments.cases:
        config = cases(arguments.data.resolve())[case]
        contenders = {
            f"TorchEnsemble {m}": functools.partial(torchensemble_run, config, m) for m in MODES
        }
        ours = {"Ensemblage": functools.partial(train, config)}
        medians = in_turns(ours | contenders, arguments.rounds)
        quality = "accuracy" if case == "cifar10" else "MSE"
        for name, figures in medians.items():
            ratio = figures["epoch"] / medians["Ensemblage"]["epoch"]
            print(
                f"{case:8} {name:32} {figures['epoch']:7.3f} s an epoch  {ratio:5.1f}x  "
                f"test {quality} {figures['quality']:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
