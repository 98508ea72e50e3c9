// The message input: text, images (by button, paste or drop), and editing of an earlier message.

import { createElement, createIconButton, dismissNotice, getElement, showNotice } from "./dom.js";
import { createImageElement, readImage } from "./images.js";

const textArea = getElement("text");
const touchScreen = matchMedia("(hover: none)");
const EMPTY_DRAFT = { content: "", pictures: [], edit: null };
const NO_VISION_MESSAGE = "This model does not accept images. Choose one that does.";

export class Composer {
  #images = [];
  #edit = null; // {messageId, role, previousDraft}, where the last is what was typed before editing began
  #state = { isGenerating: false, supportsImages: false };

  /** `onSend(draft)` returns whether it was accepted. `onDraftChange(draft)` receives null for an empty one. */
  constructor({ onSend, onStop, onDraftChange }) {
    this.onDraftChange = onDraftChange;
    const form = getElement("composer");
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#state.isGenerating || this.isEmpty) return;
      if (this.#images.length && !this.#state.supportsImages) return showNotice("vision", NO_VISION_MESSAGE);
      if (onSend(this.#draft)) this.#endDraft();
    };
    textArea.oninput = () => this.#handleChange();
    textArea.onkeydown = (event) => {
      // A touch keyboard has no Shift+Enter, so Enter inserts a newline there.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || touchScreen.matches) return;
      event.preventDefault();
      form.requestSubmit();
    };
    addEventListener("keydown", (event) => {
      // During composition, Escape belongs to the input method.
      if (event.key !== "Escape" || event.isComposing || document.querySelector("dialog[open], :popover-open")) return;
      if (this.#state.isGenerating) onStop();
      else this.cancelEditing();
    });
    addEventListener("resize", () => this.#updateLayout());
    // Stop replaces Send, so it receives the second click of a double click.
    getElement("stop").onclick = (event) => event.detail < 2 && onStop();
    // A correction starts no generation, so the second click would send the draft that it had suspended.
    getElement("send").onclick = (event) => event.detail < 2;
    getElement("cancel-edit").onclick = () => this.cancelEditing();
    this.#addImageListeners();
    this.#updateLayout();
  }

  get isEmpty() {
    return textArea.value.trim() === "" && this.#images.length === 0;
  }

  get isEditing() {
    return this.#edit !== null;
  }

  setState(state) {
    this.#state = state;
    const visibleButton = getElement(state.isGenerating ? "stop" : "send");
    const hiddenButton = getElement(state.isGenerating ? "send" : "stop");
    if (document.activeElement === hiddenButton) this.focus();
    visibleButton.hidden = false;
    hiddenButton.hidden = true;
    getElement("attach").hidden = !state.supportsImages;
    if (state.supportsImages) dismissNotice("vision");
  }

  focus() {
    if (!touchScreen.matches) textArea.focus(); // an on-screen keyboard would cover the response
  }

  submitDraft() {
    getElement("composer").requestSubmit();
  }

  /** Shows a stored draft, or none. */
  showDraft(draft) {
    const { content, pictures, edit } = draft ?? EMPTY_DRAFT;
    this.#edit = edit;
    textArea.value = content;
    getElement("editing").hidden = !edit;
    getElement("editing-label").textContent = edit?.role === "assistant" ? "Correcting a reply" : "Editing a message";
    this.#setImages(pictures);
    for (const topic of ["images", "vision"]) dismissNotice(topic);
  }

  /** An edit in progress is suspended, like a draft, and resumes when this one ends. */
  startEditing({ id, role, content, pictures = [] }) {
    if (this.#edit?.messageId !== id) {
      this.showDraft({ content, pictures, edit: { messageId: id, role, previousDraft: this.#draft } });
      this.#handleChange();
    }
    textArea.focus();
  }

  cancelEditing() {
    if (this.isEditing) this.#endDraft();
  }

  get #draft() {
    return { content: textArea.value, pictures: this.#images, edit: this.#edit };
  }

  #endDraft() {
    this.showDraft(this.#edit?.previousDraft);
    this.#handleChange();
    this.focus();
  }

  #handleChange() {
    this.#updateLayout();
    this.onDraftChange(this.isEmpty && !this.isEditing ? null : this.#draft);
  }

  #updateLayout() {
    textArea.style.height = "auto";
    textArea.style.height = `${textArea.scrollHeight}px`;
    getElement("send").disabled = this.isEmpty;
  }

  #setImages(images) {
    this.#images = images;
    const items = images.map((image, index) => {
      const removeButton = createIconButton("close", `Remove image ${index + 1}`, () => {
        this.#setImages(images.toSpliced(index, 1));
        this.#handleChange();
        this.focus();
      });
      return createElement("li", {}, createImageElement(image, index), removeButton);
    });
    getElement("attachments").replaceChildren(...items);
    this.#updateLayout();
  }

  #addImageListeners() {
    const picker = getElement("files");
    getElement("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#attachImages([...picker.files]);
      picker.value = "";
    };
    addEventListener("paste", (event) => {
      // Office programs put an image of the copied text on the clipboard too.
      const { files, types } = event.clipboardData;
      if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#attachImages([...files]);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#attachImages([...event.dataTransfer.files]);
      });
    }
  }

  async #attachImages(files) {
    if (this.#edit?.role === "assistant") return showNotice("images", "A reply cannot have images.");
    if (!this.#state.supportsImages) return showNotice("vision", NO_VISION_MESSAGE);
    const results = await Promise.allSettled(files.map(readImage));
    this.#setImages([...this.#images, ...results.flatMap((result) => result.value ?? [])]);
    this.#handleChange();
    const errorMessages = results.flatMap((result) => result.reason?.message ?? []);
    if (errorMessages.length) showNotice("images", errorMessages.join(" "));
    else dismissNotice("images");
  }
}
