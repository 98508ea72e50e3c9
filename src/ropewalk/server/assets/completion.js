// Converts a message history to a request, and the server's chunks to an assistant message.

import { streamChat } from "./api.js";
import { toDataUrl } from "./images.js";

/**
 * Fills in `response` as chunks arrive: content, reasoning, and at the end usage, tokensPerSecond and
 * ending ("stop", "limit" or "context"). `options` are the request's fields, and `system`.
 */
export async function streamCompletion(response, history, { system, ...options }, signal, onProgress) {
  const messages = await toApiMessages(history, system, response.omitsImages);
  let firstTokenTime, lastTokenTime, finishReason;
  for await (const chunk of streamChat({ ...options, messages }, signal)) {
    const { delta, finish_reason } = chunk.choices[0] ?? {};
    finishReason ??= finish_reason;
    response.usage ??= chunk.usage;
    if (!delta?.content && !delta?.reasoning) continue;
    lastTokenTime = performance.now();
    firstTokenTime ??= lastTokenTime;
    response.content += delta.content ?? "";
    response.reasoning += delta.reasoning ?? "";
    onProgress();
  }
  const tokenCount = response.usage.completion_tokens;
  // Timing starts at the first token, which excludes model loading and prefill. A few milliseconds are only noise.
  const elapsedMs = lastTokenTime - firstTokenTime;
  if (elapsedMs > 20) response.tokensPerSecond = ((tokenCount - 1) * 1000) / elapsedMs;
  if (finishReason !== "length") response.ending = "stop";
  else response.ending = tokenCount === options.max_completion_tokens ? "limit" : "context";
}

/** Returns OpenAI's messages. Consecutive messages of one role, which only migrated chats have, become one. */
export async function toApiMessages(history, system, omitsImages) {
  const groups = [];
  for (const message of history) {
    if (groups.at(-1)?.[0].role === message.role) groups.at(-1).push(message);
    else groups.push([message]);
  }
  const messages = await Promise.all(groups.map((group) => toApiMessage(group, omitsImages)));
  return system ? [{ role: "system", content: system }, ...messages] : messages;
}

async function toApiMessage(group, omitsImages) {
  const text = group.map((message) => message.content).join("\n\n");
  const urls = await Promise.all(group.flatMap((message) => (omitsImages ? [] : (message.pictures ?? []))).map(toDataUrl));
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: group[0].role, content: images.length ? [...images, { type: "text", text }] : text };
}

/** Returns the message for a failed request, with advice in the page's terms. */
export function describeFailure(error) {
  if (error.code === "context_length_exceeded") {
    const sizes = error.message.split(/(?<=\.) /)[0]; // later sentences advise API clients
    return `${sizes} Shorten or delete this message or an earlier one, or start a new chat.`;
  }
  return error.status === 400 ? `${error.message} Edit or delete the message, or check Settings.` : error.message;
}
