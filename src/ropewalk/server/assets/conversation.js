// One conversation: the operations on its messages, the replies being generated, and their persistence.

import { describeFailure, streamCompletion } from "./completion.js";
import * as store from "./conversation-store.js";
import { generateId, hasText, MessageTree } from "./message-tree.js";

const SAVE_INTERVAL_MS = 1000; // during generation
const MAX_TITLE_LENGTH = 80;

export class Conversation {
  saveError = null; // error message of the last save
  streamingReplies = new Set();
  #abortController = null;
  #generationPromise = Promise.resolve();
  #savePromise = Promise.resolve();
  #pendingSaveCount = 0;

  /** `listener` has `onChange`, `onConflict` (with another tab's write) and `onFailure`. Each receives this object. */
  constructor(listener, { id = generateId(), revision = 0, updated = 0, customTitle = "", messages = [] } = {}) {
    Object.assign(this, { listener, id, revision, updated, customTitle, tree: new MessageTree(messages) });
  }

  get title() {
    const text = this.customTitle || this.#selectedMessages[0]?.content.slice(0, 1000).trim().replace(/\s+/g, " ");
    return [...(text || (this.isEmpty ? "Empty chat" : "Image"))].slice(0, MAX_TITLE_LENGTH).join("");
  }

  get isEmpty() {
    return this.tree.messages.length === 0;
  }

  get isGenerating() {
    return this.#abortController !== null;
  }

  /** Whether this object has changes that are not in the store. */
  get isUnsaved() {
    return this.isGenerating || this.#pendingSaveCount > 0 || this.saveError !== null;
  }

  get lastModel() {
    return this.#selectedMessages.findLast((message) => message.model)?.model;
  }

  get #selectedMessages() {
    return this.tree.getSelectedPath().map((entry) => entry.message);
  }

  /** Adds a user message at the end, or as a new version of `editedMessage`, and returns it. */
  addQuestion({ content, pictures }, editedMessage) {
    const parentId = editedMessage ? editedMessage.parentId : (this.#selectedMessages.at(-1)?.id ?? null);
    return this.tree.addMessage(parentId, { role: "user", content, pictures });
  }

  /** Adds the user's text as a new, preferred version of `reply`. */
  correctReply(reply, content) {
    // A revised correction still corrects the model's reply.
    const { parentId, system, omitsImages, correctedId = reply.id } = reply;
    const fields = { role: "assistant", content, reasoning: "", ending: "stop", system, omitsImages, correctedId };
    this.preferReply(this.tree.addMessage(parentId, fields), true);
  }

  preferReply(reply, isPreferred) {
    this.tree.preferReply(reply, isPreferred);
    this.#enqueueSave();
  }

  selectMessage(message) {
    this.tree.selectMessage(message);
    this.#enqueueSave();
  }

  deleteMessage(message) {
    this.tree.removeMessage(message);
    this.#enqueueSave();
  }

  setTitle(title) {
    this.customTitle = title.trim();
    this.#enqueueSave();
  }

  /**
   * Generates a new version of the reply to `question` for each of `requests`, which are {options, supportsImages}.
   * Resolves to the replies that have text.
   */
  generateReplies(question, requests, mayOmitImages) {
    return (this.#generationPromise = this.#runGeneration(question, requests, mayOmitImages));
  }

  stopGeneration() {
    this.#abortController?.abort();
  }

  /** Stops generation, and resolves when all pending saves have finished. */
  async close() {
    this.stopGeneration();
    await this.#generationPromise;
    await this.#savePromise;
  }

  async #runGeneration(question, requests, mayOmitImages) {
    const { signal } = (this.#abortController = new AbortController());
    const history = this.tree.getHistory(question);
    const hasImages = history.some((message) => message.pictures?.length);
    mayOmitImages ||= history.some((message) => message.omitsImages); // the user has agreed earlier in this chat
    const comparisonId = requests.length > 1 ? generateId() : undefined;
    const replies = requests.map(({ options: { model, system }, supportsImages }) => {
      const fields = { role: "assistant", content: "", reasoning: "", ending: "interrupted", model, system };
      return this.tree.addMessage(question.id, { ...fields, comparisonId, omitsImages: hasImages && !supportsImages });
    });
    this.tree.selectMessage(replies[0]);
    this.streamingReplies = new Set(replies);
    this.updated = Date.now();
    delete question.failure;
    this.#enqueueSave();

    const errorMessages = [];
    const needsVision = !mayOmitImages && replies.some((reply) => reply.omitsImages);
    const streamReply = async (reply, index) => {
      try {
        await streamCompletion(reply, history, requests[index].options, signal, () => this.listener.onChange(this));
        if (!hasText(reply)) throw new Error("The model returned an empty reply.");
      } catch (error) {
        if (signal.aborted) reply.ending = "stopped";
        else errorMessages.push((comparisonId ? `${reply.model}: ` : "") + describeFailure(error));
      }
      this.streamingReplies.delete(reply);
      this.listener.onChange(this);
    };
    const saveTimer = setInterval(() => this.#enqueueSave(), SAVE_INTERVAL_MS);
    if (needsVision) errorMessages.push("This chat has an image. Choose a model that accepts images, and try again.");
    else await Promise.all(replies.map(streamReply));
    clearInterval(saveTimer);

    // Removing an empty reply selects the previous version again.
    for (const reply of replies) if (!hasText(reply)) this.tree.removeMessage(reply);
    if (errorMessages.length) question.failure = { message: errorMessages.join(" "), needsVision };
    this.streamingReplies.clear();
    this.#abortController = null;
    this.#enqueueSave();
    if (question.failure) this.listener.onFailure(this);
    return replies.filter(hasText);
  }

  #enqueueSave() {
    this.#pendingSaveCount++;
    this.#savePromise = this.#savePromise.then(async () => {
      const { id, revision, title, customTitle, updated } = this;
      const messages = this.tree.messages.filter((message) => message.role === "user" || hasText(message));
      const hasFailure = Boolean(this.#selectedMessages.findLast((message) => message.role === "user")?.failure);
      try {
        const stored = await store.saveConversation({ id, revision, title, customTitle, updated, hasFailure, messages });
        if (!stored) this.stopGeneration(); // another tab has deleted it
        Object.assign(this, stored, { saveError: null });
      } catch (error) {
        this.saveError = error.message || error.name;
      }
      this.#pendingSaveCount--;
      if (this.id !== id) this.listener.onConflict(this);
      this.listener.onChange(this);
    });
    this.listener.onChange(this);
  }
}
