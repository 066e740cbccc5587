// Everything from the daemon goes in through textContent, so labels and names stay text.
const BUDGETS = { compute_ratio: "Compute ratio", gflops_per_s: "GFLOPs a second", memory_mb: "Memory, MB", latency_ms: "Latency, ms" };
const TOKEN = new URLSearchParams(location.search).get("token") ?? "";
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString(undefined, { maximumSignificantDigits: 3 });
const exactly = (value) => value.toLocaleString(undefined, { maximumSignificantDigits: 15 });
const percent = (score) => `${Math.round(score * 100)}%`;
// Each class has a colour, and the golden angle keeps neighbours' apart.
const colour = (top) => (top ? `hsl(${(140 + 137.5 * top.index) % 360} 85% 65%)` : "#bbb");

let latest = null;
let heardAt = 0;
let connected = false;

// Text that someone has selected waits until they let go. Badges never wait.
function write(node, text) {
  const selection = getSelection();
  const held = !selection.isCollapsed && selection.containsNode(node, true) && !node.matches(".badge");
  if (node.textContent !== text && !held) node.textContent = text;
}

// Keeps one child of `parent` for each item, reusing those it has so that pictures don't flicker.
function list(parent, template, items, fill) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, index) => {
    const node = parent.children[index] ?? parent.appendChild(byId(template).content.firstElementChild.cloneNode(true));
    for (const [selector, text] of Object.entries(fill(item, node))) write(node.querySelector(selector), text);
  });
}

// By the daemon's clock, which need not agree with this one.
function age(prediction) {
  if (!prediction) return "";
  const seconds = Math.max(0, latest.status.at + (performance.now() - heardAt) / 1000 - prediction.captured_at);
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

function answer(said) {
  if (said?.active) return said.active.join(", ") || "none";
  return said?.top.length ? `${said.top[0].label} ${percent(said.top[0].score)}` : "";
}

function showViews(source, overview, node, current) {
  const views = overview?.views ?? [];
  const regions = views.filter(({ name }) => name);
  const statuses = new Map(Object.entries(source.regions));
  const picture = node.querySelector(".overview img");
  node.classList.toggle("wide", statuses.size > 0);
  node.querySelector(".pictures").hidden = !overview?.picture;
  node.querySelector(".input").hidden = statuses.size > 0;
  list(node.querySelector(".boxes"), "box", views, ({ name, roi, said }, box) => {
    ["left", "top", "width", "height"].forEach((side, index) => (box.style[side] = `${100 * roi[index]}%`));
    box.style.setProperty("--colour", colour(current && said?.top[0]));
    box.classList.toggle("doubted", !said?.reliable);
    box.title = [name, answer(said)].filter(Boolean).join(": ");
    return { span: name };
  });
  list(node.querySelector(".regions"), "region", regions, ({ name, said }, card) => {
    const { health, unreliable } = statuses.get(name) ?? {};
    card.style.borderLeft = `4px solid ${colour(current && said?.top[0])}`;
    card.querySelector(".badge").classList.toggle("good", health === "ok" && !unreliable);
    card.querySelector("canvas").hidden = !overview.picture;
    return {
      ".region": name,
      ".badge": current ? health ?? "waiting" : "old",
      ".answer": answer(said),
      ".age": age(said),
      ".unreliable": unreliable ? `unreliable: ${unreliable}` : "",
    };
  });
  picture.onload = () => node.querySelectorAll("canvas").forEach((canvas, index) => {
    const cut = regions[index].roi.map((share, side) => share * (side % 2 ? picture.naturalHeight : picture.naturalWidth));
    canvas.getContext("2d").drawImage(picture, ...cut, 0, 0, canvas.width, canvas.height);
  });
  if (overview?.picture) picture.src = overview.picture;
}

function stateOf(source, prediction) {
  if (!connected) return "unknown";
  if (latest.status.health === "stalled") return "stalled";
  if (source.state !== "running") return source.state;
  return source.blind ? "blind" : source.unreliable ? "unreliable" : prediction?.health ?? "ok";
}

function showSource(name, source, frame, overview, node) {
  const prediction = frame?.prediction;
  const state = stateOf(source, prediction);
  const current = !["unknown", "stalled", "lost", "failed", "finished", "blind"].includes(state);
  showViews(source, overview, node, current);
  node.classList.toggle("stale", !current);
  node.querySelector(".state").classList.toggle("good", state === "ok");
  if (frame?.seen) node.querySelector(".seen").src = frame.seen;
  list(node.querySelector(".top"), "class", prediction?.top.slice(0, 3) ?? [], (top, row) => {
    row.querySelector("progress").value = top.score;
    return { ".label": top.label, ".score": percent(top.score) };
  });
  const drops = Object.entries(source.drops).map(([reason, count]) => `${count} dropped (${reason})`);
  const counts = [`${source.published} published`, ...drops, `${source.updates} updates`, `${source.rollbacks} rollbacks`];
  return {
    ".name": name,
    ".state": state,
    ".rate": connected ? `${number(source.frames_per_s)} frames/s` : "",
    ".correction": prediction?.correction ? `corrected: ${prediction.correction}` : "not corrected",
    ".age": prediction ? `answered ${age(prediction)}` : "",
    ".unreliable": source.unreliable && current ? `unreliable: ${source.unreliable}` : "",
    ".activity": connected ? `${source.activity}:` : "",
    ".why": connected ? source.why.replaceAll("`", "") : "The daemon doesn't answer.",
    ".counts": counts.join(", "),
  };
}

function showBudget(name, { used, limit, note }, history, node) {
  const top = Math.max(limit ?? 0, ...history, 1e-9) * 1.05;
  const y = (value) => 30 - (30 * value) / top;
  const points = history.map((value, index) => `${121 - history.length + index},${y(value)}`);
  node.querySelector("polyline").setAttribute("points", points.join(" "));
  node.querySelector("line").setAttribute("transform", `translate(0 ${y(limit ?? 0)})`);
  node.querySelector("line").setAttribute("visibility", limit ? "visible" : "hidden");
  node.classList.toggle("stale", !connected);
  const amount = !connected || (name === "latency_ms" && !used) ? "none" : number(used);
  return {
    ".name": BUDGETS[name] ?? name,
    ".used": amount + (limit ? ` of ${exactly(limit)}` : ""),
    ".note": (connected && note) || "",
  };
}

function show({ status, pictures, frames, overviews, history, events }) {
  const previews = new Map(Object.entries(frames));
  const whole = new Map(Object.entries(overviews));
  write(byId("about"), `${status.method} · ${status.model} · ${status.device}`);
  byId("locked").hidden = pictures;
  list(byId("sources"), "source", Object.entries(status.sources), ([name, source], node) => showSource(name, source, previews.get(name), whole.get(name), node));
  list(byId("budgets"), "budget", Object.entries(status.budget), ([name, use], node) => showBudget(name, use, history[name], node));
  list(byId("events"), "event", events.toReversed(), (event) => ({
    time: new Date(event.at * 1000).toLocaleString(),
    ".kind": [event.kind, event.source, event.region].filter(Boolean).join(" "),
    ".reason": event.reason,
  }));
}

async function poll() {
  if (!document.hidden) {
    const askedAt = performance.now();
    const live = await fetch(`live.json?token=${encodeURIComponent(TOKEN)}`, { signal: AbortSignal.timeout(5000) })
      .then((reply) => reply.json())
      .catch(() => null);
    connected = live !== null;
    if (connected) [latest, heardAt] = [live, performance.now()];
    write(byId("health"), live?.status.health ?? "no connection");
    byId("health").classList.toggle("good", live?.status.health === "ok");
    if (latest) show(latest);
    if (connected) dispatchEvent(new CustomEvent("review", { detail: { review: live.review, askedAt } }));
  }
  setTimeout(poll, 500);
}
addEventListener("DOMContentLoaded", poll);
