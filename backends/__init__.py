"""The engines that run models."""

import os

# ONNX Runtime reads this once, at import, and sends telemetry without it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
