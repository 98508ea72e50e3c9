"""A mock server for the chat page. Tests enqueue each response delta, so that none depends on timing."""

import asyncio
import json
import queue
import socket
import threading
from collections import defaultdict

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from ropewalk.server.chat_page import build_page_response, page_router

MODELS = {  # name: (parent, capabilities)
    "embedder": ("", ["embedding"]),
    "plain": ("", ["completion"]),
    "pirate": ("plain", ["completion"]),
    "multimodal": ("", ["completion", "vision", "thinking"]),
}


class MockChatServer:
    def __init__(self):
        self.models = dict(MODELS)
        self.api_key = None
        self.next_error = None  # if set, the next chat request fails with this error object
        self.requests = []
        self.client_disconnected = threading.Event()  # set if the client disconnects during a response
        self._events = defaultdict(queue.SimpleQueue)  # by model; a model without a queue reads the one of None
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"
        self._server = uvicorn.Server(
            uvicorn.Config(self._build_app(), log_level="critical", timeout_graceful_shutdown=1)
        )
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))
        self._thread.start()

    def close(self):
        self._server.should_exit = True
        self._thread.join()

    def send_event(self, event, model=None):
        self._events[model].put(event)

    def send_delta(self, text, field="content", model=None):
        self.send_event({"choices": [{"delta": {field: text}, "finish_reason": None}]}, model)

    def finish_response(self, text="", finish_reason="stop", token_count=7, model=None):
        self.send_delta(text, model=model)
        self.send_event({"choices": [{"delta": {}, "finish_reason": finish_reason}]}, model)
        self.send_event({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": token_count}}, model)
        self.send_event("[DONE]", model)
        self.send_event(None, model)

    def close_stream(self):
        self.send_event(None)

    async def _stream_events(self, model, line_format):
        events = self._events[model if model in self._events else None]
        try:
            while True:
                while events.empty():
                    await asyncio.sleep(0.005)
                if (event := events.get()) is None:
                    return
                yield line_format.format(event if isinstance(event, str) else json.dumps(event))
        except asyncio.CancelledError:
            self.client_disconnected.set()
            raise

    def _build_app(self):
        app = FastAPI()
        app.include_router(page_router)
        app.get("/")(build_page_response)

        @app.get("/api/tags")
        def list_models(request: Request):
            if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
                return JSONResponse({"error": "unauthorized"}, 401)
            return {
                "models": [
                    {"name": name, "details": {"parent_model": parent}, "capabilities": capabilities}
                    for name, (parent, capabilities) in self.models.items()
                ]
            }

        @app.post("/api/pull")
        def pull_model(body: dict):
            self.models[body["model"]] = "", ["completion"]
            return StreamingResponse(self._stream_events(None, "{}\n"))

        @app.post("/v1/chat/completions")
        def create_chat_completion(body: dict, request: Request):
            self.requests.append(body | {"authorization": request.headers.get("authorization")})
            error = self.next_error
            self.next_error = None
            if error:
                return JSONResponse({"error": error}, 400)
            return StreamingResponse(self._stream_events(body["model"], "data: {}\n\n"), media_type="text/event-stream")

        return app
