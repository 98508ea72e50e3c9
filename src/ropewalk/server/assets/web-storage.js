// Settings in localStorage and sessionStorage. If storage is blocked, they stay in memory until the page is closed.

import { showNotice } from "./dom.js";

const BLOCKED_MESSAGE =
  "This browser does not let the page store anything, so settings and chats will be lost with this tab.";

function wrapStorage(storageName) {
  const fallback = new Map();
  const setItem = (key, value) => {
    try {
      if (value === null) window[storageName].removeItem(key);
      else window[storageName].setItem(key, value);
      fallback.delete(key);
    } catch {
      fallback.set(key, value);
      warnOnce();
    }
  };
  const getItem = (key) => {
    if (fallback.has(key)) return fallback.get(key);
    try {
      return window[storageName].getItem(key); // even the property access throws when storage is blocked
    } catch {
      warnOnce();
      return null;
    }
  };
  return { getItem, setItem, removeItem: (key) => setItem(key, null) };
}

let hasWarned = false;

function warnOnce() {
  if (!hasWarned) showNotice("blocked", BLOCKED_MESSAGE);
  hasWarned = true;
}

export const localSettings = wrapStorage("localStorage");
export const sessionSettings = wrapStorage("sessionStorage");
