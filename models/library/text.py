"""The settings of Transformers' tokenizers and of sentence-transformers, as the `text` section."""

from typing import Any

import msgspec

from duolane.models.json_text import decode_text
from duolane.models.library.files import (
    ENCODER_CONFIGS,
    MODULES,
    SENTENCE_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    ModelFiles,
)
from duolane.models.library.settings import Document, LibrarySettings
from duolane.models.processing.text import DEFAULT_MAX_TOKENS, token_input
from duolane.models.signature import OnnxSignature
from duolane.models.spec import VARIABLE

POOLED = "sentence_embedding"  # an export with this output has all the modules in its graph
OWN_MODULES = "sentence_transformers."  # any other type of module is a repository's code
WEIGHTED_MODULES = ("Dense", "LayerNorm")
PUSH_ADDS = " `duolane push` of its folder adds that to the graph."

_NO_LIMIT = 1 << 20  # a tokenizer without one says 1e30
_LARGEST_TOKENIZER = 64 << 20
# These count positions from after the padding token's id.
_LATE_POSITIONS = {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer"}
# These take tokenizer.json as it is. The others rebuild parts of it from tokenizer_config.json.
_PLAIN_TOKENIZERS = {"PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend"}
# In the order in which the library joins them, if a config turns on several.
POOLINGS = {
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "mean": "mean",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean",
    "weightedmean_tokens": "weighted_mean",
    "lasttoken": "last",
}


class _Steps(msgspec.Struct):
    """The parts of a tokenizer.json that are checked. The vocabulary is skipped."""

    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


def read_text_settings(files: ModelFiles, model: OnnxSignature, settings: LibrarySettings) -> None:
    if (ids := token_input(model.inputs)) is None:
        return
    sentence = files.original or files
    modules = read_modules(sentence)
    folder = dict(modules).get("Transformer") or "."
    encoder = sentence.document(*(f"{folder}/{name}" for name in ENCODER_CONFIGS))
    tokenizer = files.document(f"{folder}/{TOKENIZER_CONFIG}", TOKENIZER_CONFIG)
    config, own = files.config(), sentence.document(SENTENCE_CONFIG)
    if not (modules or encoder or tokenizer or config or own):
        return

    passed = encoder.get("processor_kwargs") or encoder.get("tokenizer_args") or {}
    limit = passed.get("model_max_length") or encoder.get("max_seq_length")
    limit = limit or token_limit(tokenizer, config)
    tokenizer |= passed
    length = ids.shape[1] if ids.shape else VARIABLE
    # The limit in tokenizer.json is whatever its last call asked for, so the libraries ignore it.
    limits = [int(each) for each in (limit, length) if each and each > 0]
    prompt_name = own.get("default_prompt_name")
    prompts = {name: prompt or "" for name, prompt in (own.get("prompts") or {}).items()}
    keys = settings.keys["text"] = {
        "max_tokens": min(limits, default=DEFAULT_MAX_TOKENS),
        "truncation_side": tokenizer.get("truncation_side") or "auto",
        "lowercase": bool(encoder.get("do_lower_case")),
        "prompt": prompts[prompt_name] if prompt_name else "",
        "prompts": prompts if any(prompts.values()) else {},
    }
    _check_tokenizer(files, tokenizer, settings)
    if encoder.get("processing_kwargs"):
        what = f"{ENCODER_CONFIGS[0]} has `processing_kwargs`, which Duolane does not apply."
        settings.add_unsupported(what, "text")
    if "message" in (encoder.get("modality_config") or ()):
        what = f"`modality_config` in {ENCODER_CONFIGS[0]} puts each text in a chat template."
        settings.add_unsupported(what, "text", "text.prompt")

    after = [(kind, path) for kind, path in modules if kind not in ("Transformer", "Dropout")]
    if after or model.output(POOLED):
        keys["dimensions"] = own.get("truncate_dim")
        _read_embedding(sentence, after, model, settings)


def read_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Each step's kind and folder. A kind from outside the library keeps its whole name."""
    return [
        (module["type"].rpartition(".")[2], module["path"])
        if module["type"].startswith(OWN_MODULES)
        else (module["type"], module["path"])
        for module in files.document(MODULES)
    ]


def token_limit(tokenizer: Document, config: Document) -> int | None:
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and config.get("model_type") in _LATE_POSITIONS:
        positions -= config.get("pad_token_id", 1) + 1
    limits = (tokenizer.get("model_max_length") or tokenizer.get("max_len"), positions)
    return min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def _read_embedding(
    files: ModelFiles,
    modules: list[tuple[str, str]],
    model: OnnxSignature,
    settings: LibrarySettings,
) -> None:
    keys, kinds = settings.keys["text"], [kind for kind, _ in modules]
    pooling = {}
    if "Pooling" in kinds:
        pooling = files.document(f"{dict(modules)['Pooling'] or '.'}/config.json")
    keys["normalize"] = kinds[-1:] == ["Normalize"]
    keys["pool_prompt"] = not keys["prompts"] or bool(pooling.get("include_prompt", True))
    # The graph's own pooling cannot know where a prompt ends.
    if model.output(POOLED) and keys["pool_prompt"]:
        keys["output"] = POOLED
        return

    modes = pooling_modes(pooling)
    if kinds not in (["Pooling"], ["Pooling", "Normalize"]):
        what = f"{MODULES} has the steps {kinds}, and the graph does not give their result."
    elif not pooling:
        what = f"The config.json of the Pooling in {MODULES} is missing."
    elif len(modes) > 1 or modes[0] not in POOLINGS:
        what = f"The pooling is {modes}, which Duolane lacks."
    else:
        keys["pooling"] = POOLINGS[modes[0]]
        tokens = model.output("token_embeddings") or model.output("last_hidden_state")
        if tokens and tokens is not model.outputs[0]:
            keys["output"] = tokens.name
        return
    if len(modes) > 1 or not set(WEIGHTED_MODULES).isdisjoint(kinds):
        what += PUSH_ADDS if keys["pool_prompt"] else " A graph cannot leave a prompt out."
    settings.add_unsupported(what, "text", "text.output", "text.pooling")


def pooling_modes(pooling: Document) -> list[str]:
    if named := pooling.get("pooling_mode"):
        return named if isinstance(named, list) else [named]
    flags = [key.partition("pooling_mode_")[2] for key, is_set in pooling.items() if is_set]
    known = [mode for mode in POOLINGS if mode in flags]
    return [*known, *(flag for flag in flags if flag and flag not in known)] or ["mean"]


def _check_tokenizer(files: ModelFiles, config: Document, settings: LibrarySettings) -> None:
    """Flag the keys of tokenizer_config.json that contradict tokenizer.json.

    Transformers lets them win, whereas Duolane runs tokenizer.json as it is.
    """
    differing = ["split_special_tokens"] if config.get("split_special_tokens") else []
    path = files.nearest(TOKENIZER)
    if path and config and config.get("tokenizer_class") not in _PLAIN_TOKENIZERS:
        text = decode_text(files.read(path, _LARGEST_TOKENIZER), "The tokenizer")
        steps = msgspec.json.decode(text, type=_Steps)
        built: Document = {}
        if steps.normalizer and steps.normalizer["type"] == "BertNormalizer":
            built["do_lower_case"] = lowers = steps.normalizer["lowercase"]
            built["tokenize_chinese_chars"] = steps.normalizer["handle_chinese_chars"]
            strips = steps.normalizer.get("strip_accents")
            built["strip_accents"] = lowers if strips is None else strips
        if steps.pre_tokenizer and steps.pre_tokenizer["type"] == "ByteLevel":
            built["add_prefix_space"] = steps.pre_tokenizer["add_prefix_space"]
        differing += [key for key, value in built.items() if config.get(key) not in (None, value)]
    for key in differing:
        settings.add_unsupported(
            f"`{key}` in {TOKENIZER_CONFIG} overrules {TOKENIZER}, which Duolane runs as it is. "
            "Saving the tokenizer again with Transformers makes them agree.",
            "text",
            *(["text.lowercase"] if key == "do_lower_case" else []),
        )
