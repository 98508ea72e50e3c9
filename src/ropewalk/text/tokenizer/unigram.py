"""SentencePiece's Unigram model, through the `tokenizers` library: the split of each word with the best total score."""

import numpy as np
from numpy.typing import NDArray

from ropewalk.text.tokenizer.bpe import translate_library_errors
from ropewalk.text.tokenizer.encoder import EncodeFunction, Encoder
from ropewalk.text.tokenizer.tokenizer import TokenType, Vocabulary

_UNKNOWN_TOKEN = " "  # occurs in no word


class UnigramEncoder(Encoder):
    """`charsmap` is SentencePiece's compiled normalization table, or empty. Whitespace only separates words."""

    def __init__(self, vocabulary: Vocabulary, scores: NDArray[np.floating], unknown_id: int, charsmap: bytes) -> None:
        from tokenizers import normalizers, pre_tokenizers

        mask = vocabulary.get_mask(TokenType.NORMAL)
        super().__init__(vocabulary.tokens, mask)
        self.scores = scores
        self.unknown_id = unknown_id
        self.charsmap = charsmap
        self._min_score = float(scores[mask].min(initial=0))
        with translate_library_errors():
            self._normalizer = normalizers.Precompiled(charsmap) if charsmap else normalizers.Sequence([])
        prefix_words = pre_tokenizers.Metaspace(prepend_scheme="always" if vocabulary.space_prefix else "never")
        self._pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), prefix_words])

    @translate_library_errors()
    def _normalize_segment(self, segment: str) -> str:
        words = self._pre_tokenizer.pre_tokenize_str(self._normalizer.normalize_str(segment))
        return "".join(word for word, _ in words)

    def _build_encode_function(self, token_ids: list[int]) -> EncodeFunction:
        from tokenizers import Tokenizer, models

        # The library derives the score of an unknown character from the lowest one, which a partial index may lack.
        pieces = zip(map(self._tokens.__getitem__, token_ids), self.scores[token_ids].tolist(), strict=True)
        with translate_library_errors():
            tokenizer = Tokenizer(models.Unigram([(_UNKNOWN_TOKEN, self._min_score), *pieces], unk_id=0))
        tokenizer.normalizer = self._normalizer
        tokenizer.pre_tokenizer = self._pre_tokenizer
        model_ids = np.array([self.unknown_id, *token_ids])  # indexed by the library's id

        @translate_library_errors()
        def encode_segment(segment: str) -> list[int]:
            segment_ids: list[int] = model_ids[tokenizer.encode(segment, add_special_tokens=False).ids].tolist()
            return segment_ids

        return encode_segment
