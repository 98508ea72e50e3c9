// A conversation's messages form a tree: an edit or a regeneration is a sibling of the message that it replaces.
//
// Messages are stored in IndexedDB and exported as they are, so these field names must not change:
//   any message   id, parentId (null at the root), role, content; selectionOrder (the highest sibling is shown)
//   user          pictures (Blobs); failure {message, needsVision} of the last request; joinsNext (see migrateMessages)
//   assistant     model, system, omitsImages, and the fields that `streamCompletion` lists; comparisonId (shared by
//                 replies generated side by side); correctedId (the reply that the user rewrote); isPreferred

export const generateId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const hasText = (message) => Boolean(message.content || message.reasoning);

/** Converts the linear list of store version 1, where consecutive user messages were sent as one. */
export function migrateMessages(messages) {
  const lastReplyIndex = messages.findLastIndex((message) => message.role === "assistant");
  return messages.map((message, index) => ({
    ...message,
    id: String(index),
    parentId: index ? String(index - 1) : null,
    selectionOrder: 0,
    ...(index < lastReplyIndex && message.role === "user" && messages[index + 1].role === "user" && { joinsNext: true }),
  }));
}

export class MessageTree {
  /** A parent precedes its children in `messages`. */
  constructor(messages = []) {
    this.messages = messages;
  }

  findMessage(id) {
    return this.messages.find((message) => message.id === id);
  }

  getSiblings({ parentId }) {
    return this.messages.filter((message) => message.parentId === parentId);
  }

  /** Returns the selected branch as [{message, versions}]. A version is one sibling, or two that are compared. */
  getSelectedPath() {
    const childrenByParent = Map.groupBy(this.messages, (message) => message.parentId);
    const path = [];
    let siblings = childrenByParent.get(null);
    while (siblings) {
      const message = siblings.reduce((best, next) => (next.selectionOrder > best.selectionOrder ? next : best));
      const versions = [...Map.groupBy(siblings, (sibling) => sibling.comparisonId ?? sibling.id).values()];
      path.push({ message, versions });
      siblings = childrenByParent.get(message.id);
    }
    return path;
  }

  /** Returns what the model receives for `question`: its ancestors without unanswered messages, then itself. */
  getHistory(question) {
    const messagesById = new Map(this.messages.map((message) => [message.id, message]));
    const history = [question];
    for (let child = question; child.parentId !== null; ) {
      const parent = messagesById.get(child.parentId);
      if (isSentBefore(parent, child)) history.push(parent);
      child = parent;
    }
    return history.reverse();
  }

  addMessage(parentId, fields) {
    const message = { id: generateId(), parentId, ...fields };
    this.selectMessage(message);
    this.messages.push(message);
    return message;
  }

  selectMessage(message) {
    message.selectionOrder = 1 + Math.max(0, ...this.getSiblings(message).map((sibling) => sibling.selectionOrder));
  }

  preferReply(reply, isPreferred) {
    for (const sibling of this.getSiblings(reply)) sibling.isPreferred = isPreferred && sibling === reply;
    this.selectMessage(reply);
  }

  /** Removes `message`, and the replies to it if it is the user's. Later messages move up, and stay selected. */
  removeMessage(message) {
    const isRemoved = (other) => other === message || (other.parentId === message.id && other.role === "assistant");
    const removedIds = new Set(this.messages.filter(isRemoved).map((removed) => removed.id));
    const nextMessage = this.getSelectedPath()
      .map((entry) => entry.message)
      .find((other) => !isRemoved(other) && removedIds.has(other.parentId));
    this.messages = this.messages.filter((other) => !isRemoved(other));
    for (const other of this.messages) if (removedIds.has(other.parentId)) other.parentId = message.parentId;
    if (nextMessage) this.selectMessage(nextMessage);
  }
}

/** Whether `message` is part of the history, given the message that follows it. */
export const isSentBefore = (message, next) =>
  message.role === "assistant" || next.role === "assistant" || Boolean(message.joinsNext);
