// Everything from the daemon goes in through textContent, so labels and names stay text.
const BUDGETS = { compute_ratio: "Compute ratio", gflops_per_s: "GFLOPs a second", memory_mb: "Memory, MB", latency_ms: "Latency, ms" };
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString(undefined, { maximumSignificantDigits: 3 });

// Keeps one child of `parent` for each item, reusing those it has so that pictures don't flicker.
function list(parent, template, items, fill) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, index) => {
    const node = parent.children[index] ?? parent.appendChild(byId(template).content.firstElementChild.cloneNode(true));
    for (const [selector, text] of Object.entries(fill(item, node))) node.querySelector(selector).textContent = text;
  });
}

// Each class has a colour, and the golden angle keeps neighbours' apart.
const colour = (top) => (top ? `hsl(${(140 + 137.5 * top.index) % 360} 85% 65%)` : "#bbb");

function showRegions(source, overview, node) {
  const regions = overview?.regions ?? [];
  const statuses = new Map(Object.entries(source.regions));
  const picture = node.querySelector(".overview img");
  node.classList.toggle("wide", statuses.size > 0);
  node.querySelector(".pictures").hidden = statuses.size > 0;
  node.querySelector(".overview").hidden = !overview;
  list(node.querySelector(".boxes"), "box", regions, ({ name, roi, top }, box) => {
    ["left", "top", "width", "height"].forEach((side, index) => (box.style[side] = `${100 * roi[index]}%`));
    box.style.setProperty("--colour", colour(top));
    box.classList.toggle("doubted", Boolean(statuses.get(name)?.unreliable));
    box.title = top ? `${name}: ${top.label}` : name;
    return { span: name };
  });
  list(node.querySelector(".regions"), "region", regions, ({ name, top }, card) => {
    const { health, unreliable } = statuses.get(name) ?? {};
    card.style.borderLeft = `4px solid ${colour(top)}`;
    card.querySelector(".badge").classList.toggle("good", health === "ok");
    return {
      ".region": name,
      ".badge": health ?? "waiting",
      ".answer": top ? `${top.label} ${Math.round(top.score * 100)}%` : "",
      ".unreliable": unreliable ? `unreliable: ${unreliable}` : "",
    };
  });
  picture.onload = () => node.querySelectorAll("canvas").forEach((canvas, index) => {
    const cut = regions[index].roi.map((share, side) => share * (side % 2 ? picture.naturalHeight : picture.naturalWidth));
    canvas.getContext("2d").drawImage(picture, ...cut, 0, 0, canvas.width, canvas.height);
  });
  if (overview) picture.src = overview.picture;
}

function showSource(name, source, frame, overview, node) {
  showRegions(source, overview, node);
  const prediction = frame?.prediction;
  const state = source.state === "running" ? prediction?.health ?? "ok" : source.state;
  node.classList.toggle("stale", source.state === "lost");
  node.querySelector(".state").classList.toggle("good", ["ok", "finished"].includes(state));
  for (const kind of ["raw", "seen"]) {
    const image = node.querySelector(`.${kind}`);
    if (frame) image.src = frame[kind]; else image.removeAttribute("src");
  }
  list(node.querySelector(".top"), "class", prediction?.top.slice(0, 3) ?? [], (top, row) => {
    row.querySelector("progress").value = top.score;
    return { ".label": top.label, ".score": `${Math.round(top.score * 100)}%` };
  });
  const dropped = Object.values(source.drops).reduce((a, b) => a + b, 0);
  return {
    ".name": name,
    ".state": state,
    ".rate": `${number(source.frames_per_s)} frames/s`,
    ".correction": prediction?.correction ? `corrected: ${prediction.correction}` : "not corrected",
    ".unreliable": source.unreliable ? `unreliable: ${source.unreliable}` : "",
    ".activity": `${source.activity}:`,
    ".why": source.why.replaceAll("`", ""),
    ".counts": `${source.published} published, ${dropped} dropped, ${source.updates} updates, ${source.rollbacks} rollbacks`,
  };
}

function showBudget(name, { used, limit }, history, node) {
  const top = Math.max(limit ?? 0, ...history, 1e-9) * 1.05;
  const y = (value) => 30 - (30 * value) / top;
  const points = history.map((value, index) => `${121 - history.length + index},${y(value)}`);
  node.querySelector("polyline").setAttribute("points", points.join(" "));
  node.querySelector("line").setAttribute("transform", `translate(0 ${y(limit ?? 0)})`);
  node.querySelector("line").setAttribute("visibility", limit ? "visible" : "hidden");
  return { ".name": BUDGETS[name] ?? name, ".used": number(used) + (limit ? ` of ${number(limit)}` : "") };
}

function show({ status, frames, overviews, history, events }) {
  const latest = new Map(Object.entries(frames));
  const whole = new Map(Object.entries(overviews));
  byId("about").textContent = `${status.method} · ${status.model} · ${status.device}`;
  list(byId("sources"), "source", Object.entries(status.sources), ([name, source], node) => showSource(name, source, latest.get(name), whole.get(name), node));
  list(byId("budgets"), "budget", Object.entries(status.budget), ([name, use], node) => showBudget(name, use, history[name], node));
  list(byId("events"), "event", events.reverse(), (event) => ({
    time: new Date(event.at * 1000).toLocaleString(),
    ".kind": [event.kind, event.source, event.region].filter(Boolean).join(" "),
    ".reason": event.reason,
  }));
  return status.health;
}

async function poll() {
  if (!document.hidden) {
    const health = await fetch("live.json", { signal: AbortSignal.timeout(5000) })
      .then((reply) => reply.json())
      .then(show)
      .catch(() => "no connection");
    byId("health").textContent = health;
    byId("health").classList.toggle("good", health === "ok");
    document.body.classList.toggle("stale", health === "no connection");
  }
  setTimeout(poll, 500);
}
poll();
