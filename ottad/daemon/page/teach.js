// Filing frames under their classes. It uses page.js's helpers.
const KEYS = [..."1234567890abcdefghijklmnopqrtvwx"];
const part = (selector) => byId("teach").querySelector(selector);

let onShow = null;
let answeredAt = 0; // Infinity while a request is out, so that no older news can bring a filed frame back

function showReview(review) {
  onShow = review;
  byId("teach").hidden = !review;
  if (!review) return;
  part("figure").hidden = part(".skip").disabled = !review.id;
  write(part(".count"), `${review.waiting} waiting, ${review.filed} filed`);
  write(part(".ask"), review.id ? "What does this frame show?" : "Nothing is waiting.");
  write(part(".next"), review.filed ? `Filed frames are in ${review.folder}. Run ottad train again, then reload the daemon.` : "");
  list(part(".classes"), "choice", [...(review.labels ?? []).entries()], ([index, label], button) => {
    button.onclick = () => send({ id: onShow.id, label });
    return { kbd: KEYS[index], span: label };
  });
  if (!review.id) return;
  part("img").src = review.picture;
  const when = new Date(review.captured_at * 1000).toLocaleString();
  write(part("figcaption"), `${review.view}, ${when}: taken for ${review.answer}${review.reliable ? "" : ", unreliably"}`);
}

async function send(body) {
  if (answeredAt === Infinity) return;
  answeredAt = Infinity;
  const headers = { Authorization: `Bearer ${TOKEN}` };
  const reply = await fetch("review", { method: "POST", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(5000) }).catch(() => null);
  try {
    write(part(".unreliable"), reply?.ok ? "" : await reply?.text() ?? "The daemon doesn't answer.");
    if (reply?.ok) showReview(await reply.json());
  } finally {
    answeredAt = performance.now();
  }
}

part(".skip").onclick = () => send({ id: onShow.id, label: null });
part(".undo").onclick = () => send({ undo: true });
addEventListener("review", ({ detail }) => detail.askedAt > answeredAt && showReview(detail.review));
addEventListener("keydown", (event) => {
  if (!onShow || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  [...byId("teach").querySelectorAll("button")].find((button) => button.firstChild.textContent === event.key)?.click();
});
