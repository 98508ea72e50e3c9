// Model and adapter selection. The server lists an adapter as a model whose parent is its base.

import { listModels } from "./api.js";
import { createElement, dismissNotice, getElement, showNotice } from "./dom.js";
import { localSettings } from "./web-storage.js";

const CAPABILITY_LABELS = { vision: "images", tools: "tools", thinking: "reasoning" };
const MAX_LABEL_LENGTH = 28;

const baseSelect = getElement("model");
const adapterSelect = getElement("adapter");
const comparedSelect = getElement("compared-model");
const compareButton = getElement("compare");
let models = null; // maps a name to {parent, capabilities}, once the server has answered

/** Fires "change" when the list or the selection has changed, and "choose" when the user changed the selection. */
export const events = new EventTarget();

export const isListEmpty = () => models?.size === 0;

/** Returns no name, one, or the two that are compared. */
export const getSelectedModels = () =>
  [adapterSelect.value || baseSelect.value, !comparedSelect.hidden && comparedSelect.value].filter(Boolean);

export const hasCapability = (name, capability) => models?.get(name)?.capabilities.includes(capability) ?? false;

/** Selects the model or adapter `name`, if the server has it. */
export function selectModel(name) {
  if (!models?.has(name)) return;
  const { parent } = models.get(name);
  baseSelect.value = baseSelect.title = parent || name;
  const adapterNames = listNames().filter((adapter) => models.get(adapter).parent === baseSelect.value);
  adapterSelect.replaceChildren(new Option("No adapter", ""), ...adapterNames.map(createOption));
  adapterSelect.value = parent && name;
  adapterSelect.hidden = adapterNames.length === 0;
  getElement("capabilities").textContent = describeCapabilities(name);
  events.dispatchEvent(new Event("change"));
}

/** Reloads the model list, and selects `preferredName` if it is listed. */
export async function refreshModels(preferredName) {
  try {
    const entries = (await listModels()).filter((entry) => entry.capabilities.includes("completion"));
    const getParent = ({ details }) => entries.find((entry) => entry.name === details.parent_model)?.name ?? "";
    models = new Map(entries.map((entry) => [entry.name, { parent: getParent(entry), ...entry }]));
  } catch (error) {
    return showNotice("models", error.message, { "Try again": () => refreshModels(preferredName) });
  }
  dismissNotice("models");
  const baseNames = listNames().filter((name) => !models.get(name).parent);
  const candidates = [preferredName, getSelectedModels()[0], localSettings.getItem("model"), ...baseNames];
  baseSelect.replaceChildren(...createOptionGroups(baseNames));
  comparedSelect.replaceChildren(...createOptionGroups(listNames()));
  adapterSelect.replaceChildren();
  baseSelect.hidden = adapterSelect.hidden = compareButton.hidden = isListEmpty();
  selectModel(candidates.find((name) => models.has(name)));
  setComparedModel(localSettings.getItem("compared-model"));
}

const listNames = () => [...models.keys()];

function describeCapabilities(name) {
  const labels = Object.entries(CAPABILITY_LABELS).filter(([capability]) => hasCapability(name, capability));
  return ["Text", ...labels.map(([, label]) => label)].join(", ");
}

function createOptionGroups(names) {
  const groups = [...Map.groupBy(names, describeCapabilities)];
  return groups.map(([label, group]) => createElement("optgroup", { label }, ...group.map(createOption)));
}

/** Long names differ at their end, in size or quantization, so the owner and the middle are dropped first. */
function createOption(name) {
  const shortenName = (fullName) => {
    const label = fullName.length > MAX_LABEL_LENGTH ? fullName.split("/").at(-1) : fullName;
    return label.length > MAX_LABEL_LENGTH ? `${label.slice(0, 10)}…${label.slice(11 - MAX_LABEL_LENGTH)}` : label;
  };
  const isAmbiguous = listNames().some((other) => other !== name && shortenName(other) === shortenName(name));
  return createElement("option", { value: name, title: name }, isAmbiguous ? name : shortenName(name));
}

/** Starts comparing with `name`, or stops if the server has no such model. */
function setComparedModel(name) {
  comparedSelect.hidden = !models.has(name);
  compareButton.ariaPressed = String(models.has(name));
  if (models.has(name)) comparedSelect.value = name;
  events.dispatchEvent(new Event("change"));
}

function chooseComparedModel(name) {
  localSettings.setItem("compared-model", name);
  setComparedModel(name);
}

baseSelect.onchange = adapterSelect.onchange = ({ target }) => {
  selectModel(target.value || baseSelect.value);
  localSettings.setItem("model", getSelectedModels()[0]);
  events.dispatchEvent(new Event("choose"));
};
comparedSelect.onchange = () => chooseComparedModel(comparedSelect.value);
compareButton.onclick = () => {
  const [name] = getSelectedModels();
  const adapter = listNames().find((other) => models.get(other).parent === name);
  const otherModel = models.get(name).parent || adapter || listNames().find((other) => other !== name) || name;
  chooseComparedModel(comparedSelect.hidden ? otherModel : null);
};
