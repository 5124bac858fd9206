"""The settings of Transformers' and onnxruntime-genai's language models, as `generate`."""

from duolane.models.config.generation import LONGEST_CONTEXT
from duolane.models.errors import BadConfig
from duolane.models.json_text import decode_text
from duolane.models.library.files import (
    CHAT_TEMPLATE,
    CHAT_TEMPLATE_JSON,
    GENAI_CONFIG,
    GENERATION_CONFIG,
    MODULES,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    ModelFiles,
)
from duolane.models.library.settings import Document, LibrarySettings
from duolane.models.library.text import token_limit
from duolane.models.processing.synthetic import HOW_TO_EXPORT, why_no_decoder
from duolane.models.signature import OnnxSignature, read_signature
from duolane.models.spec import VARIABLE

_CAUSAL = ("ForCausalLM", "LMHeadModel")
_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# Settings of generation_config.json that steer the choice of tokens, each with its neutral value.
_STEERING = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "typical_p": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "stop_strings": [],
}


def is_causal(config: Document) -> bool:
    """Whether a config.json is that of a decoder-only language model."""
    names = config.get("architectures")
    is_named = isinstance(names, list) and any(str(name).endswith(_CAUSAL) for name in names)
    return is_named and not config.get("is_encoder_decoder")


def read_generation(files: ModelFiles, model: OnnxSignature, settings: LibrarySettings) -> None:
    if _why_not(model) or files.nearest(MODULES):
        return
    config, genai = files.config(), files.document(GENAI_CONFIG).get("model", {})
    tokenizer = files.document(TOKENIZER_CONFIG)
    context = genai.get("context_length") or config.get("max_position_embeddings")
    context = context or config.get("n_positions") or token_limit(tokenizer, {})
    if not (context and (genai or is_causal(config))):
        return
    ends = (each.get("eos_token_id") for each in (files.document(GENERATION_CONFIG), genai, config))
    end: int | list[int] = next((each for each in ends if each is not None), [])
    template = _chat_template(files, tokenizer)
    settings.keys["generate"] = {
        "context": min(context, LONGEST_CONTEXT),
        "end_tokens": end if isinstance(end, list) else [end],
        "chat_template": template,
        "template_tokens": _template_tokens(files, tokenizer) if template else {},
    }


def generation_notes(files: ModelFiles, settings: LibrarySettings) -> list[str]:
    """What whoever pushes a language model would not expect."""
    if "generate" in settings.keys:
        given = files.document(GENERATION_CONFIG)
        if keys := [key for key, plain in _STEERING.items() if given.get(key) not in (None, plain)]:
            how = "Each request gives its own temperature and top_p."
            return [f"Not applied from the model's own settings: {', '.join(keys)}. {how}"]
    elif is_causal(files.config()) and not files.nearest(MODULES):
        model = read_signature(files.fetch(files.model))
        if model and (reason := _why_not(model)):
            return [f"It will answer tensors, but not generate text: {reason}. {HOW_TO_EXPORT}"]
    return []


def _why_not(model: OnnxSignature) -> str | None:
    """A graph whose cache no generator can keep is left to answer tensors."""
    if reason := why_no_decoder(model.inputs, model.outputs):
        return reason
    forms = {
        (past.datatype, len(past.shape), *past.shape[1::2])
        for past in model.inputs
        if past.shape and past.name.startswith("past_key_values")
    }
    (_, rank, heads, *_), *others = forms
    if others or rank != 4 or heads == VARIABLE:
        return "its keys and values are not all [batch, heads, positions, width] of one size"
    return None


def _chat_template(files: ModelFiles, tokenizer: Document) -> str | None:
    if path := files.nearest(CHAT_TEMPLATE):
        if not (text := decode_text(files.read(path), CHAT_TEMPLATE, BadConfig)).strip():
            raise BadConfig(f"{path!r:.200} is empty. Put the template in it, or remove it.")
        return text.replace("\r\n", "\n")
    found = tokenizer.get("chat_template") or files.document(CHAT_TEMPLATE_JSON).get(
        "chat_template"
    )
    if isinstance(found, list):  # with others, for tools or documents
        found = {each["name"]: each["template"] for each in found}
    template: str | None = found.get("default") if isinstance(found, dict) else found
    return template


def _template_tokens(files: ModelFiles, tokenizer: Document) -> dict[str, str]:
    older = files.document(SPECIAL_TOKENS)
    given = older | tokenizer if "added_tokens_decoder" in tokenizer else tokenizer | older
    tokens = {name: given[name] for name in _NAMED_TOKENS if given.get(name)}
    return {name: it["content"] if isinstance(it, dict) else it for name, it in tokens.items()}
