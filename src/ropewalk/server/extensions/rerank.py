"""The rerank route, in the form that Cohere's and Jina's clients use."""

import asyncio
import secrets
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import BeforeValidator

from ropewalk.errors import ContextLengthError
from ropewalk.server.api import API
from ropewalk.server.embedding_inputs import add_input_usage
from ropewalk.server.errors import CONTEXT_LENGTH_EXCEEDED, APIError
from ropewalk.server.generation_fields import CacheFields
from ropewalk.server.openai.errors import format_error
from ropewalk.server.preparation import estimate_preparation_bytes
from ropewalk.server.protocol import BoundedList, ModelName, PositiveInt32, read_body
from ropewalk.server.request_context import RequestContext
from ropewalk.server.serialization import build_large_json_response
from ropewalk.server.service import ModelSelector

_PATHS = ("/rerank", "/v1/rerank", "/v2/rerank")
_BATCH_SIZE = 256  # pairs scored between checks for a disconnected client

router = APIRouter()
RERANK_API = API(routers=[router], matches_request=lambda path, _: path in _PATHS, format_error=format_error)


def _unwrap_document(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and "text" in document else document


class RerankRequest(CacheFields):
    """The body of /v1/rerank."""

    model: ModelName | None = None
    query: str
    documents: BoundedList[Annotated[str, BeforeValidator(_unwrap_document)]]
    top_n: PositiveInt32 | None = None
    return_documents: bool = True
    truncation: Literal["auto", "disabled"] | bool | None = None
    max_tokens_per_doc: PositiveInt32 | None = None

    unsupported_fields: ClassVar = {
        "rank_fields": "Send each document as one text.",
        "max_chunks_per_doc": "Split long documents, and send the chunks.",
        "instruction": "Put it in the query.",
        "truncate_prompt_tokens": 'Send "truncation": "auto".',
    }
    neutral_values: ClassVar = {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1,)}


async def rerank_documents(request: Request) -> Response:
    """Return `documents` in descending order of their relevance to `query`."""
    context, body = await read_body(request, RerankRequest)
    try:
        scores, truncated_count = await _score_documents(context, body)
    except ContextLengthError as error:
        hint = 'Here that is "truncation": "auto", or --truncate-embeddings when the server is started.'
        raise APIError(400, f"{error} {hint}", CONTEXT_LENGTH_EXCEEDED) from None
    relevance_scores = np.exp(-np.logaddexp(0, -scores.astype(np.float64)))  # the sigmoid, without overflow
    results = (
        {"index": index, "relevance_score": float(relevance_scores[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), context.usage.prompt_tokens)
    if truncated_count:
        usage |= {"dropped_tokens": context.usage.dropped_tokens, "truncated_documents": truncated_count}
    header = {"id": f"rerank-{secrets.token_hex(12)}", "model": context.model_name, "usage": usage}
    return await build_large_json_response(header, "results", results)


async def _score_documents(context: RequestContext, body: RerankRequest) -> tuple[NDArray[np.float32], int]:
    """Return the raw scores and the number of truncated pairs, and add the token counts to `context.usage`."""
    service = context.service
    name = body.model or await asyncio.to_thread(service.registry.find_default_name, "rerank")
    model = await service.acquire_model(context, ModelSelector(name))
    truncate = service.config.truncate_embeddings or body.max_tokens_per_doc is not None
    truncate = truncate if body.truncation is None else body.truncation in (True, "auto")
    scores = np.empty(len(body.documents), np.float32)
    truncated_count = 0
    for start in range(0, len(scores) or 1, _BATCH_SIZE):  # an empty list still validates the model and the query
        documents = body.documents[start : start + _BATCH_SIZE]
        names = [f"documents[{index}]" for index in range(start, start + len(documents))]
        encode_pairs = partial(model.encode_pairs, body.query, documents, truncate, body.max_tokens_per_doc, names)
        estimated_bytes = estimate_preparation_bytes([body.query, max(documents, key=len, default="")])
        pairs = await service.preparation.run_job(estimated_bytes, encode_pairs)
        scores[start : start + len(pairs)] = await asyncio.to_thread(
            model.score_pairs, pairs, **body.get_cache_options()
        )
        truncated_count += sum(pair.dropped_token_count > 0 for pair in pairs)
        context.usage = add_input_usage(context.usage, pairs)
    return scores, truncated_count


for _path in _PATHS:
    router.add_api_route(_path, rerank_documents, methods=["POST"])
