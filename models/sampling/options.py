"""How to sample. The command line reads this file to print its help, so it does not import torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class SamplerOptions(BaseModel):
    model_config = ConfigDict(frozen=True)

    passes: int = Field(
        default=32, ge=2, le=4096, description="dropout passes for each image; for one, use --no-dropout"
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="fixes the dropout masks")
    add_dropout: str | None = Field(default=None, description="head:RATE adds dropout before the classifier")
    no_dropout: bool = Field(default=False, description="run one pass with dropout off")
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:INDEX")
    engine: Literal["auto", "openvino", "eager", "plain"] = Field(default="auto", description="auto takes the fastest")
    precision: Literal["auto", "float32"] = Field(
        default="auto", description="auto takes bfloat16 on a CPU that has it, and float16 on a GPU"
    )
    threads: int | None = Field(
        default=None, ge=1, le=1024, description="CPU threads (default: the container's CPU quota)"
    )

    @model_validator(mode="after")
    def _one_dropout_choice(self) -> Self:
        if self.add_dropout and self.no_dropout:
            raise ValueError("choose one of --add-dropout and --no-dropout")
        return self
