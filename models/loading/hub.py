"""Models in the Hugging Face hub's layout, by name or in a folder. Their config.json says which library made them."""

import json
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .from_timm import load_timm
from .from_transformers import load_transformers
from .pretrained import Pretrained
from .weight_files import refuse_exported_model

CONFIG_NAME = "config.json"


def load_pretrained(source: str | Path) -> Pretrained:
    """`source` is a name on the hub, or a folder."""
    try:
        config = _read_config(source)
        if "architecture" in config:
            return load_timm(source, config)
        if "model_type" in config:
            return load_transformers(source)
    except ModelError:
        raise
    except Exception as error:  # The hub's client and both libraries raise many kinds of exception.
        reason = str(error).strip().partition("\n")[0][:300]
        if isinstance(source, str):
            raise ModelError(f"there is no folder {source}, and it does not load from the hub: {reason}") from error
        for file in sorted(source.iterdir()):
            refuse_exported_model(file)
        raise ModelError(f"cannot load the model in {source}: {reason}") from error
    raise ModelError(f"the {CONFIG_NAME} of {source} is from neither timm nor transformers; write a model.toml")


def _read_config(source: str | Path) -> Any:
    from huggingface_hub import hf_hub_download

    path = source / CONFIG_NAME if isinstance(source, Path) else Path(hf_hub_download(source, CONFIG_NAME))
    return json.loads(path.read_bytes())
