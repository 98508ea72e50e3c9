// Renders the selected branch of a conversation, and scrolls to its end unless the user has scrolled up.

import { createElement, getElement } from "./dom.js";
import { isSentBefore } from "./message-tree.js";
import { createAssistantView, createFailureView, createUserView } from "./message-views.js";

const AUTO_SCROLL_MARGIN = 40; // pixels

export class Thread {
  #conversationId = null;
  #wasGenerating = false;
  #rows = []; // {messages, createView, views, element}; a row has two messages when they are compared
  #autoScroll = true;

  /** `actions` has `onEdit`, `onDelete`, `onSelect`, `onPrefer` and `onRegenerate(questionId, mayOmitImages)`. */
  constructor(actions) {
    this.actions = actions;
    const scroller = getElement("scroller");
    let lastScrollTop = 0;
    scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = scroller;
      const distanceToEnd = scrollHeight - scrollTop - clientHeight;
      if (scrollTop < lastScrollTop) this.#autoScroll = distanceToEnd < 1;
      else this.#autoScroll ||= distanceToEnd < AUTO_SCROLL_MARGIN;
      lastScrollTop = scrollTop;
    };
    const observer = new ResizeObserver(() => this.#scrollToEnd());
    observer.observe(scroller); // which shrinks under a notice, a long message or a phone's keyboard
    observer.observe(getElement("thread"));
  }

  render({ id, tree, isGenerating, streamingReplies }) {
    const rows = listRows(tree.getSelectedPath());
    const isRendered = (row, { messages, createView }) =>
      row?.createView === createView && row.messages.length === messages.length && row.messages[0] === messages[0];
    let unchangedCount = 0;
    while (unchangedCount < rows.length && isRendered(this.#rows[unchangedCount], rows[unchangedCount])) unchangedCount++;
    const focusedLabel = this.#rows[unchangedCount]?.element.querySelector(":focus")?.ariaLabel;
    for (const row of this.#rows.splice(unchangedCount)) row.element.remove();
    for (const { messages, createView } of rows.slice(unchangedCount)) {
      const views = messages.map((message) => createView(message, this.actions));
      const className = messages.length > 1 ? "comparison" : "";
      const element = createElement("div", { className }, ...views.map((view) => view.element));
      this.#rows.push({ messages, createView, views, element });
      getElement("thread").append(element);
    }
    rows.forEach(({ messages, selected, versions, isLeftOut }, rowIndex) =>
      messages.forEach((message, index) => {
        const state = { versions, isLeftOut, isGenerating, isSelected: message === selected };
        this.#rows[rowIndex].views[index].updateView({ ...state, isStreaming: streamingReplies.has(message) });
      }),
    );
    // Switching versions replaces the focused button.
    if (focusedLabel) this.#rows[unchangedCount]?.element.querySelector(`[aria-label="${focusedLabel}"]`)?.focus();
    if (id !== this.#conversationId || (isGenerating && !this.#wasGenerating)) {
      this.#autoScroll = true;
      this.#scrollToEnd();
    }
    this.#conversationId = id;
    this.#wasGenerating = isGenerating;
  }

  #scrollToEnd() {
    if (this.#autoScroll) getElement("scroller").scrollTop = getElement("scroller").scrollHeight;
  }
}

/** Returns a row for each message of `path`, and one after each turn whose last request failed. */
function listRows(path) {
  return path.flatMap(({ message, versions }, index) => {
    const isUser = message.role === "user";
    const next = path[index + 1]?.message;
    const row = {
      messages: versions.find((version) => version.includes(message)),
      createView: isUser ? createUserView : createAssistantView,
      selected: message,
      versions,
      isLeftOut: Boolean(next) && !isSentBefore(message, next),
    };
    const question = isUser ? message : path[index - 1].message;
    const endsTurn = !isUser || next?.role !== "assistant";
    const hasFailed = endsTurn && (question.failure || (isUser && !next));
    return hasFailed ? [row, { messages: [question], createView: createFailureView }] : [row];
  });
}
