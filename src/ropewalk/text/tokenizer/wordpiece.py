"""BERT's WordPiece, through the `tokenizers` library.

Token texts use GGUF's notation: `▁play` starts a word, and `ing` (`##ing` in BERT's notation) continues one.
"""

from ropewalk.text.tokenizer.encoder import EncodeFunction, Encoder
from ropewalk.text.tokenizer.tokenizer import SPACE_SYMBOL, TokenType, Vocabulary

_CONTINUATION_PREFIX = "##"
_UNKNOWN_TOKEN = " "  # occurs in no word


def convert_to_gguf_token(token: str) -> str:
    """Convert a token text from BERT's notation to GGUF's."""
    return token.removeprefix(_CONTINUATION_PREFIX) if token.startswith(_CONTINUATION_PREFIX) else SPACE_SYMBOL + token


class WordPieceEncoder(Encoder):
    """`lowercase` and `strip_accents` configure BERT's normalizer. A word with no encoding becomes `unknown_id`."""

    def __init__(self, vocabulary: Vocabulary, unknown_id: int, lowercase: bool, strip_accents: bool) -> None:
        from tokenizers import normalizers, pre_tokenizers

        super().__init__(vocabulary.tokens, vocabulary.get_mask(TokenType.NORMAL, TokenType.USER_DEFINED))
        self.unknown_id = unknown_id
        self.lowercase = lowercase
        self.strip_accents = strip_accents
        self._normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
        self._pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def _normalize_segment(self, segment: str) -> str:
        words = self._pre_tokenizer.pre_tokenize_str(self._normalizer.normalize_str(segment))
        return "".join(SPACE_SYMBOL + word for word, _ in words)

    def _build_encode_function(self, token_ids: list[int]) -> EncodeFunction:
        from tokenizers import Tokenizer, models

        gguf_texts = (self._tokens[token_id] for token_id in token_ids)
        bert_texts = (text[1:] if text.startswith(SPACE_SYMBOL) else _CONTINUATION_PREFIX + text for text in gguf_texts)
        ids_by_text = dict(zip(bert_texts, token_ids, strict=True)) | {_UNKNOWN_TOKEN: self.unknown_id}
        tokenizer = Tokenizer(models.WordPiece(ids_by_text, unk_token=_UNKNOWN_TOKEN))
        tokenizer.normalizer = self._normalizer
        tokenizer.pre_tokenizer = self._pre_tokenizer
        return lambda segment: tokenizer.encode(segment, add_special_tokens=False).ids
