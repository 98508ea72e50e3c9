// The page's entry point. The URL fragment is the id of the open conversation.

import { Composer } from "./composer.js";
import * as store from "./conversation-store.js";
import { Conversation } from "./conversation.js";
import "./data-dialog.js";
import { announceStatus, dismissNotice, getElement, showNotice } from "./dom.js";
import { hasUnsavedDrafts, loadDraft, saveDraft } from "./drafts.js";
import { setUpSuggestions } from "./model-download.js";
import * as models from "./models.js";
import { getRequestOptions, setThinkingVisible } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Thread } from "./thread.js";
import { localSettings } from "./web-storage.js";

const RENDER_INTERVAL_MS = 50; // not every frame: the browser and the model often share their cores
const SAVE_FAILED_MESSAGE = "This browser could not save a chat, so it will be lost with this tab";

// These stay in memory when another conversation is opened, for example while they are still generating.
const unsavedConversations = new Set();
const findInMemory = (id) => [current, ...unsavedConversations].find((conversation) => conversation.id === id);
const listener = {
  onChange(conversation) {
    if (conversation.isUnsaved) unsavedConversations.add(conversation);
    else unsavedConversations.delete(conversation);
    renderTimer ??= setTimeout(renderPage, RENDER_INTERVAL_MS);
  },
  onConflict(conversation) {
    showNotice("conflict", "Another tab changed this chat too. Both versions are kept in the list.");
    if (conversation === current) history.replaceState(null, "", `#${current.id}`);
  },
  onFailure(conversation) {
    if (conversation === current) return;
    const openChat = () => (location.hash = conversation.id);
    showNotice(`failure-${conversation.id}`, `A reply in “${conversation.title}” failed.`, { Open: openChat });
  },
};
let current = new Conversation(listener);
let renderTimer = null;
let reportedSaveError; // so that a dismissed notice does not reappear

// A chat gets its fragment with its first message, so a new chat's draft has the key "".
const getDraftKey = () => (current.revision || current.isUnsaved ? current.id : "");
const sidebar = new Sidebar({ onRename: renameConversation, onDelete: deleteConversation });
const composer = new Composer({
  onSend: sendDraft,
  onStop: () => current.stopGeneration(),
  onDraftChange: (draft) => saveDraft(getDraftKey(), draft),
});
const thread = new Thread({
  onEdit: (message) => composer.startEditing(message),
  onDelete: deleteMessage,
  onSelect: (message) => current.selectMessage(message),
  onPrefer: (reply) => current.preferReply(reply, !reply.isPreferred),
  onRegenerate: regenerateReply,
});

function renderPage() {
  clearTimeout(renderTimer);
  renderTimer = null;
  const saveError = [...unsavedConversations].find((conversation) => conversation.saveError)?.saveError;
  if (!saveError) dismissNotice("save");
  else if (saveError !== reportedSaveError) showNotice("save", `${SAVE_FAILED_MESSAGE}: ${saveError}`);
  reportedSaveError = saveError;

  const hasCapability = (capability) => models.getSelectedModels().some((name) => models.hasCapability(name, capability));
  composer.setState({ isGenerating: current.isGenerating, supportsImages: hasCapability("vision") });
  setThinkingVisible(hasCapability("thinking"));
  getElement("suggestions").hidden = !models.isListEmpty();
  const generating = [...unsavedConversations].filter((conversation) => conversation.isGenerating);
  sidebar.setState({ currentId: current.id, generatingIds: generating.map((conversation) => conversation.id) });
  thread.render(current);
  document.title = current.isEmpty ? "ropewalk" : `${current.title} · ropewalk`;
}

/** Returns whether the draft was accepted. */
function sendDraft(draft) {
  const editedMessage = current.tree.findMessage(draft.edit?.messageId);
  if (editedMessage?.role === "assistant") {
    current.correctReply(editedMessage, draft.content);
    return true;
  }
  if (!requireModel()) {
    getElement("waiting").hidden = false;
    return false;
  }
  if (!getDraftKey()) {
    saveDraft("", null);
    history.pushState(null, "", `#${current.id}`);
  }
  generateReplies(current.addQuestion(draft, editedMessage));
  return true;
}

function regenerateReply(questionId, mayOmitImages) {
  composer.focus();
  if (!current.isGenerating && requireModel()) generateReplies(current.tree.findMessage(questionId), mayOmitImages);
}

/** Returns whether a model is selected. If not, reloading the list reports the reason. */
function requireModel() {
  if (models.getSelectedModels().length === 0) models.refreshModels();
  return models.getSelectedModels().length > 0;
}

function generateReplies(question, mayOmitImages) {
  const requests = models.getSelectedModels().map((model) => ({
    options: { model, ...getRequestOptions(models.hasCapability(model, "thinking")) },
    supportsImages: models.hasCapability(model, "vision"),
  }));
  announceStatus("Writing a reply");
  const announceReplies = (replies) => announceStatus(replies.map((reply) => reply.content).join("\n"));
  current.generateReplies(question, requests, mayOmitImages).then(announceReplies);
  renderPage();
}

function deleteMessage(message) {
  if (!confirm(`Delete this ${message.role === "user" ? "message and the replies to it" : "reply"} permanently?`)) return;
  current.deleteMessage(message);
  composer.focus();
}

/** Returns the model that the user chose in the open chat, or else the one that replied last. */
function getPreferredModel() {
  const wasChosenHere = localSettings.getItem("model-chat") === current.id;
  return wasChosenHere ? localSettings.getItem("model") : current.lastModel;
}

async function openConversation() {
  const id = location.hash.slice(1);
  const stored = await loadConversation(id);
  const inMemory = findInMemory(id);
  const draft = await loadDraft(inMemory || stored ? id : "");
  if (id !== location.hash.slice(1)) return; // another conversation was opened in the meantime
  current = inMemory ?? new Conversation(listener, stored);
  getElement("waiting").hidden = true;
  dismissNotice(`failure-${id}`);
  composer.showDraft(draft);
  composer.focus();
  models.selectModel(getPreferredModel());
  renderPage();
}

// The sidebar reports an unreadable store.
const loadConversation = (id) => store.loadConversation(id).catch(() => undefined);

/** Applies another tab's changes to the open conversation, unless that would discard changes of this tab. */
async function syncConversation(id) {
  const stored = await loadConversation(id);
  if (id !== current.id) return;
  if (!stored) {
    current.stopGeneration();
    showNotice("deleted", "The open chat was deleted in another tab.");
    history.replaceState(null, "", "#");
  } else if (current.isUnsaved) return;
  current = new Conversation(listener, stored);
  renderPage();
}

async function renameConversation(id, title) {
  const stored = await loadConversation(id);
  (findInMemory(id) ?? (stored && new Conversation(listener, stored)))?.setTitle(title);
}

async function deleteConversation(id) {
  const conversation = findInMemory(id);
  await conversation?.close();
  unsavedConversations.delete(conversation);
  await store.deleteConversation(id).catch((error) => {
    showNotice("store", `The chat could not be deleted: ${error.message}`);
  });
  if (id === current.id) location.replace("#");
  composer.focus();
}

setUpSuggestions(async (name) => {
  await models.refreshModels(name);
  if (!getElement("waiting").hidden) composer.submitDraft();
});
store.events.addEventListener("change", ({ detail }) => {
  if (detail.fromOtherTab && detail.id === current.id) syncConversation(detail.id);
  sidebar.render();
});
models.events.addEventListener("change", renderPage);
models.events.addEventListener("choose", () => localSettings.setItem("model-chat", current.id));
addEventListener("hashchange", openConversation);
addEventListener("beforeunload", (event) => {
  if (unsavedConversations.size > 0 || hasUnsavedDrafts()) event.preventDefault();
});

await openConversation();
models.refreshModels(getPreferredModel());
