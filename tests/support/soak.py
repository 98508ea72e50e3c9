"""A soak test: many clients send mixed requests, and each response is compared with the Python API's."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest

from support.polling import wait_until

_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
_REQUEST_TYPES = (
    "chat",
    "chat stream",
    "completion",
    "responses",
    "anthropic",
    "ollama chat",
    "ollama generate",
    "schema",
    "embed",
    "invalid",
)


def run_soak_test(
    server, model, embedder, client_count, request_count, variant_count, sample=lambda: None, extra_requests=None
):
    """Send `request_count` requests, with `variant_count` distinct prompts, to the server's "model" and "embedder".

    Every tenth request is one of `extra_requests`, which maps names to functions of a seeded random generator.
    Return the number of requests of each type, and the result of `sample()` after every tenth of the run.
    """
    texts = [
        f"Question {variant}: what comes after {'one, two, ' * (variant % 7)}{variant}?"
        for variant in range(variant_count)
    ]
    chats = [[{"role": "user", "content": text}] for text in texts]
    variant_options = [{"max_tokens": 4 + variant % 9, "seed": variant} for variant in range(variant_count)]
    chat_texts = [model.chat(chat, **options).text for chat, options in zip(chats, variant_options, strict=True)]
    completion_texts = [
        model.generate(text, **options).text for text, options in zip(texts, variant_options, strict=True)
    ]
    json_texts = [
        model.chat(chat, json_schema=_SCHEMA, **options).text
        for chat, options in zip(chats, variant_options, strict=True)
    ]
    embeddings = embedder.embed(texts)
    samples = []
    create = server.openai.chat.completions.create
    response_format = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}

    def send_request(request_index):
        if request_index % (request_count // 10) == 0:
            samples.append(sample())
        rng = random.Random(request_index)
        request_type = "cancelled" if request_index % 10 == 9 else rng.choice(_REQUEST_TYPES)
        if extra_requests and request_index % 10 == 4:
            request_type = rng.choice(list(extra_requests))
            extra_requests[request_type](rng)
            return request_type
        variant = rng.randrange(variant_count)
        body = {"model": "model", "messages": chats[variant], **variant_options[variant]}
        options = {"num_predict": variant_options[variant]["max_tokens"], "seed": variant}
        match request_type:
            case "cancelled":  # a unique prompt, so that the prefix cache keeps evicting
                unique_messages = [{"role": "user", "content": f"{request_index} {texts[variant]}"}]
                with create(
                    model="model", messages=unique_messages, stream=True, extra_body={"ignore_eos": True}
                ) as stream:
                    for _ in zip(range(rng.randrange(4)), stream, strict=False):
                        pass
            case "chat":
                assert create(**body).choices[0].message.content == chat_texts[variant]
            case "chat stream":
                assert (
                    "".join(chunk.choices[0].delta.content or "" for chunk in create(**body, stream=True))
                    == chat_texts[variant]
                )
            case "completion":
                assert (
                    server.openai.completions.create(model="model", prompt=texts[variant], **variant_options[variant])
                    .choices[0]
                    .text
                    == completion_texts[variant]
                )
            case "responses":
                limits = {"max_output_tokens": options["num_predict"], "extra_body": {"seed": variant}}
                assert (
                    server.openai.responses.create(model="model", input=texts[variant], **limits).output_text
                    == chat_texts[variant]
                )
            case "anthropic":
                message = server.anthropic.messages.create(
                    model="model",
                    messages=chats[variant],
                    max_tokens=options["num_predict"],
                    extra_body={"seed": variant},
                )
                assert message.content[0].text == chat_texts[variant]
            case "ollama chat":
                with closing(server.ollama.chat("model", chats[variant], stream=True, options=options)) as stream:
                    assert "".join(chunk.message.content for chunk in stream) == chat_texts[variant]
            case "ollama generate":
                assert server.ollama.generate("model", texts[variant], options=options).response == chat_texts[variant]
            case "schema":
                assert create(**body, response_format=response_format).choices[0].message.content == json_texts[variant]
            case "embed":
                np.testing.assert_array_equal(
                    server.ollama.embed("embedder", texts[variant]).embeddings, embeddings[variant : variant + 1]
                )
            case "invalid":
                with pytest.raises(openai.BadRequestError):
                    create(**body, top_p=7)
        return request_type

    with ThreadPoolExecutor(client_count) as executor:
        type_counts = Counter(executor.map(send_request, range(request_count)))
    wait_until(lambda: server.get_metric("ropewalk_requests_running") == 0)
    assert 'status="5' not in server.http.get("/metrics").text
    return type_counts, [*samples, sample()]
