"""A language model's ONNX graph, written straight from its safetensors weights, without PyTorch."""

from pathlib import Path

from duolane.models.errors import BadConfig, BadModel
from duolane.models.importers.checkpoint.survey import INDEX, weight_files
from duolane.models.importers.decoder.gpt2 import Gpt2
from duolane.models.importers.decoder.graph import DecoderGraph
from duolane.models.importers.decoder.llama import Llama
from duolane.models.importers.decoder.weights import Weights
from duolane.models.library import MALFORMED, ModelFiles
from duolane.models.library.files import CONFIG, MODULES, TOKENIZER
from duolane.models.library.generation import is_causal
from duolane.models.processing.synthetic import HOW_TO_EXPORT

FAMILIES: dict[str, type[Llama | Gpt2]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "gpt2": Gpt2,
}
LARGEST_INLINE = 2_000_000_000  # bytes of weights, which leaves the graph room under 2 GiB


def is_language_model(files: ModelFiles) -> bool:
    """With the modules of sentence-transformers, the same architectures are embedders."""
    return MODULES not in files.names and is_causal(files.config())


def read_family(name: str, files: ModelFiles) -> Llama | Gpt2:
    """Refuses all that can be refused before the weights are downloaded."""
    config = files.config()
    if (kind := str(config.get("model_type"))) not in FAMILIES:
        raise BadModel(
            f"{name} is a language model of the type {kind!r:.60}, and Duolane reads the weights "
            f"only of {', '.join(FAMILIES)}. {HOW_TO_EXPORT}"
        )
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        raise BadModel(
            f"{name} needs code from its repository ({CONFIG} has an `auto_map`), which Duolane "
            "never runs. If you trust that code, export the model to ONNX yourself, and push that."
        )
    if config.get("quantization_config"):
        raise BadModel(
            f"{name} is quantized for PyTorch. Push its original, and use `duolane quantize`."
        )
    if TOKENIZER not in files.names:
        raise BadModel(
            f"{name} has no {TOKENIZER}. Loading its tokenizer with Transformers and saving it "
            "with `save_pretrained` writes one."
        )
    try:
        return FAMILIES[kind](config)
    except MALFORMED as error:
        raise BadConfig(f"A setting in {CONFIG} is malformed: {error!r:.200}.") from error


def write_decoder(name: str, files: ModelFiles, model: Path) -> dict[str, Path]:
    """Write the file `model`. Weights that are too large for it go in the file that is returned."""
    family = read_family(name, files)
    shards = [file for file in weight_files(name, files) if file != INDEX]
    weights = Weights({file: files.fetch(file) for file in shards})
    data = model.with_name(f"{model.name}_data")
    data.unlink(missing_ok=True)
    graph = DecoderGraph(weights, data if weights.bytes > LARGEST_INLINE else None)
    family.build(graph)
    model.write_bytes(graph.model.SerializeToString())
    return {data.name: data} if data.exists() else {}
