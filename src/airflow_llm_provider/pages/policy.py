"""In a browser, a report may only style itself and run the one script that searches its rows."""

import base64
import hashlib

SCRIPT = """
const form = document.getElementById("find");
const textOf = (card) => [...card.querySelectorAll(".text")].map((part) => part.textContent).join("\\n").toLowerCase();
const cards = [...document.querySelectorAll("article")].map((card) => [card, textOf(card)]);
const fields = () => [...form.querySelectorAll("select, input[name=kind]")];
const nameOf = (field) => field.name || "section";
const has = (card, name, value) =>
  name === "section" ? card.dataset.section === value : card.dataset[name].split(" ").includes(value);
function filter() {
  const words = document.getElementById("search").value.toLowerCase().split(/\\s+/);
  const chosen = fields().filter((field) => field.value && (field.type !== "radio" || field.checked));
  for (const [card, text] of cards) {
    const fits = chosen.every((field) => has(card, nameOf(field), field.value));
    card.hidden = !fits || !words.every((word) => text.includes(word));
  }
  document.getElementById("shown").textContent = cards.filter(([card]) => !card.hidden).length;
}
function pick(link) {
  document.getElementById("search").value = "";
  for (const field of fields()) {
    const wanted = link.dataset[nameOf(field)] ?? "";
    if (field.type === "radio") field.checked = field.value === wanted;
    else field.value = wanted;
  }
  filter();
}
for (const link of document.querySelectorAll("a[href^='#']")) {
  const target = document.getElementById(link.getAttribute("href").slice(1));
  link.addEventListener("click", () => (form && target.id === "rows" ? pick(link) : (target.open = true)));
}
if (form) {
  form.addEventListener("input", filter);
  // After Back, the browser fills the form in again without an input event, and only once the page is shown.
  addEventListener("pageshow", () => setTimeout(filter));
}
"""

_DIGEST = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()

POLICY = (
    f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{_DIGEST}'; "
    "base-uri 'none'; form-action 'none'"
)
