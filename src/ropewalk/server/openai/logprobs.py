"""The text and log-probabilities of /v1/completions choices, and vLLM's `prompt_logprobs`."""

from ropewalk.engine.model import Model
from ropewalk.engine.outputs import Reply, TokenLogprob
from ropewalk.server.openai.protocol import CompletionRequest
from ropewalk.server.output_collector import MIN_LOGPROB
from ropewalk.server.serialization import JsonObject
from ropewalk.server.service import Prompt
from ropewalk.server.token_text import decode_tokens, get_token_text


def format_prompt_logprobs(model: Model, output: Reply, top_count: int) -> list[JsonObject | None]:
    """Return, for each prompt token, it and its `top_count` alternatives by id. A rank beyond those is null."""

    def format_entry(entry: TokenLogprob) -> JsonObject:
        top = entry.top[:top_count]
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(top, 1)}
        return {
            str(token_id): {
                "logprob": max(MIN_LOGPROB, logprob),
                "rank": ranks.get(token_id),
                "decoded_token": get_token_text(model, token_id),
            }
            for token_id, logprob in ((entry.token, entry.logprob), *top)
        }

    return [format_entry(entry) if entry else None for entry in output.prompt_logprobs or ()]


class CompletionChoiceFormatter:
    """Formats the complete output, or the successive deltas, of one choice for `prompt`."""

    def __init__(self, model: Model, body: CompletionRequest, prompt: Prompt) -> None:
        self._model = model
        self._body = body
        self._pending_echo = prompt if body.echo else ""
        self._text_offset = len(prompt) if isinstance(prompt, str) and not body.echo else 0

    def format_output(self, output: Reply) -> JsonObject:
        """Return the element of `choices`, without its index."""
        body = self._body
        echo = self._pending_echo
        self._pending_echo = ""
        text = (echo if isinstance(echo, str) else decode_tokens(self._model, echo)) + output.text
        choice: JsonObject = {"text": text, "logprobs": None, "finish_reason": output.finish_reason}
        if body.is_scoring_request and not body.ignore_eos and self._model.tokenizer.end_ids & {*output.tokens}:
            choice["finish_reason"] = "stop"
        if body.logprobs is not None:
            entries: list[tuple[int, TokenLogprob | None]] = [(entry.token, entry) for entry in output.logprobs or ()]
            if body.echo and output.prompt_logprobs:
                entries[:0] = zip(output.prompt_tokens or (), output.prompt_logprobs, strict=True)
            choice["logprobs"] = self._format_logprobs(entries, has_text_prompt=isinstance(echo, str))
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = format_prompt_logprobs(self._model, output, body.prompt_logprobs)
        return choice

    def _format_logprobs(self, entries: list[tuple[int, TokenLogprob | None]], has_text_prompt: bool) -> JsonObject:
        tokens = [get_token_text(self._model, token_id) for token_id, _ in entries]
        text_offsets = []
        for token, (token_id, entry) in zip(tokens, entries, strict=True):
            text_offsets.append(self._text_offset)
            is_added_bos = has_text_prompt and entry is None and token_id == self._model.tokenizer.bos_id
            self._text_offset += 0 if is_added_bos else len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [entry and max(MIN_LOGPROB, entry.logprob) for _, entry in entries],
            "top_logprobs": [entry and self._format_alternatives(entry) for _, entry in entries],
            "text_offset": text_offsets,
        }

    def _format_alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """Tokens of incomplete UTF-8 share one text, for which the most probable is kept."""
        top = reversed(entry.top[: self._body.logprobs])
        return {get_token_text(self._model, token_id): max(MIN_LOGPROB, logprob) for token_id, logprob in top}
