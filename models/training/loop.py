"""Train a dropout network with plain cross-entropy, and write a model folder that can be served."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from ..architectures import ARCHITECTURES
from ..errors import ModelError
from ..hardware import has_fast_bfloat16
from ..images.preprocessing import Normalise
from ..loading.card import CARD_NAME, Card
from ..loading.saving import LABELS_NAME, WEIGHTS_NAME, write_folder
from .datasets import TrainingSet, load_training_set
from .recipes import TrainingRecipe

CHECKPOINT_NAME = "checkpoint.pt"


def train(
    source: str,
    folder: Path,
    *,
    architecture: str,
    arguments: dict[str, Any],
    input_size: int,
    recipe: TrainingRecipe,
    seed: int,
    device: torch.device,
) -> None:
    """Save a checkpoint after every epoch. If the same run left one in `folder`, resume from it."""
    if (folder / CARD_NAME).exists():
        raise ModelError(f"{folder} already holds a model; choose another folder")
    data = load_training_set(source, input_size)
    card = Card(
        architecture=f"{ARCHITECTURES[architecture].__module__}:{architecture}",
        arguments={**arguments, "classes": len(data.classes)},
        weights=WEIGHTS_NAME,
        labels=LABELS_NAME,
        input_size=input_size,
        mean=data.preprocessing.mean,
        std=data.preprocessing.std,
    )
    torch.manual_seed(seed)
    try:
        network: nn.Module = ARCHITECTURES[architecture](**card.arguments)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot build {architecture} with {card.arguments}: {error}") from None
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.SGD(network.parameters(), 0, recipe.momentum, weight_decay=recipe.weight_decay, fused=True)

    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / CHECKPOINT_NAME
    run = {**card.model_dump(exclude_defaults=True), **asdict(recipe), "seed": seed, "class names": data.classes}
    done = _resume(checkpoint, run, network, optimiser) if checkpoint.exists() else 0
    steps = max(1, len(data.targets) // recipe.batch_size)
    with tqdm(desc="training", initial=done * steps, total=recipe.epochs * steps, unit="step", disable=None) as bar:
        for epoch in range(done, recipe.epochs):
            torch.manual_seed(seed * 100_003 + epoch)  # A resumed run then gets the same random numbers.
            loss = _train_epoch(network, optimiser, data, recipe, epoch, steps, bar)
            if not math.isfinite(loss):
                raise ModelError(f"training diverged in epoch {epoch + 1}; lower --learning-rate")
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
            torch.save({"run": run, "epochs": epoch + 1, **state}, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
            bar.write(f"epoch {epoch + 1}/{recipe.epochs}: loss {loss:.4f}")

    write_folder(folder, card, network, data.classes)
    checkpoint.unlink()


def _resume(checkpoint: Path, run: dict[str, Any], network: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if changed := [name for name in run if saved["run"].get(name) != run[name]]:
        raise ModelError(f"{checkpoint} is from a run with other {', '.join(changed)}; repeat that run, or delete it")
    network.load_state_dict(saved["network"])
    optimiser.load_state_dict(saved["optimiser"])
    return int(saved["epochs"])


def _train_epoch(
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    data: TrainingSet,
    recipe: TrainingRecipe,
    epoch: int,
    steps: int,
    bar: "tqdm[Any]",
) -> float:
    device = next(network.parameters()).device
    normalise = Normalise(data.preprocessing).to(device)
    total = torch.zeros((), device=device)
    for step, rows in enumerate(torch.randperm(len(data.targets)).tensor_split(steps)):
        optimiser.param_groups[0]["lr"] = recipe.learning_rate_at(epoch + (step + 0.5) / steps)
        images = recipe.augment(normalise(data.pixels.index_select(0, rows).to(device, non_blocking=True)))
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            loss = F.cross_entropy(network(images), data.targets[rows].to(device, non_blocking=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.detach()
        bar.update()
    return total.item() / steps
