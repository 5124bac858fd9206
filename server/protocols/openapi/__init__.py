"""/openapi.json and /docs. Routes that read their bodies raw say here what those bodies are."""

from duolane.server.protocols.openapi.bodies import (
    ALIAS,
    CONFIG,
    DOWNLOAD,
    INDEX,
    LOAD,
    SAMPLES,
    UPLOAD,
)

__all__ = ["ALIAS", "CONFIG", "DOWNLOAD", "INDEX", "LOAD", "SAMPLES", "UPLOAD"]
