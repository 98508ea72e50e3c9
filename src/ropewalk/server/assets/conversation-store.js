// Stores conversations in IndexedDB. Summaries are separate from messages, so that listing reads no message.
// Version 2 adds drafts and deletions, and turns each list of messages into a tree.

import { dismissNotice, showNotice } from "./dom.js";
import { generateId, migrateMessages } from "./message-tree.js";

const VERSION = 2;
const STORE_NAMES = ["summaries", "messages", "drafts", "deletions"]; // each is keyed by conversation id
const tabChannel = new BroadcastChannel("conversations");

/** Fires "change", with the detail {id, fromOtherTab}, when any tab has saved or deleted a conversation. */
export const events = new EventTarget();
const dispatchChange = (id, fromOtherTab) =>
  events.dispatchEvent(new CustomEvent("change", { detail: { id, fromOtherTab } }));
tabChannel.onmessage = ({ data }) => dispatchChange(data, true);

function awaitRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

let databasePromise = null;

async function openDatabase() {
  const request = indexedDB.open("ropewalk", VERSION);
  request.onblocked = () => showNotice("upgrade", "Close or reload this page's other tabs to open your chats.");
  request.onupgradeneeded = () => upgradeDatabase(request.result, request.transaction);
  const database = await awaitRequest(request);
  dismissNotice("upgrade");
  // It closes when the user clears the site's data, and must close for a later version to upgrade.
  database.onclose = database.onversionchange = () => {
    database.close();
    databasePromise = null;
  };
  return database;
}

/** Runs in one transaction, so a failure leaves the previous version intact. */
function upgradeDatabase(database, transaction) {
  for (const name of STORE_NAMES) if (!database.objectStoreNames.contains(name)) database.createObjectStore(name);
  transaction.objectStore("messages").openCursor().onsuccess = ({ target: { result: cursor } }) => {
    cursor?.update(migrateMessages(cursor.value));
    cursor?.continue();
  };
}

/** Calls `callback` with the object stores by name, and resolves to its result once the transaction has committed. */
async function runTransaction(mode, callback) {
  databasePromise ??= openDatabase().catch((error) => {
    databasePromise = null;
    throw error;
  });
  const transaction = (await databasePromise).transaction(STORE_NAMES, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = Object.fromEntries(STORE_NAMES.map((name) => [name, transaction.objectStore(name)]));
  const [value] = await Promise.all([callback(stores), committed]);
  return value;
}

function broadcastChange(id) {
  tabChannel.postMessage(id);
  dispatchChange(id, false);
}

/** Returns the summaries, newest first. With `includeMessages`, each also has its `messages`. */
export async function listConversations(includeMessages = false) {
  const conversations = await runTransaction("readonly", async (stores) => {
    const summaries = await awaitRequest(stores.summaries.getAll());
    return includeMessages ? Promise.all(summaries.map((summary) => readMessages(stores, summary))) : summaries;
  });
  return conversations.sort((a, b) => b.updated - a.updated);
}

async function readMessages(stores, summary) {
  return summary && { ...summary, messages: await awaitRequest(stores.messages.get(summary.id)) };
}

export const loadConversation = (id) =>
  runTransaction("readonly", async (stores) => readMessages(stores, await awaitRequest(stores.summaries.get(id))));

/**
 * Returns the stored {id, revision}, or null if the conversation has been deleted. If another tab has saved since
 * `revision` was read, its version stays, and this one gets a new id.
 */
export async function saveConversation({ id, revision, messages, ...summary }) {
  const stored = await runTransaction("readwrite", async (stores) => {
    if (await awaitRequest(stores.deletions.get(id))) return null;
    const latest = await awaitRequest(stores.summaries.get(id));
    const version = { id: latest && latest.revision !== revision ? generateId() : id, revision: revision + 1 };
    stores.messages.put(messages, version.id);
    stores.summaries.put({ ...summary, ...version }, version.id);
    return version;
  });
  broadcastChange(stored?.id ?? id);
  return stored;
}

export async function deleteConversation(id) {
  await runTransaction("readwrite", ({ summaries, messages, drafts, deletions }) => {
    for (const store of [summaries, messages, drafts]) store.delete(id);
    deletions.put(true, id); // so that another tab's pending save cannot restore it
  });
  broadcastChange(id);
}

export const loadDraft = (id) => runTransaction("readonly", ({ drafts }) => awaitRequest(drafts.get(id)));

/** Stores `draft`, or removes the stored one if it is null. */
export const saveDraft = (id, draft) =>
  runTransaction("readwrite", ({ drafts }) => awaitRequest(draft ? drafts.put(draft, id) : drafts.delete(id)));
