// Exports all conversations as one JSON file, with images as data URLs, and imports such a file.

import * as store from "./conversation-store.js";
import { fromDataUrl, toDataUrl } from "./images.js";
import { generateId } from "./message-tree.js";

const FORMAT = "ropewalk-chats";
const VERSION = 1;

async function serializeConversation({ title, customTitle = "", updated, messages }) {
  const encodeImages = async (message) =>
    message.pictures ? { ...message, pictures: await Promise.all(message.pictures.map(toDataUrl)) } : message;
  return JSON.stringify({ title, customTitle, updated, messages: await Promise.all(messages.map(encodeImages)) });
}

const serializeStored = async () => Promise.all((await store.listConversations(true)).map(serializeConversation));

/** Returns the parts of the file. They are not joined, since the result could exceed the longest string. */
export async function exportChats() {
  const conversations = (await serializeStored()).map((json, index) => (index ? ",\n" : "\n") + json);
  return [`{"format": "${FORMAT}", "version": ${VERSION}, "conversations": [`, ...conversations, "\n]}\n"];
}

/** Adds the conversations of `file` that are not stored yet, and returns {addedCount, totalCount}. */
export async function importChats(file) {
  let conversations;
  try {
    const archive = JSON.parse(await file.text());
    if (archive.format !== FORMAT || archive.version !== VERSION) throw new TypeError("unknown format or version");
    conversations = archive.conversations.map(parseConversation);
  } catch (cause) {
    throw new Error(`${file.name} is not a file from Export chats, or is damaged. Nothing was imported.`, { cause });
  }
  const stored = new Set(await serializeStored());
  let addedCount = 0;
  for (const conversation of conversations) {
    if (stored.has(await serializeConversation(conversation))) continue;
    await store.saveConversation({ ...conversation, id: generateId(), revision: 0 });
    addedCount++;
  }
  return { addedCount, totalCount: conversations.length };
}

function validateTypes(object, types) {
  for (const [field, type] of Object.entries(types)) {
    const isAbsent = type.endsWith("?") && (object[field] ?? null) === null;
    if (!isAbsent && typeof object[field] !== type.replace("?", "")) throw new TypeError(`${field} is not a ${type}`);
  }
}

function parseConversation(conversation) {
  validateTypes(conversation, { title: "string", customTitle: "string", updated: "number" });
  const rolesById = new Map([[null, "root"]]);
  const messages = conversation.messages.map((message) => {
    validateTypes(message, { id: "string", content: "string", selectionOrder: "number", tokensPerSecond: "number?" });
    validateTypes(message, { model: "string?", system: "string?" });
    // Parents come first, which also excludes cycles.
    if (rolesById.has(message.id) || !rolesById.has(message.parentId)) throw new TypeError("invalid message tree");
    rolesById.set(message.id, message.role);
    if (message.role === "user") return { ...message, pictures: message.pictures.map(fromDataUrl) };
    if (message.role !== "assistant" || rolesById.get(message.parentId) !== "user") throw new TypeError("invalid role");
    validateTypes(message, { reasoning: "string", pictures: "undefined" });
    return message;
  });
  const { title, customTitle, updated } = conversation;
  return { title, customTitle, updated, messages };
}
