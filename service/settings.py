"""Every setting, once: each field is a command-line flag and a `CALIBSERVE_*` variable."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


class SamplerSettings(BaseSettings):
    """What decides an image's logits."""

    model_config = SettingsConfigDict(env_prefix="CALIBSERVE_", env_ignore_empty=True, frozen=True)

    model: str | None = Field(
        None, description="a folder with a model.toml, timm/NAME, or none (default: the bundled CIFAR-100 model)"
    )
    passes: int = Field(32, ge=2, le=4096, description="dropout passes an image; for one, use --no-dropout")
    seed: int = Field(0, ge=0, lt=2**32, description="fixes the dropout masks")
    add_dropout: str | None = Field(None, description="head:RATE adds dropout before the classifier")
    no_dropout: bool = Field(False, description="run one pass with dropout off")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:INDEX")
    engine: Literal["auto", "eager", "onnxruntime", "plain"] = Field("auto", description="auto takes the fastest")
    precision: Literal["auto", "float32"] = Field(
        "auto", description="auto takes float16 on a GPU where it is accurate"
    )
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads (default: the container's CPU quota)")

    @model_validator(mode="after")
    def _one_dropout_choice(self) -> Self:
        if self.add_dropout and self.no_dropout:
            raise ValueError("choose one of --add-dropout and --no-dropout")
        return self


class PredictSettings(SamplerSettings):
    """What decides an image's answer."""

    store: str = Field("sqlite:///calibserve.db", description="sqlite:///FILE or postgresql://...")
    calibration: Path | None = Field(None, description="a file from `calibserve fit` to use")
    ood_percentile: float = Field(0.95, gt=0, lt=1, description="flag images whose entropy percentile is above this")


class Settings(PredictSettings):
    """The server's settings."""

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    max_images: int = Field(256, ge=1, description="most images in one request")
    max_body_bytes: int = Field(128 * 2**20, ge=1, description="largest body of a prediction request")
    max_upload_bytes: int = Field(4 * 2**30, ge=1, description="largest validation file, packed or unpacked")
    queue_seconds: float = Field(10, gt=0, description="answer 503 to a request that would wait longer for the sampler")
    drain_delay: float = Field(0, ge=0, description="seconds to go on serving after SIGTERM, with readiness off")
    drain_seconds: int = Field(25, ge=1, description="seconds that accepted requests then have to finish")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="info logs each request")
    admin_token_file: Path | None = Field(None, description="a file that holds the admin token")
    # Never a flag, since every user of a machine can read a command line.
    admin_token: SecretStr | None = None
