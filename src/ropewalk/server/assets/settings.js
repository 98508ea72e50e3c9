// The settings dialog. Its fields are named as in the request, and an empty one selects the server's default.
// Nothing is stored before Done, so Cancel also undoes Reset.

import { getElement } from "./dom.js";
import { localSettings } from "./web-storage.js";

const dialog = getElement("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const numberFields = fields.filter((field) => field.dataset.max);
const getStoredValue = (field) => localSettings.getItem(field.name) ?? "";

/** Returns NaN for invalid text. A number input is not used, since browsers drop a decimal comma from one. */
function parseNumber(field) {
  const text = field.value.normalize("NFKC").trim();
  if (field.inputMode === "decimal") return /^(\d+[.,]?\d*|[.,]\d+)$/.test(text) ? Number(text.replace(",", ".")) : NaN;
  return /^(\d+|[1-9]\d{0,2}([., ']\d{3})+)$/.test(text) ? Number(text.replace(/\D/g, "")) : NaN;
}

function validateFields() {
  for (const field of numberFields) {
    const { min, max } = field.dataset;
    const value = parseNumber(field);
    const isValid = field.value.trim() === "" || (value >= Number(min) && value <= Number(max));
    const typeName = field.inputMode === "decimal" ? "a number" : "an integer";
    field.setCustomValidity(isValid ? "" : `Enter ${typeName} from ${min} to ${max}, or leave this empty.`);
  }
}

const applyTheme = (theme) => (document.documentElement.dataset.theme = theme);

function showValues(getValue) {
  for (const field of fields) field.value = getValue(field);
  validateFields();
  applyTheme(form.elements.theme.value);
}

export function getRequestOptions(supportsThinking) {
  const options = {};
  for (const field of fields) {
    const value = getStoredValue(field);
    if (value === "" || field.name === "theme" || (field.name === "reasoning_effort" && !supportsThinking)) continue;
    options[field.name] = numberFields.includes(field) ? Number(value) : value;
  }
  return options;
}

export function setThinkingVisible(supportsThinking) {
  form.elements.reasoning_effort.closest("label").hidden = !supportsThinking;
}

form.oninput = () => {
  validateFields();
  applyTheme(form.elements.theme.value);
};
form.onsubmit = () => {
  for (const field of fields) {
    const normalizedNumber = field.value.trim() && String(parseNumber(field));
    localSettings.setItem(field.name, numberFields.includes(field) ? normalizedNumber : field.value);
  }
};
dialog.onclose = () => dialog.open || showValues(getStoredValue);
getElement("reset-settings").onclick = () => showValues(() => "");
getElement("cancel-settings").onclick = () => dialog.close();
getElement("open-settings").onclick = () => {
  showValues(getStoredValue);
  dialog.showModal();
};
addEventListener("storage", () => dialog.open || showValues(getStoredValue)); // another tab's changes
showValues(getStoredValue);
