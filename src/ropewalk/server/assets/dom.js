// Shared DOM utilities. Strings only ever become text nodes.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function createIcon(iconName) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS(getElement("icons").namespaceURI, tag));
  use.setAttribute("href", `#icon-${iconName}`);
  svg.ariaHidden = "true";
  svg.append(use);
  return svg;
}

export function createIconButton(iconName, label, onclick) {
  const properties = { type: "button", className: "icon", title: label, ariaLabel: label, onclick };
  return createElement("button", properties, createIcon(iconName));
}

export function createCopyButton(label, getText) {
  const button = createIconButton("copy", label, async () => {
    try {
      await copyToClipboard(getText());
    } catch (error) {
      showNotice("copy", `The browser did not allow copying: ${error.message}`);
      return;
    }
    announceStatus("Copied");
    button.replaceChildren(createIcon("done"));
    setTimeout(() => button.replaceChildren(createIcon("copy")), 1500);
  });
  return button;
}

async function copyToClipboard(text) {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine, such as a phone, browsers offer only `execCommand`.
  const focusedElement = document.activeElement;
  const textArea = createElement("textarea", { value: text, readOnly: true });
  document.body.append(textArea);
  textArea.select();
  document.execCommand("copy");
  textArea.remove();
  focusedElement.focus();
}

/** Announces `text` to screen readers only. */
export function announceStatus(text) {
  getElement("live-region").replaceChildren(createElement("span", {}, text));
}

/** Shows a notice above the composer, replacing the previous one for `topic`. `actions` maps labels to callbacks. */
export function showNotice(topic, text, actions = {}) {
  dismissNotice(topic);
  const buttons = Object.entries(actions).map(([label, onclick]) => createButton(label, onclick));
  const closeButton = createIconButton("close", "Dismiss", () => dismissNotice(topic));
  const message = createElement("span", { role: "alert" }, text);
  const properties = { id: `notice-${topic}`, className: "notice" };
  getElement("notices").append(createElement("div", properties, message, ...buttons, closeButton));
}

export function dismissNotice(topic) {
  const notice = getElement(`notice-${topic}`);
  if (notice?.contains(document.activeElement)) getElement("text").focus();
  notice?.remove();
}

export const createButton = (label, onclick) => createElement("button", { type: "button", onclick }, label);

export function downloadFile(fileName, parts) {
  const href = URL.createObjectURL(new Blob(parts));
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
