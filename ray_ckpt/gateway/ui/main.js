// Asks for the key if the gateway wants one, and then refreshes each part of the page every second.

import { getJson, hasKey, useKey } from "./api.js";
import { clearChat } from "./chat.js";
import { byId, setOptions, setText } from "./dom.js";
import { refreshLog } from "./log.js";
import { showMemory } from "./memory.js";
import { showModels } from "./models.js";
import { showTimeline } from "./timeline.js";

const REFRESH_MS = 1000;
let isAskingForKey = false;
let shownNames = "";

function askForKey() {
  isAskingForKey = true;
  useKey("");
  clearChat();
  shownNames = "";
  document.querySelector("main").hidden = true;
  byId("change-key").hidden = true;
  setText(byId("caller"), "");
  byId("sign-in").hidden = false;
  byId("key").focus();
}

async function refresh() {
  const seconds = Number(byId("span").value);
  const { models, nodes, caller } = await getJson(`status?timeline=${seconds}`);
  if (isAskingForKey) return;
  document.querySelector("main").hidden = false;
  byId("change-key").hidden = false;
  const rights = caller.may_administer ? "administrator" : "may chat, but not load or unload";
  setText(byId("caller"), caller.key ? `${caller.key}: ${rights}` : `No key: ${rights}`);
  setText(byId("no-snapshots"), [...new Set(nodes.map((node) => node.no_snapshots))].join("\n").trim());
  showMemory(nodes, models);
  showModels(models, caller);
  showTimeline(nodes, seconds);
  // A name with a space is that of a changed model's new version, which cannot be called yet.
  const names = [...new Set(models.map((row) => row.name).filter((name) => !name.includes(" ")))];
  setOptions(byId("log-model"), names);
  if (shownNames !== names.join()) {
    const listing = await getJson("v1/models"); // it has the aliases and adapters too
    setOptions(byId("chat-model"), listing.data.map((card) => card.id));
    shownNames = names.join();
  }
  await refreshLog(caller);
}

async function keepRefreshing() {
  try {
    if (!isAskingForKey && !document.hidden) {
      await refresh();
      setText(byId("notice"), "");
    }
  } catch (error) {
    if (error.status === 401) {
      setText(byId("notice"), hasKey() ? "The gateway does not accept that key." : "");
      askForKey();
    } else {
      setText(byId("notice"), `The gateway does not answer, so this page is out of date. ${error.message}`);
    }
  }
  setTimeout(keepRefreshing, isAskingForKey ? 100 : REFRESH_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  byId("key").value = "";
  byId("sign-in").hidden = true;
  isAskingForKey = false;
});
byId("change-key").addEventListener("click", askForKey);
keepRefreshing();
