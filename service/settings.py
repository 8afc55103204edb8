"""Every setting, once: each field is a command-line flag and a `CALIBSERVE_*` variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from ..models.sampling.options import SamplerOptions


class SamplerSettings(BaseSettings, SamplerOptions):
    """What decides an image's logits."""

    model_config = SettingsConfigDict(env_prefix="CALIBSERVE_", env_ignore_empty=True, frozen=True)

    model: str | None = Field(
        None, description="a folder with a model.toml, timm/NAME, or none (default: the bundled CIFAR-100 model)"
    )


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
