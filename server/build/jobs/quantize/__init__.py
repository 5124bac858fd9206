"""Making a model's INT8 or FP16 variant from samples."""

from duolane.server.build.jobs.quantize.job import int8_model, make_variant, quantize

__all__ = ["int8_model", "make_variant", "quantize"]
