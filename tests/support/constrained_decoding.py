"""Constrained decoding without a model: tokens are sampled at random or taken from a given text."""

import json
from functools import cache

import numpy as np

from ropewalk.text import IncrementalDetokenizer
from ropewalk.text.detokenizer import merge_tool_call_deltas
from ropewalk.text.parsers.reasoning import THINK_TAG_PARSER
from ropewalk.text.parsers.tool_calls import HERMES_TOOL_PARSER
from ropewalk.text.structured.matcher import TokenTrie
from ropewalk.text.structured.params import StructuredOutputParams
from ropewalk.text.tokenizer.tokenizer import TokenType
from support.vocabularies import (
    BPE_NORMAL,
    SPM_TOKEN_TYPES,
    SPM_TOKENS,
    make_bpe_tokenizer,
    make_sentencepiece_tokenizer,
)

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
# Tokens that cross the boundaries between markers and JSON elements.
_SPANNING_TOKENS = ['{"', '":', '",', '"}', "}}", ">Ċ", ">{", ">,", "ĊĊ", "name", "</", "think", "tool", "_call"]


def _make_marker_tokenizer(markers, marker_type):
    control = ["<|begin|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    normal = BPE_NORMAL + _SPANNING_TOKENS
    token_types = [TokenType.CONTROL] * len(control) + [marker_type] * len(markers) + [TokenType.NORMAL] * len(normal)
    return make_bpe_tokenizer(control, tokens=control + markers + normal, token_type=np.array(token_types))


TOKENIZERS = {
    "plain": _make_marker_tokenizer([], TokenType.USER_DEFINED),  # markers are ordinary text
    "added": _make_marker_tokenizer(MARKERS, TokenType.USER_DEFINED),
    "control": _make_marker_tokenizer(MARKERS, TokenType.CONTROL),
    "sentencepiece": make_sentencepiece_tokenizer(
        tokens=[*SPM_TOKENS, "<pad>"],
        token_type=np.array([*SPM_TOKEN_TYPES, TokenType.UNUSED]),
        scores=np.zeros(len(SPM_TOKENS) + 1),
    ),
}


@cache
def get_token_trie(tokenizer_name, extra_token_count=0):
    tokenizer = TOKENIZERS[tokenizer_name]
    return TokenTrie(tokenizer, len(tokenizer) + extra_token_count)


def unpack_bitmask(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


class ConstrainedDecoder:
    def __init__(
        self,
        tokenizer_name="plain",
        reasoning_state="none",
        tool_parser=HERMES_TOOL_PARSER,
        reasoning_parser=THINK_TAG_PARSER,
        stop=(),
        **options,
    ):
        params = StructuredOutputParams(options)
        output_format = params.build_output_format(reasoning_state, tool_parser, reasoning_parser)
        self.tokenizer = TOKENIZERS[tokenizer_name]
        self.constraint = params.build_constraint(
            lambda: get_token_trie(tokenizer_name), reasoning_state, tool_parser, reasoning_parser
        )
        self.detokenizer = IncrementalDetokenizer(self.tokenizer, stop, output_format)

    def push_token(self, token_id):
        self.constraint.accept_token(token_id)
        self.detokenizer.push_token(token_id)

    def push_text(self, text, avoid_marker_tokens=False):
        """Push `text` as the longest allowed tokens. Return False if the constraint rejects it."""
        remaining = text.encode()
        excluded_ids = self.tokenizer.output_markers.values() if avoid_marker_tokens else ()
        while remaining:
            ids_by_bytes = {
                self.tokenizer.get_output_bytes(token_id): token_id
                for token_id in self.get_allowed_ids()
                if token_id not in excluded_ids
            }
            prefix = max((token for token in ids_by_bytes if remaining.startswith(token)), key=len, default=b"")
            if not prefix:
                return False
            self.push_token(ids_by_bytes[prefix])
            remaining = remaining.removeprefix(prefix)
        return True

    def accepts_output(self, text):
        """Return whether `text` is allowed as the complete output."""
        return self.push_text(text) and self.tokenizer.end_ids <= set(self.get_allowed_ids())

    def get_allowed_ids(self):
        mask = self.constraint.compute_token_mask()
        return list(range(len(self.tokenizer))) if mask is None else unpack_bitmask(mask).tolist()

    def sample_output(self, seed):
        """Sample until the output ends, with an increasing bias towards closing tokens, and return `take_output()`."""
        rng = np.random.default_rng(seed)
        token_ids = range(len(self.tokenizer))
        is_closing = np.array([self.tokenizer.get_token_bytes(token_id)[:1] in b'",]}' for token_id in token_ids])
        for step in range(3000):
            if self.constraint.finished:
                break
            allowed_ids = np.array(self.get_allowed_ids())
            weights = 1 + is_closing[allowed_ids] * max(0, step - 25)
            token_id = int(rng.choice(allowed_ids, p=weights / weights.sum()))
            if token_id in self.tokenizer.end_ids:
                break
            assert self.tokenizer.get_output_bytes(token_id), f"control token {token_id} was allowed"
            self.push_token(token_id)
        else:
            raise AssertionError(f"The output does not terminate: {self.detokenizer.take_delta(final=True)}")
        return self.take_output()

    def take_output(self):
        """Return the text, the reasoning, and (name, arguments) for each tool call."""
        text, reasoning, deltas = self.detokenizer.take_delta(final=True)
        calls = [call["function"] for call in merge_tool_call_deltas(deltas)]
        return text, reasoning, [(call["name"], json.loads(call["arguments"])) for call in calls]
