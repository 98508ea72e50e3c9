// The elements of one message. A view is {element, updateView(state)}, and is updated in place, so that focus, a
// selection or an open "Reasoning" survives. `state` is {versions, isGenerating, isStreaming, isLeftOut, isSelected}.

import { createButton, createCopyButton, createElement, createIconButton } from "./dom.js";
import { createImageElement } from "./images.js";
import { MarkdownView } from "./markdown.js";

const ENDING_MESSAGES = {
  stopped: "Stopped.",
  interrupted: "This reply is not complete.",
  limit: "Cut off at the “Max tokens” setting.",
  context: "Cut off: the model's context is full. Start a new chat to go on.",
};
const COLLAPSED_LENGTH = 1000; // characters
const COLLAPSED_LINE_COUNT = 12;

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Returns the row of buttons under a message, with `children` between the version switch and Edit. */
function createToolbar(message, actions, editLabel, ...children) {
  let versions, index;
  const selectVersion = (step) => {
    const version = versions[(index + step + versions.length) % versions.length];
    actions.onSelect(version.reduce((best, next) => (next.selectionOrder > best.selectionOrder ? next : best)));
  };
  const counter = createElement("span");
  const previousButton = createIconButton("previous", "Previous version", () => selectVersion(-1));
  const nextButton = createIconButton("next", "Next version", () => selectVersion(1));
  const versionSwitch = createElement("span", { className: "versions" }, previousButton, counter, nextButton);
  const editButton = createIconButton("edit", editLabel, () => actions.onEdit(message));
  const deleteButton = createIconButton("delete", "Delete message", () => actions.onDelete(message));
  const element = createElement("div", { className: "actions" }, versionSwitch, ...children, editButton, deleteButton);

  function updateView(state) {
    versions = state.versions;
    index = versions.findIndex((version) => version.includes(message));
    setText(counter, `${index + 1}/${versions.length}`);
    versionSwitch.hidden = versions.length < 2 || versions[index][0] !== message;
    element.classList.toggle("inactive", state.isGenerating);
  }
  return { element, updateView };
}

export function createUserView(message, actions) {
  const preview = message.content.slice(0, COLLAPSED_LENGTH).split("\n", COLLAPSED_LINE_COUNT).join("\n").toWellFormed();
  const isLong = preview.length < message.content.length;
  const bubble = createElement("div", { className: "bubble", dir: "auto", hidden: !message.content });
  const expandButton = createButton("", () => setExpanded(expandButton.ariaExpanded !== "true"));
  function setExpanded(isExpanded) {
    bubble.textContent = isLong && !isExpanded ? `${preview}…` : message.content;
    Object.assign(expandButton, { textContent: isExpanded ? "Show less" : "Show all", ariaExpanded: isExpanded });
  }
  setExpanded(false);
  expandButton.hidden = !isLong;
  const toolbar = createToolbar(message, actions, "Edit", expandButton);
  const note = createElement("p", { className: "ending" }, "This has no reply, so it is left out of later requests.");
  const images = createElement("div", { className: "images" }, ...message.pictures.map(createImageElement));
  const parts = [images, bubble, note, toolbar.element];

  function updateView(state) {
    toolbar.updateView(state);
    note.hidden = !state.isLeftOut;
  }
  return { element: createElement("article", { className: "user", ariaLabel: "You" }, ...parts), updateView };
}

export function createAssistantView(message, actions) {
  const reasoningView = new MarkdownView();
  const contentView = new MarkdownView();
  const heading = createElement("p", { className: "compared-name" }, message.model ?? "");
  const summary = createElement("summary");
  const reasoning = createElement("details", { className: "reasoning" }, summary, reasoningView.element);
  const ending = createElement("p", { className: "ending" });
  const statistics = createElement("span", { className: "statistics" });
  const preferButton = createIconButton("prefer", "Prefer this reply", () => actions.onPrefer(message));
  const regenerateButton = createIconButton("regenerate", "Regenerate", () => actions.onRegenerate(message.parentId));
  const copyButton = createCopyButton("Copy", () => message.content);
  const toolbar = createToolbar(message, actions, "Correct", preferButton, copyButton, regenerateButton);
  toolbar.element.append(statistics);
  const parts = [heading, reasoning, contentView.element, ending, toolbar.element];
  const element = createElement("article", { className: "assistant", ariaLabel: "Reply" }, ...parts);

  function updateView(state) {
    toolbar.updateView(state);
    element.ariaBusy = String(state.isStreaming);
    element.classList.toggle("selected", state.isSelected);
    preferButton.ariaPressed = String(Boolean(message.isPreferred));
    setText(summary, state.isStreaming && !message.content ? "Thinking…" : "Reasoning");
    reasoning.hidden = !message.reasoning;
    reasoningView.render(message.reasoning);
    contentView.render(message.content);
    setText(ending, state.isStreaming ? "" : (ENDING_MESSAGES[message.ending] ?? ""));
    setText(statistics, formatStatistics(message));
  }
  return { element, updateView };
}

/** The view of a request for `question` that failed or was stopped before its first token. */
export function createFailureView(question, actions) {
  const text = createElement("span", { role: "alert" });
  const retryButton = createButton("Try again", () => actions.onRegenerate(question.id));
  const textOnlyButton = createButton("Send without images", () => actions.onRegenerate(question.id, true));
  const element = createElement("div", {}, text, textOnlyButton, retryButton);

  function updateView({ isGenerating }) {
    element.className = question.failure ? "notice" : "notice neutral";
    setText(text, question.failure?.message ?? "This message has no reply.");
    retryButton.hidden = isGenerating;
    textOnlyButton.hidden = isGenerating || !question.failure?.needsVision;
  }
  return { element, updateView };
}

function formatStatistics({ model, usage, tokensPerSecond, omitsImages, correctedId }) {
  const count = usage && `${usage.completion_tokens} ${usage.completion_tokens === 1 ? "token" : "tokens"}`;
  const speed = tokensPerSecond && `${tokensPerSecond.toFixed(tokensPerSecond < 100 ? 1 : 0)} tokens/s`;
  const parts = [correctedId ? "Your correction" : model, count, speed, omitsImages && "without images"];
  return parts.filter(Boolean).map((part) => part.replace(" ", "\u00a0")).join(" · ");
}
