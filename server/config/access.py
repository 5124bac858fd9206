"""Where the server listens, and who may call it."""

from pathlib import Path

from pydantic import BaseModel, Field


class AccessSettings(BaseModel):
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="HTTP port. 0 picks a free one.")
    grpc_port: int = Field(8001, ge=0, le=65535, description="gRPC port. 0 is off.")
    api_keys: Path | None = Field(
        None, description="A file of `SCOPE KEY` lines. With it, callers need a key."
    )
    no_auth: bool = Field(False, description="Listen beyond loopback without keys.")
    no_downloads: bool = Field(False, description="Give no caller a model's files.")
    public_metrics: bool = Field(False, description="Let /metrics be read without a key.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for both ports.")
    tls_key: Path | None = Field(None, description="Its PEM private key.")
    allowed_hosts: str = Field(
        "", description="More names for a server without keys, separated by commas, or *."
    )
    strict_hosts: bool = Field(
        False, description="With --no-auth, refuse other names even from what seems no browser."
    )
    allowed_origins: str = Field(
        "", description="Other origins whose pages may call the server, separated by commas."
    )
    shutdown_delay_s: float = Field(
        0, ge=0, description="Time to go on serving after SIGTERM, while not ready."
    )
    shutdown_timeout_s: float = Field(
        20, gt=0, description="Time that admitted requests then get to finish."
    )
