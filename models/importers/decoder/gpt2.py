"""GPT-2."""

from msgspec import Struct

from duolane.models.errors import BadConfig
from duolane.models.importers.decoder.graph import ACTIVATIONS, IDS, POSITIONS, DecoderGraph
from duolane.models.importers.decoder.settings import Positive, Size, read, require
from duolane.models.library import Document


class _Settings(Struct, frozen=True):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


class Gpt2:
    def __init__(self, config: Document) -> None:
        self._settings = settings = read(config, _Settings)
        if settings.n_embd % settings.n_head:
            raise BadConfig("In config.json, `n_head` must divide `n_embd`.")
        require("activation_function", settings.activation_function, ACTIVATIONS)
        require("add_cross_attention", config.get("add_cross_attention"), (None, False))

    def build(self, add: DecoderGraph) -> None:
        settings, width = self._settings, self._settings.n_embd
        inner = settings.n_inner or 4 * width
        base = (
            "" if "wte.weight" in add.weights else "transformer."
        )  # the first checkpoints lack it
        embedding, positions = f"{base}wte.weight", f"{base}wpe.weight"
        table = add.weights.read(embedding, settings.vocab_size, width)
        places = add.weights.read(positions, settings.n_positions, width)
        x = add("Add", add.lookup(embedding, table, IDS), add.lookup(positions, places, POSITIONS))
        for layer in range(settings.n_layer):
            name = f"{base}h.{layer}"
            normed = self._norm(add, x, f"{name}.ln_1")
            x = add("Add", x, self._attention(add, normed, f"{name}.attn", layer))
            y = _linear(add, self._norm(add, x, f"{name}.ln_2"), f"{name}.mlp.c_fc", width, inner)
            y = ACTIVATIONS[settings.activation_function](add, y)
            x = add("Add", x, _linear(add, y, f"{name}.mlp.c_proj", inner, width))
        x = self._norm(add, x, f"{base}ln_f")
        add.predict(x, embedding, table, settings.tie_word_embeddings)

    def _attention(self, add: DecoderGraph, x: str, name: str, layer: int) -> str:
        settings = self._settings
        width, heads = settings.n_embd, settings.n_head
        size = width // heads
        joined = _linear(add, x, f"{name}.c_attn", width, 3 * width)
        parts = (add("Slice", joined, [i * width], [(i + 1) * width], [2]) for i in range(3))
        q, k, v = (add.heads(part, heads, size) for part in parts)
        scale = size**-0.5 if settings.scale_attn_weights else 1.0
        if settings.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        mixed = add.attend(layer, q, k, v, (heads, heads), size, scale)
        return _linear(add, mixed, f"{name}.c_proj", width, width)

    def _norm(self, add: DecoderGraph, x: str, name: str) -> str:
        width, epsilon = self._settings.n_embd, self._settings.layer_norm_epsilon
        scale, bias = (add.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        return add("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)


def _linear(add: DecoderGraph, x: str, name: str, inputs: int, outputs: int) -> str:
    matrix = add.weights.read(f"{name}.weight", inputs, outputs)
    return add.linear(x, name, matrix, add.weights.read(f"{name}.bias", outputs))
