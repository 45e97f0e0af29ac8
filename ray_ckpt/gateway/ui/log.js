// The output of the chosen model's server. Each refresh fetches only what is new.

import { getJson } from "./api.js";
import { byId, followingTheEnd, setText } from "./dom.js";

const MOST_CHARACTERS = 200000;
let shown = { model: null, cursor: "{}" };

export async function refreshLog(caller) {
  const box = byId("log");
  const model = byId("log-model").value;
  if (!caller.may_read_logs || !model) {
    shown = { model: null, cursor: "{}" };
    setText(box, "A log may contain secrets, so it needs the administrator's key.");
    return;
  }
  const after = shown.model === model ? shown.cursor : "{}";
  const excerpt = await getJson(`admin/logs/${encodeURIComponent(model)}?after=${encodeURIComponent(after)}`);
  followingTheEnd(box, () => {
    if (shown.model !== model) box.replaceChildren();
    if (excerpt.text) box.append(excerpt.text);
    if (box.textContent.length > 2 * MOST_CHARACTERS) setText(box, box.textContent.slice(-MOST_CHARACTERS));
  });
  shown = { model, cursor: excerpt.cursor };
}
