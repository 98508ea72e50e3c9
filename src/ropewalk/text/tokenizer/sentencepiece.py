"""SentencePiece BPE: merge the adjacent pair with the highest score, and fall back to byte tokens for the rest."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import InputError
from ropewalk.text.tokenizer.encoder import EncodeFunction, Encoder
from ropewalk.text.tokenizer.tokenizer import CONTROL_TYPES, SPACE_SYMBOL, TokenType, Vocabulary

# The library reads a protocol buffer, in which a field is a tag, (number << 3 | wire type), followed by a value.
# A length varint may be zero-padded, which gives every piece a fixed-size header that NumPy can fill.
_PIECE_HEADER = np.dtype(
    [
        ("piece_tag", "u1"),
        ("piece_length", "u1", 4),
        ("score_tag", "u1"),
        ("score", "<f4"),
        ("type_tag", "u1"),
        ("type", "u1"),
        ("text_tag", "u1"),
        ("text_length", "u1", 4),
    ]
)
_SERIALIZED_SPECS = bytes.fromhex(
    "12 05  18 02  98 02 01"  # trainer_spec: model_type = BPE, byte_fallback = true
    "1a 04  18 00  20 00"  # normalizer_spec: add_dummy_prefix = false, remove_extra_whitespaces = false
)
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
_UNKNOWN_PIECE = " unknown "  # required by the library; normalized text has no literal spaces, so it never matches
_MISSING_ID = -1


class SentencePieceEncoder(Encoder):
    """`scores` holds the merge priority of each token in `vocabulary`."""

    def __init__(self, vocabulary: Vocabulary, scores: NDArray[np.floating]) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(vocabulary.tokens, vocabulary.get_mask(TokenType.NORMAL))
        self.scores = scores
        self._processor_class = SentencePieceProcessor
        self._prefix = SPACE_SYMBOL if vocabulary.space_prefix else ""
        byte_ids = vocabulary.get_ids_by_text(TokenType.BYTE)
        unknown_id = _MISSING_ID
        if len(byte_ids) < 256:
            unknown_id = vocabulary.get_ids_by_text(*CONTROL_TYPES).get("<unk>", _MISSING_ID)
        self._fallback_ids = [unknown_id, *(byte_ids.get(piece, unknown_id) for piece in _BYTE_PIECES)]

    def _normalize_segment(self, segment: str) -> str:
        return self._prefix + segment.replace(" ", SPACE_SYMBOL)

    def _build_encode_function(self, token_ids: list[int]) -> EncodeFunction:
        try:
            return self._load_processor(token_ids)
        except RuntimeError:
            # The library rejects pieces that are empty, duplicated or contain NUL. They are too rare to filter first.
            unique_ids = {self._tokens[token_id]: token_id for token_id in token_ids}
            valid_ids = [token_id for piece, token_id in unique_ids.items() if piece and "\0" not in piece]
            return self._load_processor(valid_ids)

    def _load_processor(self, token_ids: list[int]) -> EncodeFunction:
        pieces = [_UNKNOWN_PIECE, *_BYTE_PIECES, *map(self._tokens.__getitem__, token_ids)]
        type_counts = [1, len(_BYTE_PIECES), len(token_ids)]
        token_types = np.repeat([TokenType.UNKNOWN, TokenType.BYTE, TokenType.NORMAL], type_counts)
        model_ids = np.array(self._fallback_ids + token_ids)  # indexed by the library's id
        scores = self.scores[model_ids]  # the scores of fallback pieces are never read
        processor = self._processor_class(model_proto=serialize_pieces(pieces, scores, token_types) + _SERIALIZED_SPECS)

        def encode_segment(segment: str) -> list[int]:
            segment_ids = model_ids[processor.encode(self._normalize_segment(segment))].tolist()
            if _MISSING_ID in segment_ids:
                raise InputError("The text has a character for which this model has no token.")
            return segment_ids

        return encode_segment


def serialize_pieces(pieces: Sequence[str], scores: NDArray[np.floating], token_types: NDArray[np.integer]) -> bytes:
    """Return the serialized `pieces` fields of a SentencePiece ModelProto."""
    texts = list(map(str.encode, pieces))
    lengths = np.fromiter(map(len, texts), np.int32, len(texts))
    headers = np.empty(len(texts), _PIECE_HEADER)
    headers[["piece_tag", "score_tag", "type_tag", "text_tag"]] = (1 << 3 | 2, 2 << 3 | 5, 3 << 3 | 0, 1 << 3 | 2)
    headers["piece_length"] = _encode_padded_varints(lengths + _PIECE_HEADER.itemsize - 5)  # bytes after this field
    headers["text_length"] = _encode_padded_varints(lengths)
    headers["type"] = token_types
    with np.errstate(over="ignore"):
        headers["score"] = scores
    header_bytes = headers.view(f"V{_PIECE_HEADER.itemsize}").tolist()
    return b"".join(chain.from_iterable(zip(header_bytes, texts, strict=True)))


def read_protobuf_fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield (field number, value), where a varint is an int and any other value is bytes.

    Raises LookupError if `message` is malformed.
    """
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, offset = _read_varint(message, offset)
            yield field_number, value
            continue
        size, start = _read_varint(message, offset) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], offset)
        offset = start + size
        if offset > len(message):
            raise IndexError("the message is truncated")
        yield field_number, message[start:offset]


def _encode_padded_varints(values: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return [value_count, 4] bytes: seven bits each, least significant first, with bit 7 set on all but the last."""
    return np.stack([values | 0x80, values >> 7 | 0x80, values >> 14 | 0x80, values >> 21], axis=1) & 0xFF


def _read_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and the offset after it."""
    value = shift = 0
    while (byte := message[offset]) & 0x80 and shift < 64:
        value |= (byte & 0x7F) << shift
        offset += 1
        shift += 7
    return value | byte << shift, offset + 1
