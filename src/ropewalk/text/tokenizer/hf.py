"""Loads a tokenizer from the files that Hugging Face transformers saves."""

import base64
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ropewalk.errors import ModelFileError
from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.formats.file_reader import ModelFile
from ropewalk.text.tokenizer.bpe import PRE_TOKENIZERS, BPEEncoder
from ropewalk.text.tokenizer.encoder import Encoder
from ropewalk.text.tokenizer.sentencepiece import SentencePieceEncoder, read_protobuf_fields
from ropewalk.text.tokenizer.tiktoken import PRE_TOKENIZER_BY_ARCHITECTURE, derive_merges, parse_ranks
from ropewalk.text.tokenizer.tokenizer import BYTE_TOKEN_PATTERN, SPACE_SYMBOL, Tokenizer, TokenType, Vocabulary
from ropewalk.text.tokenizer.unigram import UnigramEncoder
from ropewalk.text.tokenizer.wordpiece import WordPieceEncoder, convert_to_gguf_token

type JsonObject = Mapping[str, Any]
type TokenEntries = dict[int, tuple[str, int]]  # token id -> (text, token type)

_MAX_VOCAB_SIZE = 1 << 20
_MAX_EXPANSION_FACTOR = 256  # by which all steps of a pipeline together could lengthen a text
_BERT_STAGE_TYPES = ["BertNormalizer", "BertPreTokenizer"]
_BERT_SPECIAL_TOKEN_NAMES = ("cls", "sep", "unk", "pad", "mask")
_UNIGRAM_STEP_TYPES = {"Precompiled", "Strip", "WhitespaceSplit", "Metaspace"}
_SPACE_COLLAPSING_STEPS = [
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": content} for content in (" ", SPACE_SYMBOL)
]
_PARSE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error)


class _TokenizerModel(NamedTuple):
    vocabulary: Vocabulary
    encoder: Encoder
    prefix_token: str | None  # added before every text
    suffix_token: str | None  # added after every text
    prefix_first_segment: bool


def load_hf_tokenizer(checkpoint: Checkpoint, end_ids: Iterable[int]) -> Tokenizer:
    """Build a tokenizer from the files in `checkpoint`'s directory, adding `end_ids` to its end tokens.

    Raises ModelFileError if the files are missing, malformed or unsupported.
    """
    directory = checkpoint.path
    json_path = directory / "tokenizer.json"
    if not json_path.exists():  # Qwen4 has the equivalent of its tiktoken.model here
        json_path = directory / "tokenizer-compat" / "tokenizer.json"
    model_path = directory / "tokenizer.model"
    tiktoken_path = directory / "tiktoken.model"
    fallback_path = directory / "vocab.txt" if checkpoint.spec.uses_wordpiece else model_path
    if not json_path.exists() and not fallback_path.exists() and not tiktoken_path.exists():
        raise checkpoint.build_error(f"there is neither a tokenizer.json nor a {fallback_path.name}")
    try:
        config = _read_optional_json(directory / "tokenizer_config.json")
        if checkpoint.spec.uses_wordpiece:
            document = _read_optional_json(json_path)
            vocabulary_entries = document["model"].get("vocab", {}) if document else {}
            if isinstance(vocabulary_entries, list):
                return _load_unigram_tokenizer(json_path, document)
            if not document or "merges" not in document["model"]:
                return _load_wordpiece_tokenizer(directory, document, config)
        if tiktoken_path.exists() and not json_path.exists():
            model = _read_tiktoken_model(tiktoken_path, config, checkpoint.architecture)
        # tokenizer.model is several times faster to read, but it relies on the config to list the added tokens.
        elif not json_path.exists() or (model_path.exists() and "added_tokens_decoder" in config):
            model = _read_sentencepiece_model(model_path, config)
        else:
            model = _read_tokenizer_json(json_path, config)
        bos_id = _find_token_id(model.vocabulary, model.prefix_token or _get_token_text(config.get("bos_token")))
        eos_id = _find_token_id(model.vocabulary, _get_token_text(config.get("eos_token")))
        appends_eos = model.suffix_token is None and config.get("add_eos_token")
        return Tokenizer(
            model.vocabulary,
            model.encoder,
            bos_id=bos_id,
            eos_id=eos_id,
            add_bos=model.prefix_token is not None or bool(config.get("add_bos_token")),
            end_ids=end_ids,
            chat_template=_read_chat_template(directory, config, "default"),
            tool_chat_template=_read_chat_template(directory, config, "tool_use"),
            suffix_id=eos_id if appends_eos else _find_token_id(model.vocabulary, model.suffix_token),
            prefix_first_segment=model.prefix_first_segment,
        )
    except _PARSE_ERRORS as error:
        raise checkpoint.build_error(f"its tokenizer files are malformed ({type(error).__name__}: {error})") from error


def _load_wordpiece_tokenizer(directory: Path, document: JsonObject, config: JsonObject) -> Tokenizer:
    """As in transformers, `config` overrides the tokenizer.json `document` on lowercasing and accent stripping."""
    path = directory / "tokenizer.json"
    normalizer = document.get("normalizer") or {}
    stage_types = [(document.get(stage) or {}).get("type") for stage in ("normalizer", "pre_tokenizer")]
    if document and (stage_types != _BERT_STAGE_TYPES or document["model"].get("continuing_subword_prefix") != "##"):
        raise ModelFileError(f"{path}: a WordPiece tokenizer must have BERT's normalizer and pre-tokenizer.")
    if False in (config.get("tokenize_chinese_chars"), *map(normalizer.get, ("handle_chinese_chars", "clean_text"))):
        raise ModelFileError(
            f"{directory}: WordPiece requires tokenize_chinese_chars, handle_chinese_chars and clean_text to be true."
        )
    if document:
        ids_by_text = document["model"]["vocab"]
    else:
        lines = ModelFile(directory / "vocab.txt").read_text().removesuffix("\n").split("\n")
        ids_by_text = {text: token_id for token_id, text in enumerate(lines)}
    special_texts = {
        name: _get_token_text(config.get(f"{name}_token")) or f"[{name.upper()}]" for name in _BERT_SPECIAL_TOKEN_NAMES
    }
    entries: TokenEntries = {
        token_id: (convert_to_gguf_token(text), TokenType.NORMAL) for text, token_id in ids_by_text.items()
    }
    entries |= {ids_by_text[text]: (text, TokenType.CONTROL) for text in special_texts.values() if text in ids_by_text}
    entries |= {token["id"]: _parse_added_token(token) for token in document.get("added_tokens", [])}
    vocabulary = _build_vocabulary(entries, byte_level=False, space_prefix=True)
    lowercase = bool(config.get("do_lower_case", normalizer.get("lowercase", True)))
    strip_accents = config.get("strip_accents", normalizer.get("strip_accents"))
    cls_id, sep_id, unknown_id = (vocabulary.tokens.index(special_texts[name]) for name in ("cls", "sep", "unk"))
    return Tokenizer(
        vocabulary,
        WordPieceEncoder(
            vocabulary, unknown_id, lowercase, lowercase if strip_accents is None else bool(strip_accents)
        ),
        bos_id=cls_id,
        eos_id=sep_id,
        add_bos=True,
        end_ids=(),
        chat_template=None,
        suffix_id=sep_id,
    )


def _load_unigram_tokenizer(path: Path, document: JsonObject) -> Tokenizer:
    """Like transformers' XLM-R tokenizer, this applies the character map and splits at whitespace."""
    steps = [step for stage in ("normalizer", "pre_tokenizer") for step in _flatten_steps(document.get(stage))]
    steps_by_type = {step["type"]: step for step in steps if step not in _SPACE_COLLAPSING_STEPS}
    model = document["model"]
    if steps_by_type.keys() - _UNIGRAM_STEP_TYPES or "Metaspace" not in steps_by_type or model.get("byte_fallback"):
        raise ModelFileError(
            f"{path}: a Unigram tokenizer must have SentencePiece's normalization, and no byte tokens."
        )
    entries: TokenEntries = {token_id: (text, TokenType.NORMAL) for token_id, (text, _) in enumerate(model["vocab"])}
    entries |= {token["id"]: _parse_added_token(token) for token in document.get("added_tokens", [])}
    entries[model["unk_id"]] = entries[model["unk_id"]][0], TokenType.UNKNOWN
    space_prefix = steps_by_type["Metaspace"].get("prepend_scheme") != "never"
    vocabulary = _build_vocabulary(entries, byte_level=False, space_prefix=space_prefix)
    scores = np.zeros(len(vocabulary.tokens))
    scores[: len(model["vocab"])] = [score for _, score in model["vocab"]]
    charsmap = base64.b64decode(steps_by_type.get("Precompiled", {}).get("precompiled_charsmap") or "")
    prefix_id, suffix_id = (_find_token_id(vocabulary, token) for token in _get_enclosing_tokens(document))
    return Tokenizer(
        vocabulary,
        UnigramEncoder(vocabulary, scores, model["unk_id"], charsmap),
        bos_id=prefix_id,
        eos_id=suffix_id,
        add_bos=True,
        end_ids=(),
        chat_template=None,
        suffix_id=suffix_id,
    )


def _get_enclosing_tokens(document: JsonObject) -> tuple[str | None, str | None]:
    """Return the tokens that the post-processor adds before and after a text."""
    for step in _flatten_steps(document.get("post_processor")):
        if "single" in step:
            first, last = (step["single"][index].get("SpecialToken", {}).get("id") for index in (0, -1))
            return first, last
        if "cls" in step:
            return step["cls"][0], step["sep"][0]
    return None, None


def _read_tokenizer_json(path: Path, config: JsonObject) -> _TokenizerModel:
    document = _read_optional_json(path)
    model = document["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ModelFileError(f"{path}: only byte-level and SentencePiece-style BPE tokenizers are supported.")
    ids_by_text = model["vocab"]
    entries: TokenEntries = {token_id: (text, TokenType.NORMAL) for text, token_id in ids_by_text.items()}
    if model.get("byte_fallback"):
        entries |= {
            token_id: (text, TokenType.BYTE) for text, token_id in ids_by_text.items() if BYTE_TOKEN_PATTERN.match(text)
        }
    entries |= {token["id"]: _parse_added_token(token) for token in document.get("added_tokens", [])}
    unknown_token = model.get("unk_token") if model.get("unk_token") in ids_by_text else None
    if unknown_token is not None:
        entries[ids_by_text[unknown_token]] = unknown_token, TokenType.UNKNOWN

    pipeline = {stage: document.get(stage) for stage in ("normalizer", "pre_tokenizer")}
    steps = [step for stage in pipeline.values() for step in _flatten_steps(stage)]
    steps_by_type = {step["type"]: step for step in steps}
    if "Precompiled" in steps_by_type or math.prod(map(_get_expansion_factor, steps)) > _MAX_EXPANSION_FACTOR:
        raise ModelFileError(
            f"{path}: its normalizer is precompiled, or could multiply a text's length by more than "
            f"{_MAX_EXPANSION_FACTOR}, which is not supported."
        )
    space_prefix = "Prepend" in steps_by_type or (
        "Metaspace" in steps_by_type and steps_by_type["Metaspace"].get("prepend_scheme") != "never"
    )
    prefix_first_segment = steps_by_type.get("Metaspace", {}).get("prepend_scheme") == "first" or (
        space_prefix and config.get("legacy") is False
    )
    if prefix_first_segment:  # the encoder gets one segment at a time, so the Tokenizer adds the space instead
        space_prefix = False
        steps_by_type.get("Metaspace", {})["prepend_scheme"] = "never"
        steps_by_type.get("Prepend", {})["prepend"] = ""
    vocabulary = _build_vocabulary(entries, byte_level="ByteLevel" in steps_by_type, space_prefix=space_prefix)
    options = {name: bool(model.get(name)) for name in ("byte_fallback", "fuse_unk", "ignore_merges")}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    encoder = BPEEncoder(vocabulary, merges, {**pipeline, "model": {**options, "unk_token": unknown_token}})

    prefix_token, suffix_token = _get_enclosing_tokens(document)
    return _TokenizerModel(
        vocabulary=vocabulary,
        encoder=encoder,
        prefix_token=prefix_token,
        suffix_token=suffix_token,
        prefix_first_segment=prefix_first_segment,
    )


def _read_sentencepiece_model(path: Path, config: JsonObject) -> _TokenizerModel:
    """Parse a tokenizer.model. The field numbers come from sentencepiece_model.proto."""
    pieces: list[Any] = []
    specs: dict[int, Any] = {2: b"", 3: b""}
    for field_number, value in read_protobuf_fields(ModelFile(path).read_bytes()):
        if field_number == 1:
            pieces.append(value)
        else:
            specs[field_number] = value
    trainer_spec = dict(read_protobuf_fields(specs[2]))
    normalizer_spec = dict(read_protobuf_fields(specs[3]))
    if trainer_spec.get(3) != 2 or normalizer_spec.get(2):  # model_type, precompiled_charsmap
        raise ModelFileError(f"{path}: only SentencePiece models of type BPE, with no normalization, are supported.")

    entries: TokenEntries = {}
    scores: list[float] = []
    for token_id, piece in enumerate(pieces):
        fields: dict[int, Any] = dict(read_protobuf_fields(piece))
        entries[token_id] = fields[1].decode(), fields.get(3, TokenType.NORMAL)
        scores += struct.unpack("<f", fields.get(2, bytes(4)))
    added_ids = _read_optional_json(path.with_name("added_tokens.json"))
    entries |= {token_id: (text, TokenType.USER_DEFINED) for text, token_id in added_ids.items()}
    entries |= {int(key): _parse_added_token(token) for key, token in config.get("added_tokens_decoder", {}).items()}
    # User-defined tokens are matched before normalization, so they must contain literal spaces.
    entries |= {
        token_id: (text.replace(SPACE_SYMBOL, " "), token_type)
        for token_id, (text, token_type) in entries.items()
        if token_type == TokenType.USER_DEFINED
    }

    add_dummy_prefix = bool(normalizer_spec.get(3, True))
    space_prefix = add_dummy_prefix and config.get("add_prefix_space") is not False
    prefix_first_segment = space_prefix and config.get("legacy") is False
    vocabulary = _build_vocabulary(entries, byte_level=False, space_prefix=space_prefix and not prefix_first_segment)
    encoder = SentencePieceEncoder(vocabulary, np.pad(scores, (0, len(vocabulary.tokens) - len(scores))))
    bos_token = _get_token_text(config.get("bos_token")) or "<s>"
    prefix_token = bos_token if config.get("add_bos_token", True) else None
    return _TokenizerModel(
        vocabulary=vocabulary,
        encoder=encoder,
        prefix_token=prefix_token,
        suffix_token=None,
        prefix_first_segment=prefix_first_segment,
    )


def _read_tiktoken_model(path: Path, config: JsonObject, architecture: str) -> _TokenizerModel:
    if architecture not in PRE_TOKENIZER_BY_ARCHITECTURE:
        raise ModelFileError(
            f"{path}: the split pattern for {architecture} is unknown. Add the model's tokenizer.json."
        )
    ranks = parse_ranks(ModelFile(path).read_text())
    entries: TokenEntries = {token_id: (text, TokenType.NORMAL) for text, token_id in ranks.items()}
    entries |= {int(key): _parse_added_token(token) for key, token in config["added_tokens_decoder"].items()}
    vocabulary = _build_vocabulary(entries, byte_level=True, space_prefix=False)
    pipeline = PRE_TOKENIZERS[PRE_TOKENIZER_BY_ARCHITECTURE[architecture]].build_pipeline()
    encoder = BPEEncoder(vocabulary, derive_merges(ranks), pipeline)
    return _TokenizerModel(vocabulary, encoder, prefix_token=None, suffix_token=None, prefix_first_segment=False)


def _build_vocabulary(entries: TokenEntries, *, byte_level: bool, space_prefix: bool) -> Vocabulary:
    if min(entries) < 0 or max(entries) >= _MAX_VOCAB_SIZE:
        raise ValueError(f"token ids must be from 0 to {_MAX_VOCAB_SIZE - 1:,}")
    dense_entries = (entries.get(token_id, ("", TokenType.UNUSED)) for token_id in range(max(entries) + 1))
    tokens, token_types = zip(*dense_entries, strict=True)
    "".join(tokens).encode()  # raises if the JSON contained a non-string or a lone surrogate
    return Vocabulary(
        tokens, np.frombuffer(bytes(token_types), np.uint8), byte_level=byte_level, space_prefix=space_prefix
    )


def _read_chat_template(directory: Path, config: JsonObject, name: str) -> str | None:
    path = directory / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
    if path.exists():
        return ModelFile(path).read_text()
    # A processor's template takes precedence, because the tokenizer's may not support images.
    documents = (_read_optional_json(directory / name) for name in ("chat_template.json", "processor_config.json"))
    template = next(filter(None, (document.get("chat_template") for document in (*documents, config))), None)
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get(name)
    elif name != "default":
        return None
    if not isinstance(template, str | None):
        raise TypeError(f"chat_template must be a string, not {type(template).__name__}")
    (template or "").encode()  # raises for a lone surrogate
    return template


def _flatten_steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the steps of one pipeline stage, with nested sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    (members,) = (value for value in stage.values() if isinstance(value, list))
    return [step for member in members for step in _flatten_steps(member)]


def _get_expansion_factor(step: JsonObject) -> int:
    """Return an upper bound on the factor by which `step` lengthens a text."""
    return max(1 + (step["type"] in ("ByteLevel", "Metaspace")), len(step.get("content") or step.get("prepend") or ""))


def _parse_added_token(token: JsonObject) -> tuple[str, TokenType]:
    return token["content"], TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED


def _get_token_text(token: JsonObject | str | None) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token


def _find_token_id(vocabulary: Vocabulary, token_text: str | None) -> int | None:
    return None if token_text is None else vocabulary.tokens.index(token_text)


def _read_optional_json(path: Path) -> JsonObject:
    """Return the JSON object at `path`, or an empty one if the file does not exist."""
    return ModelFile(path).read_json_object(allow_duplicate_keys=True) if path.exists() else {}
