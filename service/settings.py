"""Every setting, once: each field is a command-line flag and a `CALIBSERVE_*` variable."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from ..models.sampling.options import SamplerOptions


class SamplerSettings(BaseSettings, SamplerOptions):
    """What decides an image's logits."""

    model_config = SettingsConfigDict(env_prefix="CALIBSERVE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    model: str | None = Field(
        None,
        description="a model folder, a hub name such as microsoft/resnet-50, or none (default: the bundled model)",
    )


class PredictSettings(SamplerSettings):
    """What decides an image's answer."""

    store: str = Field("sqlite:///calibserve.db", description="sqlite:///FILE or postgresql://...")
    name: str | None = Field(
        None, pattern=r"^\w[\w.-]{0,99}$", description="a name for this service, with its own calibrations in the store"
    )
    calibration: Path | None = Field(None, description="a file from `calibserve fit` to use")
    max_error: float = Field(0.05, gt=0, lt=1, description="the share of accepted images that may be wrong")
    coverage: float = Field(0.9, gt=0, lt=1, description="how often a prediction set must hold the true class")
    ood_percentile: float = Field(0.95, gt=0, lt=1, description="flag images whose novelty percentile is above this")


class Settings(PredictSettings):
    """The server's settings."""

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    root_path: str | None = Field(
        None, pattern=r"^(/[\w.~-]+)*/?$", description="the path prefix that a proxy serves us under, such as /vision"
    )
    cors_origins: str | None = Field(None, description="web origins that may call the service, with commas between")
    keep_alive_seconds: int = Field(75, ge=1, description="close a connection that has been idle for this long")
    audit_share: float = Field(0, ge=0, le=1, description="the share of images to draw for people to label")
    max_images: int = Field(256, ge=1, description="most images in one request")
    max_body_bytes: int = Field(128 * 2**20, ge=1, description="largest body of a prediction request")
    max_upload_bytes: int = Field(4 * 2**30, ge=1, description="largest validation file, packed or unpacked")
    queue_seconds: float = Field(10, gt=0, description="answer a request in about this time, or refuse it at once")
    drain_delay: float = Field(0, ge=0, description="seconds to go on serving after SIGTERM, with readiness off")
    drain_seconds: int = Field(25, ge=1, description="seconds that accepted requests then have to finish")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="info logs each request")
    admin_token_file: Path | None = Field(None, description="a file that holds the admin token")
    # The tokens are never flags, since every user of a machine can read a command line.
    admin_token: SecretStr | None = None
    feedback_token: SecretStr | None = None

    @model_validator(mode="after")
    def _has_one_admin_token(self) -> Self:
        if self.admin_token and self.admin_token_file:
            raise ValueError("set only one of CALIBSERVE_ADMIN_TOKEN and CALIBSERVE_ADMIN_TOKEN_FILE")
        return self

    def read_admin_token(self) -> SecretStr | None:
        if self.admin_token_file:
            return SecretStr(self.admin_token_file.read_text(encoding="utf-8-sig"))
        return self.admin_token
