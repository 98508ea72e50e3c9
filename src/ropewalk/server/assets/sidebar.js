// The searchable list of stored conversations. Each is a link, so Back and "open in a new tab" work.

import * as store from "./conversation-store.js";
import { createElement, createIconButton, getElement, showNotice } from "./dom.js";

const searchInput = getElement("search");
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

export class Sidebar {
  #state = { currentId: null, generatingIds: [] };
  #renderedKey = "";
  #renderCount = 0;

  /** `actions` has the callbacks `onRename(id, title)` and `onDelete(id)`. */
  constructor(actions) {
    this.actions = actions;
    searchInput.oninput = () => this.render();
    // On a narrow screen the list is a drawer, which closes when a link is clicked.
    getElement("sidebar").onclick = ({ target }) => {
      if (target.closest("a")) getElement("sidebar").togglePopover(false);
    };
  }

  setState(state) {
    if (JSON.stringify(state) === JSON.stringify(this.#state)) return;
    this.#state = state;
    this.render();
  }

  async render() {
    const renderIndex = ++this.#renderCount;
    const conversations = await findConversations(normalizeText(searchInput.value.trim()));
    if (renderIndex !== this.#renderCount) return;
    const { currentId, generatingIds } = this.#state;
    const rows = conversations.map(({ id, title, updated, hasFailure }) => {
      const status = generatingIds.includes(id) ? "Generating" : hasFailure ? "Failed" : "";
      return { id, title, status, date: formatDate(updated), isCurrent: id === currentId };
    });
    getElement("no-matches").hidden = rows.length > 0 || !searchInput.value;
    // A reply is saved every second, and rebuilding the list would remove the keyboard focus from it.
    if (JSON.stringify(rows) === this.#renderedKey) return;
    this.#renderedKey = JSON.stringify(rows);
    const items = [...Map.groupBy(rows, (row) => row.date)].flatMap(([date, group]) => [
      createElement("li", { className: "date" }, date),
      ...group.map((row) => this.#createItem(row)),
    ]);
    getElement("conversations").replaceChildren(...items);
  }

  #createItem({ id, title, status, isCurrent }) {
    const link = createElement("a", { href: `#${id}`, title, ariaCurrent: isCurrent ? "page" : null }, title);
    const markProperties = { className: `mark ${status.toLowerCase()}`, role: "img", title: status, ariaLabel: status };
    const renameButton = createIconButton("edit", `Rename “${title}”`, () => {
      const newTitle = prompt("Name of this chat", title);
      if (newTitle !== null) this.actions.onRename(id, newTitle);
    });
    const confirmDeletion = () => confirm(`Delete “${title}” permanently?`) && this.actions.onDelete(id);
    const deleteButton = createIconButton("delete", `Delete “${title}”`, confirmDeletion);
    return createElement("li", {}, link, status && createElement("span", markProperties), renameButton, deleteButton);
  }
}

async function findConversations(query) {
  const conversations = await store.listConversations(query !== "").catch((error) => {
    showNotice("store", `This browser cannot read the stored chats: ${error.message}`);
    return [];
  });
  if (!query) return conversations;
  const containsQuery = (text) => normalizeText(text).includes(query);
  return conversations.filter(({ title, messages }) => [title, ...messages.map((m) => m.content)].some(containsQuery));
}

function formatDate(timestamp) {
  const getMidnight = (time) => new Date(time).setHours(0, 0, 0, 0);
  const dayCount = Math.round((getMidnight(Date.now()) - getMidnight(timestamp)) / 86_400_000);
  return ["Today", "Yesterday"][dayCount] ?? new Date(timestamp).toLocaleDateString(undefined, { dateStyle: "medium" });
}
