// Builds training records, as `ropewalk train` reads them, from the replies that the user preferred or corrected.

import { toApiMessages } from "./completion.js";
import { listConversations } from "./conversation-store.js";
import { MessageTree } from "./message-tree.js";

/** Returns {supervised, preference}, two lists of records, and `incompleteCount`, the replies left out of the first. */
export async function buildDatasets() {
  const datasets = { supervised: [], preference: [], incompleteCount: 0 };
  for (const { messages } of (await listConversations(true)).reverse()) {
    const tree = new MessageTree(messages);
    for (const chosen of messages.filter((message) => message.isPreferred)) {
      const history = tree.getHistory(tree.findMessage(chosen.parentId));
      const prompt = await toApiMessages(history, chosen.system, chosen.omitsImages);
      // Nobody judged the earlier replies, so they are context only. A truncated reply would teach stopping early.
      const context = prompt.map((message) => (message.role === "assistant" ? { ...message, weight: 0 } : message));
      if (chosen.ending === "stop") datasets.supervised.push({ messages: [...context, formatReply(chosen)] });
      else datasets.incompleteCount++;
      for (const rejected of findRejectedReplies(tree, chosen)) {
        datasets.preference.push({ prompt, chosen: [formatReply(chosen)], rejected: [formatReply(rejected)] });
      }
    }
  }
  return datasets;
}

/** Returns the replies that `chosen` was compared with or corrects. */
function findRejectedReplies(tree, chosen) {
  const wasCompared = (reply) => chosen.comparisonId && reply.comparisonId === chosen.comparisonId;
  const isRejected = (reply) => wasCompared(reply) || reply.id === chosen.correctedId;
  return tree.getSiblings(chosen).filter((reply) => isRejected(reply) && reply.content !== chosen.content);
}

const formatReply = ({ content, reasoning }) => ({
  role: "assistant",
  content,
  ...(reasoning && { reasoning_content: reasoning }),
});
