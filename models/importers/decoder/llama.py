"""The Llama family, which includes Mistral and Qwen2."""

from msgspec import Struct
from onnx import TensorProto

from duolane.models.errors import BadConfig
from duolane.models.importers.decoder.graph import ACTIVATIONS, IDS, POSITIONS, DecoderGraph
from duolane.models.importers.decoder.rotary import Rotary
from duolane.models.importers.decoder.settings import Positive, Size, read, require
from duolane.models.library import Document

_EMBEDDING = "model.embed_tokens.weight"


class _Settings(Struct, frozen=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Llama:
    def __init__(self, config: Document) -> None:
        self._settings = settings = read(config, _Settings)
        self._rotary = Rotary.of(config, settings.max_position_embeddings)
        queries = settings.num_attention_heads
        self._heads = (queries, settings.num_key_value_heads or queries)
        self._head_size = settings.head_dim or settings.hidden_size // queries
        if queries % self._heads[1] or self._head_size % 2:
            raise BadConfig(
                "In config.json, `num_key_value_heads` must divide `num_attention_heads`, and a "
                "head's size must be even."
            )
        require("hidden_act", settings.hidden_act, ACTIVATIONS)
        require("is_causal", config.get("is_causal", True), [True])
        window = None
        if settings.model_type == "mistral" or config.get("use_sliding_window"):
            window = config.get("sliding_window", 4096)
        if window and window < settings.max_position_embeddings:
            require("sliding_window", window, [None])

    def build(self, add: DecoderGraph) -> None:
        settings = self._settings
        table = add.weights.read(_EMBEDDING, settings.vocab_size, settings.hidden_size)
        x = add.lookup(_EMBEDDING, table, IDS)
        waves = self._waves(add)
        for layer in range(settings.num_hidden_layers):
            name = f"model.layers.{layer}"
            normed = self._norm(add, x, f"{name}.input_layernorm")
            x = add("Add", x, self._attention(add, normed, layer, waves))
            normed = self._norm(add, x, f"{name}.post_attention_layernorm")
            x = add("Add", x, self._feed_forward(add, normed, f"{name}.mlp"))
        x = self._norm(add, x, "model.norm")
        add.predict(x, _EMBEDDING, table, settings.tie_word_embeddings)

    def _waves(self, add: DecoderGraph) -> list[str]:
        """The cosines and the sines of the tokens' positions, as [rows, 1, tokens, head size]."""
        frequencies = add.stored("rotary.inv_freq", self._rotary.frequencies(self._head_size))
        positions = add("Unsqueeze", add("Cast", POSITIONS, to=TensorProto.FLOAT), [1, 3])
        angles = add("Mul", positions, frequencies)
        angles = add("Concat", angles, angles, axis=-1)
        waves, amplitude = [add("Cos", angles), add("Sin", angles)], self._rotary.amplitude
        return waves if amplitude == 1 else [add("Mul", wave, amplitude) for wave in waves]

    def _rotate(self, add: DecoderGraph, x: str, waves: list[str]) -> str:
        size, (cosines, sines) = self._head_size, waves
        first = add("Slice", x, [0], [size // 2], [3])
        second = add("Slice", x, [size // 2], [size], [3])
        turned = add("Concat", add("Neg", second), first, axis=-1)
        return add("Add", add("Mul", x, cosines), add("Mul", turned, sines))

    def _attention(self, add: DecoderGraph, x: str, layer: int, waves: list[str]) -> str:
        name, size = f"model.layers.{layer}.self_attn", self._head_size
        width, kind = self._settings.hidden_size, self._settings.model_type
        has_bias = kind == "llama" and self._settings.attention_bias

        def project(part: str, heads: int) -> str:
            y = _linear(add, x, f"{name}.{part}", width, heads * size, has_bias or kind == "qwen2")
            return add.heads(y, heads, size)

        queries, shared = self._heads
        q = self._rotate(add, project("q_proj", queries), waves)
        k = self._rotate(add, project("k_proj", shared), waves)
        mixed = add.attend(layer, q, k, project("v_proj", shared), self._heads, size, size**-0.5)
        return _linear(add, mixed, f"{name}.o_proj", queries * size, width, has_bias)

    def _feed_forward(self, add: DecoderGraph, x: str, name: str) -> str:
        settings = self._settings
        width, inner = settings.hidden_size, settings.intermediate_size
        has_bias = settings.model_type == "llama" and settings.mlp_bias
        gate = _linear(add, x, f"{name}.gate_proj", width, inner, has_bias)
        gate = ACTIVATIONS[settings.hidden_act](add, gate)
        gated = add("Mul", gate, _linear(add, x, f"{name}.up_proj", width, inner, has_bias))
        return _linear(add, gated, f"{name}.down_proj", inner, width, has_bias)

    def _norm(self, add: DecoderGraph, x: str, name: str) -> str:
        mean_square = add("ReduceMean", add("Pow", x, 2.0), [-1])
        scaled = add("Div", x, add("Sqrt", add("Add", mean_square, self._settings.rms_norm_eps)))
        return add("Mul", scaled, add.vector(f"{name}.weight", self._settings.hidden_size))


def _linear(add: DecoderGraph, x: str, name: str, inputs: int, outputs: int, has_bias: bool) -> str:
    bias = add.weights.read(f"{name}.bias", outputs) if has_bias else None
    return add.linear(x, name, add.weights.read(f"{name}.weight", outputs, inputs).T, bias)
