// A small chat, to try a model. While an answer arrives, the button stops it.

import { call } from "./api.js";
import { byId, element, followingTheEnd, setText } from "./dom.js";

let conversation = [];
let running = null; // the AbortController of the answer that is arriving

export function clearChat() {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
}

function addMessage(speaker, text) {
  const content = element("span", "", text);
  const heading = element("b", "", speaker);
  followingTheEnd(byId("messages"), () => byId("messages").append(element("p", "", heading, content)));
  return { heading, content };
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

async function ask(model, text) {
  const turns = conversation; // clearing the chat meanwhile leaves this array behind
  const messages = [...turns, { role: "user", content: text }];
  addMessage("You", text);
  const { heading, content } = addMessage(model, "");
  const began = performance.now();
  let answer = "";
  try {
    const body = JSON.stringify({ model, messages, stream: true, max_tokens: 1024 });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const event of eventsOf(response)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices?.[0]?.delta ?? {};
      const piece = delta.content || delta.reasoning || delta.reasoning_content;
      if (!piece) continue;
      if (!content.textContent) {
        setText(heading, `${model}, first token after ${((performance.now() - began) / 1000).toFixed(2)} s`);
      }
      answer += delta.content ?? "";
      followingTheEnd(byId("messages"), () => content.append(piece));
    }
  } catch (error) {
    if (error.name !== "AbortError") content.after(element("span", "problem", ` ${error.message}`));
  }
  if (answer) turns.push(messages.at(-1), { role: "assistant", content: answer });
}

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = byId("prompt").value.trim();
  if (running) return running.abort();
  if (!text) return;
  byId("prompt").value = "";
  running = new AbortController();
  setText(byId("send"), "Stop");
  await ask(byId("chat-model").value, text);
  running = null;
  setText(byId("send"), "Send");
});
byId("clear").addEventListener("click", clearChat);
