// Images are Blobs with the file's original bytes: the server does the resizing, as for any other client.

import { createElement } from "./dom.js";

const MAX_IMAGE_MIB = 32; // base64 adds a third, and the server takes bodies of 64 MiB

export async function readImage(file) {
  if (file.size > MAX_IMAGE_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_IMAGE_MIB} MiB.`);
  try {
    const image = new Blob([await file.arrayBuffer()], { type: file.type }); // a File becomes unreadable once moved
    if (!/\.hei[cf]$/i.test(file.name)) (await createImageBitmap(image)).close(); // only Safari decodes HEIC
    return image;
  } catch (cause) {
    throw new Error(`${file.name} cannot be read as an image. PNG, JPEG, WebP, GIF, AVIF and HEIC work.`, { cause });
  }
}

export function createImageElement(image, index) {
  const src = URL.createObjectURL(image);
  return createElement("img", { src, alt: `Image ${index + 1}`, onload: () => URL.revokeObjectURL(src) });
}

export function toDataUrl(image) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(image);
  });
}

/** Throws unless `url` is a base64 data URL of an image. */
export function fromDataUrl(url) {
  const [prefix, type] = /^data:(image\/[\w.+-]+|application\/octet-stream);base64,/.exec(url);
  return new Blob([Uint8Array.fromBase64(url.slice(prefix.length))], { type });
}
