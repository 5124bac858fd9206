"""The engines that run models."""

import os

# ONNX Runtime reads this once, at import, and sends telemetry without it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


# CUDA's default order, fastest first, cannot be learnt from NVML, which lists the GPUs for us.
# NVIDIA's driver reads this once, whether CUDA or OpenCL starts it, so every process sets it here.
os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
