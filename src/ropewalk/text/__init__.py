"""Text processing: tokenizers, chat templates, output parsers, structured output and incremental detokenization."""

from ropewalk.text.chat.template import ChatTemplate
from ropewalk.text.detokenizer import IncrementalDetokenizer
from ropewalk.text.tokenizer.loader import load_tokenizer
from ropewalk.text.tokenizer.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "IncrementalDetokenizer", "Tokenizer", "load_tokenizer"]
