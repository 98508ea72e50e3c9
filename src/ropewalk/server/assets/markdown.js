// Renders streamed Markdown. Only nodes that differ are updated, so a selection or a click in a response survives.

import { createCopyButton, createElement } from "./dom.js";
import { parseBlocks } from "./markdown-parser.js";
import temml from "./vendor/temml.js";

export class MarkdownView {
  element = createElement("div", { className: "markdown" });
  #text = "";
  #blocks = []; // {key, tree}, as rendered

  render(text) {
    if (text === this.#text) return;
    const blocks = parseBlocks(text).map(({ key, buildTree }, index) =>
      this.#blocks[index]?.key === key ? this.#blocks[index] : { key, tree: buildTree() },
    );
    const getTrees = (list) => list.map((block) => block.tree);
    patchChildren(this.element, getTrees(this.#blocks), getTrees(blocks));
    this.#text = text;
    this.#blocks = blocks;
  }
}

/** Renders TeX as MathML. Invalid TeX is shown as it was written. */
function renderMath({ source, raw, isDisplay }) {
  const container = createElement("span", isDisplay ? { className: "display-math", tabIndex: 0 } : {});
  try {
    temml.render(source, container, { displayMode: isDisplay, throwOnError: true, maxSize: [20, 300] });
    return container;
  } catch {
    return createElement("code", {}, raw);
  }
}

function buildDomNode(tree) {
  if (typeof tree === "string") return new Text(tree);
  if (tree.tag === "math") return renderMath(tree.properties);
  if (tree.tag === "copy") {
    const button = createCopyButton("Copy code", () => button.closest(".code").querySelector("code").textContent);
    return button;
  }
  const domNode = createElement(tree.tag, tree.properties);
  for (const child of tree.children) domNode.append(buildDomNode(child));
  return domNode;
}

/** Updates the children of `parent`, which render `oldTrees`, to render `newTrees`. */
function patchChildren(parent, oldTrees, newTrees) {
  newTrees.forEach((tree, index) => {
    if (index >= oldTrees.length) return parent.append(buildDomNode(tree));
    const oldTree = oldTrees[index];
    const domNode = parent.childNodes[index];
    if (oldTree === tree) return;
    if (typeof oldTree === "string" && tree.startsWith?.(oldTree)) domNode.appendData(tree.slice(oldTree.length));
    else if (isSameElement(oldTree, tree)) patchChildren(domNode, oldTree.children, tree.children);
    else domNode.replaceWith(buildDomNode(tree));
  });
  for (let count = oldTrees.length; count > newTrees.length; count--) parent.lastChild.remove();
}

function isSameElement(oldTree, tree) {
  if (!oldTree.tag || oldTree.tag !== tree.tag) return false;
  return JSON.stringify(oldTree.properties) === JSON.stringify(tree.properties);
}
