// The dialog that exports and imports chats, and exports training data.

import { exportChats, importChats } from "./chat-archive.js";
import { buildDatasets } from "./dataset.js";
import { downloadFile, getElement } from "./dom.js";

/** Returns an event handler that shows the text that `action` resolves to, or its error. */
const reportResult = (action) => async () => {
  const result = getElement("data-result");
  try {
    Object.assign(result, { textContent: (await action()) ?? "", className: "wide" });
  } catch (error) {
    Object.assign(result, { textContent: error.message, className: "wide error" });
  }
};

async function showDatasets() {
  const datasets = await buildDatasets();
  for (const name of ["supervised", "preference"]) {
    const records = datasets[name];
    const button = getElement(`export-${name}`);
    button.textContent = `Export ${name} data (${records.length})`;
    button.disabled = records.length === 0;
    button.onclick = () => downloadFile(`${name}.jsonl`, records.map((record) => `${JSON.stringify(record)}\n`));
  }
  const count = datasets.incompleteCount;
  return count ? `Incomplete replies left out of the supervised data: ${count}. Correct one to include it.` : "";
}

const filePicker = getElement("chat-file");
getElement("open-data").onclick = reportResult(() => {
  getElement("data").showModal();
  return showDatasets();
});
getElement("export-chats").onclick = reportResult(async () => downloadFile("ropewalk-chats.json", await exportChats()));
getElement("import-chats").onclick = () => filePicker.click();
filePicker.onchange = reportResult(async () => {
  const [file] = filePicker.files;
  filePicker.value = "";
  const { addedCount, totalCount } = await importChats(file);
  await showDatasets();
  return `Imported ${addedCount} of ${totalCount} chats.${addedCount < totalCount ? " The others were here already." : ""}`;
});
