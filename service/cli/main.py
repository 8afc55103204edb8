"""The command line's grammar. A command's code is imported only when it runs, so `--help` never waits for torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from ..settings import PredictSettings, SamplerSettings, Settings

_METHODS = ("auto", "ts", "sp-1", "sp-u", "sp-ts", "spline")
_ARCHITECTURES = ("small", "resnet152", "seresnet152", "densenet161", "xception", "inception_resnet_v2")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)

    from ...calibrators.cores import use_cores
    from ...calibrators.errors import describe_problems
    from ...models.hardware import usable_threads
    from ..errors import USER_ERRORS

    try:
        if kind := getattr(args, "settings", None):
            args.settings = kind(**{name: value for name, value in vars(args).items() if name in kind.model_fields})
    except ValidationError as error:
        return _fail(describe_problems(error.errors(), lambda name: f"{_flag(name)} (CALIBSERVE_{name.upper()})"))

    use_cores(getattr(getattr(args, "settings", None), "threads", None) or usable_threads())
    try:
        import_module(f".{args.command}", __package__).run(args)
    except USER_ERRORS as error:
        return _fail(str(error))
    except BrokenPipeError:  # The reader has seen enough, as `head` does. Nothing more may be flushed to it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="calibserve", description="Tells you how far to trust an image classifier.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    _add_settings(command("serve", "run the HTTP service"), Settings)

    predict = command("predict", "classify images with no server")
    predict.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="image files, or folders of them")
    predict.add_argument("--approach", type=int, choices=(1, 2, 3), help="(default: 3)")
    predict.add_argument("--top-k", type=_positive, default=5, help="classes to list (default: 5)")
    formats = predict.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the service's answer, with each file's name")
    formats.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each image")
    _add_settings(predict, PredictSettings)

    collect = command("collect", "run the model on a set of images, and save what `fit` and `evaluate` need")
    _add_image_set(collect)
    collect.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.npz")
    collect.add_argument("--unlabelled", action="store_true", help="ignore the classes, as for foreign images")

    fit = command("fit", "fit a calibration to validation logits or to a folder of images")
    _add_validation_set(fit)
    _add_settings(fit, PredictSettings, without=("store", "name", "calibration", "ood_percentile"))
    fit.add_argument("--method", choices=_METHODS, default="auto", help="(default: auto)")
    fit.add_argument("--per-class", action="store_true", help="also fit terms for each class, which can change labels")
    fit.add_argument("--approaches", metavar="1,2,3", help="(default: all that the data allow)")
    fit.add_argument("-o", "--output", type=Path, metavar="FILE.json", help="save the calibration")

    evaluate = command("evaluate", "compare every method and approach over seeded splits")
    _add_validation_set(evaluate)
    _add_settings(evaluate, PredictSettings, without=("store", "name", "calibration"))
    evaluate.add_argument(
        "--ood", action="append", default=[], metavar="NAME=PATH", help="foreign images or their logits; may repeat"
    )
    evaluate.add_argument("--method", action="append", choices=_METHODS, help="may repeat (default: all)")
    evaluate.add_argument("--splits", type=_positive, default=20, help="(default: 20)")
    evaluate.add_argument("--report", type=Path, metavar="FILE.html", help="write a self-contained report")

    quantize = command("quantize", "make an int8 model, with its own calibration")
    _add_image_set(quantize)
    quantize.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL_FOLDER")
    quantize.add_argument("--json", action="store_true", help="print JSON in place of a table")

    train = command("train", "train a dropout network; run it again to resume")
    train.add_argument("source", metavar="IMAGE_FOLDER", help="one folder a class, or torchvision/cifar100")
    train.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL_FOLDER")
    train.add_argument("--architecture", choices=_ARCHITECTURES, default="small", help="(default: small)")
    train.add_argument("--dropout", type=float, metavar="RATE", help="(default: the architecture's)")
    train.add_argument("--layers", type=_positive, nargs=4, metavar="N", help="blocks a stage of a ResNet or DenseNet")
    train.add_argument("--input-size", type=_positive, default=32, help="(default: 32)")
    train.add_argument("--recipe", choices=("default", "paper"), default="default")
    train.add_argument("--epochs", type=_positive, help="(default: the recipe's)")
    train.add_argument("--batch-size", type=_positive, help="(default: the recipe's)")
    train.add_argument("--learning-rate", type=float, help="(default: the recipe's)")
    train.add_argument("--seed", type=int, default=0)
    train.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:INDEX")
    return parser


def _add_settings(parser: argparse.ArgumentParser, kind: type[SamplerSettings], without: Sequence[str] = ()) -> None:
    """Give each setting a flag. pydantic-settings can do this too, but it would also give flags to the secrets."""
    parser.set_defaults(settings=kind)
    group = parser.add_argument_group("settings", "Each is also a variable: --no-dropout is CALIBSERVE_NO_DROPOUT.")
    for name, field in kind.model_fields.items():
        if field.description is None or name in without:
            continue
        add = partial(group.add_argument, _flag(name), default=argparse.SUPPRESS)
        if field.annotation is bool:
            add(action="store_true", help=field.description)
            continue
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
        default = f" (default: {field.default})" if field.default or field.default == 0 else ""
        add(action=_OneModel if name == "model" else "store", choices=choices, help=field.description + default)


class _OneModel(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, _: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error("--model is given twice; one process runs one model, so start a process for each")
        setattr(namespace, self.dest, value)


def _add_image_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        metavar="IMAGES",
        help="a folder of class folders, or a CSV of paths and labels",
    )
    _add_settings(parser, SamplerSettings)


def _add_validation_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="DATA",
        help="logits and labels (.npz, safetensors, JSON, CSV, .npy or .pt), or a folder of class folders",
    )
    parser.add_argument("--labels", type=Path, metavar="FILE", help="the labels, if DATA holds only logits")
    parser.add_argument("--class-names", type=Path, metavar="FILE", help="the classes in order, one name a line")
    parser.add_argument("--layout", choices=("NLC", "LNC", "NCL"), help="axis order: N rows, L passes, C classes")
    parser.add_argument("--shift", action="store_true", help="also learn the shift of the paper's section 3.4.2")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _fail(message: str) -> int:
    print(f"calibserve: error: {message}", file=sys.stderr)
    return 1
