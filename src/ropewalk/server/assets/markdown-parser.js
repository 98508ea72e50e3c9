// Parses Markdown with marked's lexer, into trees of {tag, properties, children} and strings.
// No HTML is ever produced: HTML in the source stays text, and an image becomes a link to it.

import highlighter from "./vendor/highlight.js";
import { Marked } from "./vendor/marked.js";

const SAFE_TARGET = /^(https?:\/\/|mailto:)/i;
// The lexer takes quadratic time on unmatched delimiters, and recurses on nesting. Text past these limits stays plain.
const MAX_DELIMITER_COUNT = 1000; // in one paragraph
const EXCESSIVE_NESTING = /^(?: *(?:>|[-+*] (?![-+* ]*$)|\d+[.)] )){33}/m;
const MAX_HIGHLIGHTED_LENGTH = 50_000;

const DISPLAY_MATH = /\$\$(.{1,5000}?)\$\$|\\\[(.{1,5000}?)\\\]/s;
// As in Pandoc, a closing $ follows a non-space and precedes no digit, so "$5 to $10" is not math.
const INLINE_MATH = /\\\((.{1,1000}?)\\\)|\$(?![\s{])([^$\n`]{1,500}?)(?<![\s\\/:])\$(?![\w{])/s;
// What CommonMark would read as emphasis or escapes: `__init__`, and drive, relative and UNC paths of Windows.
const LITERAL_TEXT = /__\w{1,100}?__(?!\w)|(?:\b[A-Za-z]:|\.\.?|%\w{1,50}%|\\)\\(?=[^\s\\])(?:\\\*|[^\s*`|])+/;

/** Returns an inline lexer extension that turns a match of `pattern` into the token `createToken(match)`. */
function defineInlineRule(name, pattern, createToken) {
  const anchoredPattern = new RegExp(pattern, `${pattern.flags}y`);
  function tokenizer(source) {
    anchoredPattern.lastIndex = 0;
    const match = anchoredPattern.exec(source);
    return match ? { raw: match[0], ...createToken(match) } : undefined;
  }
  return { name, level: "inline", start: (source) => pattern.exec(source)?.index, tokenizer };
}

const createMathToken = (isDisplay) => (match) => ({ type: "math", text: match[1] ?? match[2], isDisplay });
const marked = new Marked({
  extensions: [
    defineInlineRule("literal", LITERAL_TEXT, (match) => ({ type: "literal", text: match[0] })),
    defineInlineRule("inlineMath", INLINE_MATH, createMathToken(false)),
    defineInlineRule("displayMath", DISPLAY_MATH, createMathToken(true)),
    {
      name: "mathBlock", // so that a line of a formula that starts with "-" or "=" begins no list or heading
      level: "block",
      tokenizer(source) {
        const match = /^ {0,3}(?:\$\$\s*\n([^$]{1,5000}?)\$\$|\\\[\s*\n(.{1,5000}?)\\\]) *(?:\n|$)/s.exec(source);
        return match ? { raw: match[0], ...createMathToken(true)(match) } : undefined;
      },
    },
    {
      name: "excessiveDelimiters",
      level: "inline",
      tokenizer(source) {
        if (source.length <= MAX_DELIMITER_COUNT) return;
        if (source.match(/[*_~[`]/g)?.length > MAX_DELIMITER_COUNT) return { type: "literal", raw: source };
      },
    },
  ],
  tokenizer: {
    // No emphasis opens after an operand, as in x*y + y*z. False selects the default tokenizer.
    emStrong: (source, maskedSource, previousCharacter = "") => (/[A-Za-z\d)\]*]/.test(previousCharacter) ? null : false),
  },
});

const createNode = (tag, children, properties = {}) => ({ tag, properties, children });

/** Returns the top-level blocks as {key, buildTree}. Blocks with equal keys have equal trees. */
export function parseBlocks(text) {
  if (EXCESSIVE_NESTING.test(text)) return [{ key: text, buildTree: () => createNode("p", [text]) }];
  const tokens = marked.lexer(text);
  const linkDefinitions = JSON.stringify(tokens.links);
  return tokens.filter(isVisible).map((token) => ({
    key: linkDefinitions + token.raw,
    buildTree: () => convertToken(token, true),
  }));
}

// A link definition that is no URL is usually a footnote, which must not disappear.
const isVisible = (token) => token.type !== "space" && !(token.type === "def" && SAFE_TARGET.test(token.href));
const convertInline = (tokens) => tokens.flatMap((token) => convertToken(token, false));
const convertBlocks = (tokens) => tokens.filter(isVisible).map((token) => convertToken(token, true));

function convertToken(token, isBlock) {
  switch (token.type) {
    case "heading":
      return createNode(`h${token.depth}`, convertInline(token.tokens));
    case "paragraph":
      return createNode("p", convertInline(token.tokens));
    case "text":
      if (token.tokens) return createNode("p", convertInline(token.tokens));
      return isBlock ? createNode("p", [token.text]) : decodeEntities(token.raw);
    case "blockquote":
      return createNode("blockquote", convertBlocks(token.tokens));
    case "list":
      return createNode(
        token.ordered ? "ol" : "ul",
        token.items.map((item) => createNode("li", convertBlocks(item.tokens))),
        token.ordered ? { start: token.start } : {},
      );
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table":
      return hasExcessCells(token) ? convertCode({ text: token.raw.trimEnd() }) : convertTable(token);
    case "code":
      return convertCode(token);
    case "math":
      return createNode("math", [], { source: token.text, raw: token.raw, isDisplay: token.isDisplay });
    case "strong":
    case "em":
    case "del":
      if (token.type === "del" && !token.raw.startsWith("~~")) return ["~", ...convertInline(token.tokens), "~"];
      return createNode(token.type, convertInline(token.tokens));
    case "codespan":
      return createNode("code", [token.text]);
    case "escape":
      return token.text;
    case "hr":
    case "br":
      return createNode(token.type, []);
    case "link":
    case "image":
      return convertLink(token);
    default:
      return isBlock ? createNode("p", [token.raw.trimEnd()]) : token.raw;
  }
}

function convertLink({ type, href, text, tokens, raw }) {
  if (!SAFE_TARGET.test(href)) return raw;
  const children = type === "image" ? [`Image: ${text || href}`] : convertInline(tokens);
  return createNode("a", children, { href, title: href, target: "_blank", rel: "noreferrer" });
}

/** GFM drops the cells beyond the header's count, which an unescaped pipe in `a | b` or $|x|$ produces. */
function hasExcessCells({ header, raw }) {
  const countCells = (line) => line.trim().replace(/\\./g, "_").replace(/^\||\|$/g, "").split("|").length;
  return raw.split("\n").some((line) => countCells(line) > header.length);
}

function convertTable({ header, rows }) {
  const convertCell = (tag, cell) => createNode(tag, convertInline(cell.tokens), { className: cell.align ?? "" });
  const convertRow = (tag, cells) => createNode("tr", cells.map((cell) => convertCell(tag, cell)));
  const head = createNode("thead", [convertRow("th", header)]);
  const body = createNode("tbody", rows.map((cells) => convertRow("td", cells)));
  return createNode("div", [createNode("table", [head, body])], { className: "table", tabIndex: 0 });
}

function convertCode({ text, lang }) {
  const language = lang?.split(/\s/)[0] || "text";
  const toolbar = createNode("div", [language, createNode("copy", [])]);
  const code = createNode("pre", [createNode("code", highlightCode(text, language))], { tabIndex: 0 });
  return createNode("div", [toolbar, code], { className: "code" });
}

/** highlight.js returns escaped text in nested spans, and no other markup. */
function highlightCode(text, language) {
  if (text.length > MAX_HIGHLIGHTED_LENGTH || !highlighter.getLanguage(language)) return [text];
  const stack = [createNode("code", [])];
  const markup = highlighter.highlight(text, { language }).value;
  for (const [part, className] of markup.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (part === "</span>") {
      stack.pop();
      continue;
    }
    const child = className ? createNode("span", [], { className }) : decodeEntities(part);
    stack.at(-1).children.push(child);
    if (className) stack.push(child);
  }
  return stack[0].children;
}

const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

/** Other named entities stay as written: the policy forbids the HTML parser that knows them. */
function decodeEntities(text) {
  return text.replace(/&(?:(amp|lt|gt|quot|apos|nbsp)|#(\d{1,6}|x[\da-fA-F]{1,5}));/g, (entity, name, number) =>
    name ? ENTITIES[name] : String.fromCodePoint(number[0] === "x" ? `0${number}` : number),
  );
}
