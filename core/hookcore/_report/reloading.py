"""The one script of a page that is being watched."""

import base64
import hashlib

# It reloads the page, and keeps the scroll position, the hidden runs and the open folds.
SCRIPT = """
const boxes = [...document.querySelectorAll("input")];
const folds = [...document.querySelectorAll("details")];
const nameOf = (fold) => {
  const above = fold.closest(".card").querySelector("h3");
  return (above ? above.textContent : "") + "/" + fold.firstChild.textContent;
};
const place = history.state;
history.scrollRestoration = "manual";
if (place) {
  boxes.forEach((box) => (box.checked = !place.hidden.includes(box.id)));
  folds.forEach((fold) => (fold.open = place.folds[nameOf(fold)] ?? fold.open));
  scrollTo(place.x, place.y);
}
setInterval(() => {
  if (!getSelection().isCollapsed) return;
  history.replaceState({
    x: scrollX,
    y: scrollY,
    hidden: boxes.filter((box) => !box.checked).map((box) => box.id),
    folds: Object.fromEntries(folds.map((fold) => [nameOf(fold), fold.open])),
  }, "");
  if (document.body.dataset.watched) location.reload();
}, 3000);
"""
POLICY = (
    f"script-src 'sha256-{base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()}'"
)
