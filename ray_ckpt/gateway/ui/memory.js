// One bar for each GPU, which shows who holds its memory.

import { byId, element, labelOf, showSize } from "./dom.js";

export function showMemory(nodes, models) {
  const bars = nodes.flatMap((node) =>
    node.gpus.map((gpu, index) => {
      const here = models.filter((row) => row.replica === node.replica && row.gpus.includes(gpu.uuid));
      return barOf(labelOf(`GPU ${index}`, node.replica), gpu, here);
    }),
  );
  byId("memory").replaceChildren(...(bars.length ? bars : [element("p", "quiet", "The gateway sees no GPU.")]));
}

function barOf(title, gpu, models) {
  const parts = models.map((row) => ({ name: row.name, kind: row.state, bytes: row.gpu_bytes / row.gpus.length }));
  const known = parts.reduce((sum, part) => sum + part.bytes, 0);
  parts.push({ name: "other", kind: "other", bytes: gpu.capacity_bytes - gpu.free_bytes - known });
  parts.push({ name: "free", kind: "free", bytes: gpu.free_bytes });
  const bar = element("div", "bar");
  const legend = element("ul", "legend");
  for (const { name, kind, bytes } of parts.filter((part) => part.bytes > 0)) {
    const text = `${name} ${showSize(bytes)}`;
    const piece = element("div", kind);
    piece.style.flex = `${bytes / gpu.capacity_bytes} 0 2px`;
    piece.title = text;
    bar.append(piece);
    legend.append(element("li", "", element("i", kind), text));
  }
  return element("div", "gpu", element("p", "", `${title}, ${showSize(gpu.capacity_bytes)}`), bar, legend);
}
