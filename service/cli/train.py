"""`calibserve train`: train a dropout network, and write a model folder."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from ...models.errors import ModelError
from ...models.hardware import choose_device
from ...models.training.loop import train
from ...models.training.recipes import RECIPES


def run(args: Namespace) -> None:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    recipe = replace(RECIPES[args.recipe], **given("epochs", "batch_size", "learning_rate"))
    if not recipe.learning_rate > 0:
        raise ModelError("--learning-rate must be above 0")
    train(
        args.source,
        args.output,
        architecture=args.architecture,
        arguments=given("dropout", "layers"),
        input_size=args.input_size,
        recipe=recipe,
        seed=args.seed,
        device=choose_device(args.device),
    )
    print(f"Wrote {args.output}. Serve it with: calibserve serve --model {args.output}")
