// Suggests models when the server has none, and downloads one.

import { pullModel } from "./api.js";
import { createButton, createElement, dismissNotice, getElement, showNotice } from "./dom.js";

const SUGGESTIONS = {
  "HuggingFaceTB/SmolLM2-360M-Instruct": "Small and fast, 0.7 GB",
  "HuggingFaceTB/SmolVLM-256M-Instruct": "Accepts images, 0.5 GB",
  "Qwen/Qwen3-1.7B": "Reasoning and tools, 4 GB",
};

/** Lists the suggestions. `onDownloaded(name)` is called when one is ready. */
export function setUpSuggestions(onDownloaded) {
  const items = Object.entries(SUGGESTIONS).map(([name, description]) => {
    const button = createButton("Download", async () => (await downloadModel(name)) && onDownloaded(name));
    button.ariaLabel = `Download ${name}`;
    const label = [createElement("strong", {}, name.split("/")[1]), createElement("small", {}, description)];
    return createElement("li", {}, createElement("span", {}, ...label), button);
  });
  getElement("suggested-models").replaceChildren(...items);
}

/** Resolves to whether the download succeeded. */
async function downloadModel(name) {
  const abortController = new AbortController();
  const progressBar = getElement("download-progress");
  const showProgress = (isDownloading) => {
    getElement("download").hidden = !isDownloading;
    getElement("suggested-models").hidden = isDownloading;
    getElement(isDownloading ? "cancel-download" : "text").focus();
  };
  getElement("cancel-download").onclick = () => abortController.abort();
  getElement("download-label").textContent = `Downloading ${name}`;
  progressBar.removeAttribute("value");
  dismissNotice("download");
  showProgress(true);
  try {
    const files = new Map();
    for await (const file of pullModel(name, abortController.signal)) {
      files.set(file.digest, file);
      const sumField = (field) => [...files.values()].reduce((sum, entry) => sum + entry[field], 0);
      Object.assign(progressBar, { max: sumField("total") || 1, value: sumField("completed") });
    }
    return true;
  } catch (error) {
    if (!abortController.signal.aborted) showNotice("download", error.message);
    return false;
  } finally {
    showProgress(false);
  }
}
