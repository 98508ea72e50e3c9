// The HTTP client. Every failure becomes an Error whose message can be shown to the user unchanged.

import { getElement } from "./dom.js";
import { sessionSettings } from "./web-storage.js";

const UNREACHABLE_MESSAGE = "The server does not answer. Check that ropewalk serve is still running.";
const DISCONNECTED_MESSAGE = "The connection to the server broke before it had finished.";

let apiKey = sessionSettings.getItem("key");
let pendingKeyPrompt = null; // concurrent requests that get status 401 share one prompt

export const listModels = async () => (await (await sendRequest("api/tags")).json()).models;

/** Yields the chunks of a chat completion. */
export async function* streamChat(body, signal) {
  const streamOptions = { stream: true, stream_options: { include_usage: true } };
  for await (const line of streamLines("v1/chat/completions", { ...body, ...streamOptions }, signal)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw createApiError(chunk.error);
    yield chunk;
  }
}

/** Downloads `model` to the server, and yields {digest, completed, total} for each file as it progresses. */
export async function* pullModel(model, signal) {
  for await (const line of streamLines("api/pull", { model }, signal)) {
    const update = JSON.parse(line);
    if (update.error) throw createApiError(update.error);
    if (update.status === "success") return;
    if (update.digest) yield update;
  }
}

/** Yields the non-empty lines of a response. The caller returns at its last line, so the stream's end is an error. */
async function* streamLines(path, body, signal) {
  const response = await sendRequest(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(DISCONNECTED_MESSAGE);
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    yield* lines.filter(Boolean);
  }
}

// `error` is an object from OpenAI's routes, and text from Ollama's.
const createApiError = (error, status) => Object.assign(new Error(error.message ?? error), { code: error.code, status });

async function sendRequest(path, body, signal) {
  while (true) {
    const sentKey = apiKey;
    const headers = { "Content-Type": "application/json", ...(sentKey && { Authorization: `Bearer ${sentKey}` }) };
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(path, options).catch((cause) => {
      throw new Error(UNREACHABLE_MESSAGE, { cause });
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw createApiError(error ?? `The server answered with status ${response.status}.`, response.status);
    }
    if (apiKey === sentKey) await (pendingKeyPrompt ??= promptForApiKey().finally(() => (pendingKeyPrompt = null)));
  }
}

async function promptForApiKey() {
  const dialog = getElement("api-key");
  const form = dialog.querySelector("form");
  getElement("api-key-error").hidden = !apiKey;
  form.elements.key.ariaInvalid = String(Boolean(apiKey));
  form.reset();
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  if (!dialog.returnValue) throw new Error("This server needs an API key.");
  apiKey = form.elements.key.value.trim();
  sessionSettings.setItem("key", apiKey);
}
