// Each conversation's unsent text, images and edit. The key of a new chat is "".

import * as store from "./conversation-store.js";

// Drafts stay here until they are stored, so one survives a switch of chats even where storage fails.
const unsavedDrafts = new Map();

export const hasUnsavedDrafts = () => [...unsavedDrafts.values()].some(Boolean);

export const loadDraft = async (key) =>
  unsavedDrafts.has(key) ? unsavedDrafts.get(key) : store.loadDraft(key).catch(() => null);

export function saveDraft(key, draft) {
  unsavedDrafts.set(key, draft);
  const markSaved = () => unsavedDrafts.get(key) === draft && unsavedDrafts.delete(key);
  store.saveDraft(key, draft).then(markSaved, () => {}); // the page then asks before it unloads
}
