"""The frequencies of rotary position embeddings, with the ways to stretch them over more tokens."""

import math

import numpy as np
from msgspec import Struct

from duolane.models.importers.decoder.settings import Positive, Size, read, require
from duolane.models.library import Document
from duolane.models.spec import Tensor


class Rotary(Struct, frozen=True):
    original_max_position_embeddings: Size
    rope_type: str
    rope_theta: Positive
    factor: Positive = 1.0
    # Llama 3's
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN's
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None

    @classmethod
    def of(cls, config: Document, positions: int) -> "Rotary":
        """Transformers 4 has `rope_theta` and `rope_scaling`, and 5 has `rope_parameters`."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        keys = {
            "original_max_position_embeddings": positions,
            "rope_type": given.get("type", "default"),
            "rope_theta": config.get("rope_theta") or 10000.0,
            "partial_rotary_factor": config.get("partial_rotary_factor"),
        } | {key: value for key, value in given.items() if value is not None}
        # `dynamic` differs from `default` only past the model's context.
        require("rope_type", keys["rope_type"], ("default", "dynamic", "linear", "llama3", "yarn"))
        require("partial_rotary_factor", keys["partial_rotary_factor"], (None, 1))
        require("mscale_all_dim", keys.get("mscale_all_dim"), (None, 0))
        return read(keys, cls)

    @property
    def amplitude(self) -> float:
        """What the sines and cosines are multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    def frequencies(self, head_size: int) -> Tensor:
        """In radians per position, for each pair of a head's values."""
        pairs = np.arange(head_size // 2)
        plain = self.rope_theta ** (-2 * pairs / head_size)
        stretched: Tensor = np.full(len(pairs), float(self.rope_type == "linear"))  # from 0 to 1
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            stretched = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (1, 0))
        elif self.rope_type == "yarn":
            first, last = (self._pair_with(n, head_size) for n in (self.beta_fast, self.beta_slow))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            stretched = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        return np.asarray(plain * (1 - stretched + stretched / self.factor), np.float32)

    def _pair_with(self, turns: float, head_size: int) -> float:
        """The pair that turns so often over the context that the model was trained on."""
        period = self.original_max_position_embeddings / (turns * 2 * math.pi)
        return head_size / 2 * math.log(period, self.rope_theta)
