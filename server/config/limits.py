"""How much a caller may send, and how slowly."""

from pydantic import BaseModel, Field


class LimitSettings(BaseModel):
    max_queue: int = Field(1024, gt=0, description="Requests that may wait.")
    max_queue_mib: int = Field(
        1024, gt=0, description="Size of the inputs that may wait, and of bodies and answers."
    )
    max_body_mib: int = Field(256, gt=0, description="Largest inference request.")
    max_upload_mib: int = Field(8192, gt=0, description="Largest upload, zipped or unzipped.")
    max_megapixels: int = Field(100, gt=0, description="Largest image.")
    max_tensor_mib: int | None = Field(
        None, gt=0, description="Largest inputs of one request, decoded. Default: --max-body-mib."
    )
    max_output_mib: int = Field(256, gt=0, description="Largest outputs of one request.")
    max_json_depth: int = Field(64, ge=8, le=256, description="Deepest nesting in a request.")
    max_json_values: int = Field(20_000_000, gt=0, description="Most values in a JSON request.")
    max_header_kib: int = Field(64, gt=0, description="Largest URL and headers, together.")
    max_connections: int = Field(10_000, gt=0, description="Open connections on each port.")
    client_timeout_s: float = Field(
        30, gt=0, description="Longest that a client may stall in sending or reading."
    )
    min_client_kib_s: float = Field(
        4, gt=0, description="Slowest that it may keep sending or reading, in KiB/s."
    )
