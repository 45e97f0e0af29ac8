// The list of models. Its rows are changed in place, so that a button keeps the keyboard's focus.

import { call } from "./api.js";
import { byId, element, labelOf, setText, showSize } from "./dom.js";

const ORIGINS = { restored: "restored from a snapshot", captured: "started cold, and captured", cold: "started cold" };
const rows = new Map();

export function showModels(models, caller) {
  const labels = models.map((status) => labelOf(status.name, status.replica));
  for (const [label, row] of rows) {
    if (!labels.includes(label)) {
      row.item.remove();
      rows.delete(label);
    }
  }
  models.forEach((status, index) => {
    const label = labels[index];
    if (!rows.has(label)) {
      rows.set(label, new Row(label, status.name));
      byId("models").append(rows.get(label).item);
    }
    rows.get(label).show(status, caller);
  });
}

class Row {
  constructor(label, name) {
    this.name = name;
    this.mark = element("i");
    this.state = element("span", "state");
    this.facts = element("p", "facts quiet");
    this.buttons = element("div", "buttons", this.button("load", "Load"), this.button("unload", "Unload"));
    this.reason = element("p", "reason quiet");
    this.refusal = element("p", "reason problem");
    this.refusal.role = "alert";
    const state = element("p", "", this.mark, this.state);
    this.item = element("li", "", element("h3", "", label), state, this.facts, this.buttons, this.reason, this.refusal);
  }

  button(verb, text) {
    const button = element("button", "", text);
    button.ariaLabel = `${text} ${this.name}`;
    button.addEventListener("click", async () => {
      if (button.ariaDisabled === "true") return;
      button.ariaDisabled = "true"; // `disabled` would take the focus away
      setText(this.refusal, "");
      try {
        await call(`admin/${verb}/${encodeURIComponent(this.name)}`, { method: "POST" });
      } catch (error) {
        setText(this.refusal, error.message);
      }
      button.ariaDisabled = "false";
    });
    return button;
  }

  show(status, caller) {
    this.mark.className = status.target === "awake" ? "waking" : status.state;
    setText(this.state, stateOf(status));
    setText(this.facts, factsOf(status));
    this.buttons.hidden = !caller.may_administer || this.name.includes(" ");
    const notReplaced = status.not_replaced && `It is still its previous version. ${status.not_replaced}`;
    const coldStart = status.origin === "captured" && status.reason && `Why it started cold: ${status.reason}`;
    setText(this.reason, [status.progress, status.problem, notReplaced, coldStart].filter(Boolean).join("\n"));
    this.reason.classList.toggle("problem", Boolean(status.failing || status.needs_restart || notReplaced));
  }
}

function stateOf(status) {
  if (status.target === "awake") return status.state === "stopped" ? "starting" : "waking";
  if (status.target) return status.target === "stopped" ? "stopping" : "going to sleep";
  const marks = { pinned: status.pinned, changed: status.changed, failing: status.failing, "needs a restart": status.needs_restart };
  return [status.state, ...Object.keys(marks).filter((mark) => marks[mark])].join(", ");
}

function factsOf(status) {
  const facts = [
    status.running && `${status.running} running`,
    status.queued && `${status.queued} waiting`,
    status.gpu_bytes && `${showSize(status.gpu_bytes)} on the GPU`,
    status.host_bytes && `${showSize(status.host_bytes)} of RAM`,
    status.last_wake_seconds && `last wake ${status.last_wake_seconds.toFixed(2)} s`,
    ORIGINS[status.origin],
  ];
  return facts.filter(Boolean).join(" · ");
}
