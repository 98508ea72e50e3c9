"""The route handlers of /tokenize, /detokenize, /tokenizer_info and /infill."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from fastapi import APIRouter, Request, Response

from ropewalk.engine.model import Model
from ropewalk.errors import InputError
from ropewalk.server.api import API
from ropewalk.server.extensions.infill import iter_infill_chunks
from ropewalk.server.extensions.protocol import DetokenizeRequest, InfillRequest, TokenizeRequest
from ropewalk.server.openai.errors import format_error
from ropewalk.server.preparation import estimate_preparation_bytes
from ropewalk.server.protocol import read_body
from ropewalk.server.request_context import RequestContext, get_request_context
from ropewalk.server.serialization import JsonObject, build_json_response, build_sse_response, format_sse_event
from ropewalk.server.service import GenerationRequest, ModelSelector, validate_prompt_size
from ropewalk.server.token_text import decode_tokens, get_token_text

router = APIRouter()

EXTENSIONS_API = API(
    routers=[router],
    matches_request=lambda path, _: path.startswith(("/tokenize", "/detokenize", "/infill")),
    format_error=format_error,
)


@router.post("/tokenize")
async def tokenize_text(request: Request) -> Response:
    """Return the token ids of a text, or of the prompt that messages render to."""
    context, body = await read_body(request, TokenizeRequest)
    if [body.content, body.prompt, body.messages].count(None) != 2:
        raise InputError("The body needs exactly one of content, prompt and messages.")
    selector = await _select_model(context, body.model)
    if body.messages is None:
        model = await context.service.acquire_model(context, selector)
        estimated_bytes = estimate_preparation_bytes([body.content, body.prompt])
        token_ids = await context.service.preparation.run_job(estimated_bytes, partial(_encode_text, model, body))
    else:
        messages = [message.to_dict() for message in body.messages]
        generation = GenerationRequest(selector, messages=messages, options=body.to_engine_options())
        model, token_ids = await context.service.tokenize_chat(context, generation)

    def build_response() -> Response:
        fields: JsonObject = {"tokens": token_ids, "count": len(token_ids), "max_model_len": model.info.context}
        if body.with_pieces:
            fields["tokens"] = [{"id": token_id, "piece": get_token_text(model, token_id)} for token_id in token_ids]
        if body.return_token_strs:
            fields["token_strs"] = [get_token_text(model, token_id) for token_id in token_ids]
        return build_json_response(fields)

    return await context.service.preparation.run_job(estimate_preparation_bytes(token_ids), build_response)


@router.post("/detokenize")
async def detokenize_ids(request: Request) -> Response:
    """Return the text of token ids, as both llama.cpp's `content` and vLLM's `prompt`."""
    context, body = await read_body(request, DetokenizeRequest)
    model = await context.service.acquire_model(context, await _select_model(context, body.model))
    decode = partial(decode_tokens, model, body.tokens)
    text = await context.service.preparation.run_job(estimate_preparation_bytes(body.tokens), decode)
    return build_json_response({"content": text, "prompt": text})


@router.get("/tokenizer_info")
async def get_tokenizer_info(request: Request) -> Response:
    """Return the special tokens and the chat template, under the keys of a tokenizer_config.json."""
    context = get_request_context(request.scope)
    selector = await _select_model(context, request.query_params.get("model"))
    model = await context.service.acquire_model(context, selector)
    entry = await context.service.find_entry(context, selector.name)
    description = await asyncio.to_thread(context.service.registry.get_description, entry)
    tokenizer = model.tokenizer
    special_ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    return build_json_response(
        {key: None if token_id is None else get_token_text(model, token_id) for key, token_id in special_ids.items()}
        | {
            "add_bos_token": tokenizer.encode("") != [],
            "vocab_size": model.info.vocabulary,
            "model_max_length": model.info.context,
            "chat_template": description.template,
        }
    )


@router.post("/infill")
async def fill_in_middle(request: Request) -> Response:
    """Generate the text between a prefix and a suffix."""
    context, body = await read_body(request, InfillRequest)
    selector = await _select_model(context, body.model)
    collector = await context.service.start_generation(context, body.to_generation_request(selector.name))

    async def stream_events() -> AsyncIterator[str]:
        try:
            async for chunk in iter_infill_chunks(body, collector):
                # Clients read no content from the last event.
                parts = (
                    [{"content": chunk["content"], "stop": False}, chunk | {"content": ""}]
                    if chunk["stop"]
                    else [chunk]
                )
                yield "".join(map(format_sse_event, parts))
        except Exception as error:
            yield format_sse_event(format_error(context.record_error(error)))

    if body.stream:
        return build_sse_response(stream_events())
    chunks = [chunk async for chunk in iter_infill_chunks(body, collector)]
    return build_json_response(chunks[-1] | {"content": "".join(chunk["content"] for chunk in chunks)})


async def _select_model(context: RequestContext, model_name: str | None) -> ModelSelector:
    return ModelSelector(model_name or await asyncio.to_thread(context.service.registry.find_default_name))


def _encode_text(model: Model, body: TokenizeRequest) -> list[int]:
    text = body.content or body.prompt or ""
    validate_prompt_size(model, len(text))
    if body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens:
        return model.tokenize(text, body.parse_special)
    tokenizer = model.tokenizer
    if body.parse_special:
        return tokenizer.encode_parts(tokenizer.special_tokens.split_text(text), add_bos=False)
    return tokenizer.encode_plain_text(text)[len(tokenizer.encode("")) :]
