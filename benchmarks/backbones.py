"""Ensembles on a pretrained backbone: what they cost, and how the ways of training them compare.

text, images: a whole run of 8 heads with an empty cache, against one plain pass of the backbone.
lora: a step of 8 LoRA members, against 8 separate peft models with the same adapters.
compare: heads and LoRA members, independent and joint, on 10 training examples of each class.
"""

import copy
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peft
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from turns import options, paired_ratio

import ensemblage
from orchestrator.config.files import load_config
from orchestrator.machine import keep_freed_memory
from orchestrator.training.defaults import load_for
from orchestrator.training.spec import make_spec
from orchestrator.training.worker import Worker
from orchestrator.training.worker_group import Call, LocalWorkerGroup

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "resnet18.a1_in1k"
TEXT = {"data.text": "text", "data.target": "category", "ensemble.backbone": f"hf:{MINILM}"}
LORA = {"ensemble.finetune": "lora", "ensemble.lora_blocks": 2}
USUAL = {"ensemble.size": 8, "cluster.device": "cpu", "tracking.uri": "none"}
# The plain pass is timed on two samples, each of one example in so many: before the run and after.
SAMPLED = 16


def timed(work: Callable[[], object]) -> np.ndarray:
    """CPU seconds and wall seconds."""
    began = time.process_time(), time.perf_counter()
    work()
    return np.subtract((time.process_time(), time.perf_counter()), began)


def run(config: dict[str, Any], data: Any = None) -> tuple[np.ndarray, dict[str, float], int]:
    """The seconds of a run with an empty feature cache, its test metrics and its model's bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        config, results = USUAL | config | {"data.cache": scratch}, []
        out = Path(scratch, "run")
        seconds = timed(
            lambda: results.append(ensemblage.train(config, data=data, out=out, quiet=True))
        )
        size = sum(file.stat().st_size for file in (out / "model").rglob("*") if file.is_file())
        return seconds, results[0].analysis.to_dict()["metrics"]["ensemble"], size


@torch.no_grad()
def against_one_pass(
    config: dict[str, Any], examples: list[Any], one_pass: Callable[[list[Any]], None]
) -> None:
    one_pass(examples[:2])
    plain = timed(lambda: one_pass(examples[::SAMPLED]))
    with torch.enable_grad():
        seconds, metrics, _ = run(config)
    plain += timed(lambda: one_pass(examples[SAMPLED // 2 :: SAMPLED]))
    plain *= SAMPLED / 2
    print(f"accuracy {metrics['accuracy']:.4f}")
    for clock, own, other in zip(("CPU", "wall"), seconds, plain, strict=True):
        print(f"{clock}: run {own:.0f} s, one pass {other:.0f} s, ratio {own / other:.2f}")


def text(data: Path, _: int) -> None:
    folder = data / "text" / "banking77"
    texts = [t for name in ("train", "test") for t in pd.read_csv(folder / f"{name}.csv").text]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM)
    ids = sorted(tokenizer(texts)["input_ids"], key=len)
    # Sampled by whole batches, which are then padded no more than in a full pass.
    batches = [ids[start : start + 32] for start in range(0, len(ids), 32)]

    def one_pass(some: list[Any]) -> None:
        for batch in some:
            model(**tokenizer.pad({"input_ids": batch}, return_tensors="pt"))

    against_one_pass(TEXT | {"data.source": folder}, batches, one_pass)


def images(data: Path, _: int) -> None:
    folder = data / "cifar100-subset"
    files = [cell["bytes"] for cell in pd.read_parquet(folder).img]
    model = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    model = model.to(memory_format=torch.channels_last)

    def one_pass(some: list[Any]) -> None:
        for start in range(0, len(some), 16):
            opened = [
                Image.open(io.BytesIO(file)).resize((128, 128)) for file in some[start : start + 16]
            ]
            model(torch.from_numpy(np.stack(opened)).permute(0, 3, 1, 2) / 255)

    config = {"data.source": folder, "data.target": "fine_label", "data.image_size": 128}
    against_one_pass(config | {"ensemble.backbone": f"timm:{RESNET}"}, files, one_pass)


def lora(data: Path, rounds: int) -> None:
    config = load_config(USUAL | TEXT | LORA | {"data.source": data / "text" / "banking77"})
    spec, _ = make_spec(config, load_for(config))
    workers, train = LocalWorkerGroup(spec, torch.device("cpu")), spec.splits["train"]
    (backbone,) = spec.builder.backbones.backbones.values()
    member = spec.builder.build(spec.members[0].config, 0)
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=member.shared.targets)
    separate = []
    for _ in range(8):
        model = peft.get_peft_model(transformers.AutoModel.from_pretrained(MINILM), settings).eval()
        head = copy.deepcopy(member.head)
        trained = [p for p in (*model.parameters(), *head.parameters()) if p.requires_grad]
        separate.append((model, head, torch.optim.AdamW(trained, fused=True)))

    def padded(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        mask = tokens > 0
        hidden = model(input_ids=(tokens - 1).clamp(min=0), attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def peft_step(step: int, features: Callable[..., torch.Tensor]) -> None:
        rows = spec.sampler.rows(step)
        tokens, targets = train.inputs(rows), torch.from_numpy(train.targets[rows])
        for model, head, optimizer in separate:
            found = features(model, tokens)
            F.cross_entropy(head(F.layer_norm(found, found.shape[1:])), targets).backward()
            optimizer.step()
            optimizer.zero_grad()

    contenders = {
        "ensemblage": lambda step: workers.execute(Call(Worker.train, step, step + 1)),
        "peft": lambda step: peft_step(step, padded),
        "peft, texts grouped by length as ours are": lambda step: peft_step(
            step, backbone.features
        ),
    }
    seconds: dict[str, list[np.ndarray]] = {name: [] for name in contenders}
    for step in range(1 + 2 * rounds):
        for name in np.random.default_rng(step).permutation(list(contenders)):
            seconds[name].append(timed(lambda: contenders[name](step)))  # noqa: B023
    own, *others = (np.array(each[1:]) for each in seconds.values())
    print(f"ensemblage: {np.median(own[:, 0]):.2f} CPU seconds a step")
    for name, other in zip(list(contenders)[1:], others, strict=True):
        cpu, wall = (paired_ratio(other[:, k], own[:, k]) for k in (0, 1))
        print(f"{name}: {cpu:.2f} times as long by CPU time, {wall:.2f} by wall time")

    frames = {
        "train": pd.read_csv(data / "text" / "banking77" / "train.csv").groupby("category").head(1)
    }
    tiny = {"data.validation": 0, "data.test": 0, "data.limit": 77, "train.epochs": 1}
    size = run(TEXT | LORA | tiny, frames)[2]
    frozen = sum(p.nbytes for p in backbone.network().parameters())
    print(f"model folder: {size / 1e6:.1f} MB, {size / frozen:.2f} times the backbone")


def compare(data: Path, _: int) -> None:
    frames = {
        name: pd.read_csv(data / "text" / "banking77" / f"{name}.csv")
        .groupby("category")
        .sample(count, random_state=0)
        for name, count in (("train", 10), ("test", 13))
    }
    adapters = LORA | {"train.epochs": 5}
    for name, size, diversity, more in [
        ("head", 1, 0, {}),
        ("head", 8, 0, {}),
        ("head", 8, 0.5, {}),
        ("lora", 1, 0, adapters),
        ("lora", 4, 0, adapters),
        ("lora", 4, 0.5, adapters),
    ]:
        config = TEXT | more | {"ensemble.size": size, "objective.diversity": diversity}
        seconds, metrics, _ = run(config | {"data.validation": 0}, frames)
        print(
            f"{size} {name}, diversity {diversity}: accuracy {metrics['accuracy']:.4f}, "
            f"NLL {metrics['nll']:.3f}, {seconds[0]:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    arguments = options(__doc__, "text", "images", "lora", "compare")
    torch.set_num_threads(1)
    keep_freed_memory()
    # Start-up, such as the imports of the report, is not what is measured.
    run(
        {
            "data.source": "digits",
            "ensemble.model": "mlp",
            "train.epochs": 1,
            "train.baselines": False,
        }
    )
    for case in arguments.cases:
        print(f"{case}:", flush=True)
        globals()[case](arguments.data, arguments.rounds)
