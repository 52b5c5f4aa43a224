"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2128;
  --faint: #656d78; --line: #e2e5ea }
@media (prefers-color-scheme: dark) {
  :root { --page: #0f1216; --card: #181c22; --ink: #e4e8ee; --faint: #939ca8; --line: #2b313a }
}
* { box-sizing: border-box }
body { max-width: 1480px; margin: 0 auto; padding: 22px 28px 48px; background: var(--page);
  color: var(--ink); font: 14px/1.45 system-ui, "Segoe UI", Helvetica, Arial, sans-serif;
  overflow-wrap: anywhere }
h1 { margin: 0 0 14px; font-size: 22px }
h2 { margin: 0; font-size: 16px }
h3 { margin: 0 0 6px; font-size: 14px; font-weight: 600 }
h4 { margin: 6px 0 5px; font-size: 13px; font-weight: 600 }
small { margin-left: 10px; color: var(--faint); font-size: 12px; font-weight: 400 }
header { display: flex; flex-wrap: wrap; justify-content: space-between; align-items: baseline;
  margin: 20px 0 8px }
.key { display: flex; flex-wrap: wrap; gap: 0 18px; margin: 0; color: var(--faint);
  font-size: 12px }
.key b { color: var(--ink) }
.grid { display: grid; gap: 12px;
  grid-template-columns: repeat(auto-fill, minmax(min(310px, 100%), 1fr)) }
.card { min-width: 0; padding: 12px 14px; overflow-x: auto; background: var(--card);
  border: 1px solid var(--line); border-radius: 9px; break-inside: avoid }
.wide { grid-column: 1 / -1 }
svg { display: block; width: 100%; overflow: visible; stroke-linejoin: round }
svg text { font: 10px system-ui, sans-serif !important }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th { font-weight: 400; text-align: left }
td { padding-left: 12px; text-align: right; white-space: nowrap }
thead { color: var(--faint); font-size: 12px }
.runs tbody :is(th, td) { padding-block: 5px; border-top: 1px solid var(--line) }
.runs tbody th { min-width: 8em; font-weight: 600 }
.runs label { cursor: pointer }
input { margin: 0 9px 0 0; accent-color: var(--run); vertical-align: -2px }
.figures { margin-top: 4px; font-size: 12px }
.figures td { padding-left: 7px }
.dot { display: inline-block; width: 8px; height: 8px; margin-right: 7px; border-radius: 50%;
  background: var(--run) }
.grid:has(.gallery) { grid-template-columns: repeat(auto-fit, minmax(min(520px, 100%), 1fr)) }
details { display: inline-block; margin: 6px 14px 0 0 }
details[open] { display: block; margin-right: 0; padding: 6px 0; border-top: 1px solid var(--line) }
summary { color: var(--faint); font-size: 12px; cursor: pointer }
.media { display: flex; flex-wrap: wrap; gap: 8px 12px }
figure { width: min-content; margin: 0 }
img, video { display: block; min-width: 72px; max-width: min(320px, 75vw); border-radius: 5px;
  image-rendering: pixelated }
video { min-width: 220px }
figcaption { color: var(--faint); font-size: 12px; text-align: center }
pre { margin: 0 0 6px; padding: 8px 10px; background: var(--page); border-radius: 6px;
  font-size: 12px; white-space: pre-wrap }
.config td { padding-left: 24px; text-align: left; white-space: normal }
.config, .counts, .omitted { width: auto; font-size: 13px }
.omitted th { padding-left: 10px }
.heat { display: grid; grid-template-columns: minmax(0, max-content) minmax(55%, 1fr); gap: 8px;
  margin-bottom: 6px }
.heat div { display: grid; align-items: center; min-height: 60px; font-size: 11px }
.heat span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.heat img { width: 100%; max-width: none; height: 0; min-height: 100%; border-radius: 0 }
.ramp { display: inline-block; width: 48px; height: 8px;
  background: linear-gradient(90deg, #440154, #21918c, #fde725) }
.time th:first-child { width: 1%; padding-right: 14px; white-space: nowrap }
.time td { width: 1% }
.bar { display: flex; height: 16px; margin: 3px 0 }
.time + .key, .figures + pre { margin-top: 8px }
meter { width: 180px }
"""
