// One track for each model, which shows when it was awake and when requests waited for it.

import { byId, element, labelOf } from "./dom.js";

export function showTimeline(nodes, seconds) {
  const cells = nodes.flatMap((node) =>
    Object.entries(node.timeline).flatMap(([name, periods]) => {
      const label = labelOf(name, node.replica);
      return [element("p", "", label), trackOf(label, periods, node.time, seconds)];
    }),
  );
  const axis = element("div", "axis", element("span", "", `${seconds / 60} min ago`), element("span", "", "now"));
  byId("timeline").replaceChildren(...cells, axis);
}

function trackOf(label, periods, now, seconds) {
  const track = element("div", "track");
  const totals = { awake: 0, waiting: 0 };
  periods.forEach((period, index) => {
    const start = Math.max(period.since, now - seconds);
    const length = (periods[index + 1]?.since ?? now) - start;
    for (const kind of period.has_waiting ? [period.state, "waiting"] : [period.state]) {
      if (kind === "stopped") continue;
      const piece = element("div", kind);
      piece.style.left = `${100 - ((now - start) / seconds) * 100}%`;
      piece.style.width = `${(length / seconds) * 100}%`;
      piece.title = `${kind} for ${length.toFixed(1)} s`;
      track.append(piece);
      if (kind in totals) totals[kind] += length;
    }
  });
  track.role = "img";
  track.ariaLabel = `${label} was awake for ${totals.awake.toFixed(1)} s, and requests waited for ${totals.waiting.toFixed(1)} s`;
  return track;
}
