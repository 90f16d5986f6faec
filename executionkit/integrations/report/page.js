// Draws the run. Its text enters the page only as text nodes, never as markup.
"use strict";

const $ = (id) => document.getElementById(id);
const run = JSON.parse($("data").textContent);
const { rows, texts } = run;
const ROW_HEIGHT = 24; // As in the style sheet.
const MAX_GROUPS = 6;
const MAX_OPEN_ROWS = 300;
// Costs and caps are lists in this order. A cost ends with its tokens that had no price.
const MEASURES = ["Calls", "Input tokens", "Output tokens", "Tokens", "Dollars"];
const [CALLS, INPUT, OUTPUT, TOKENS, DOLLARS] = MEASURES.keys();
const UNPRICED = MEASURES.length;

const view = { measure: TOKENS, from: 0, to: run.seconds, roots: [], shown: [], chosen: null };

// Words and elements

const count = (n) => n.toLocaleString("en-US", { maximumFractionDigits: 1 });
const plural = (n, one, many = one + "s") => `${count(n)} ${n === 1 ? one : many}`;
const listed = (...parts) => parts.filter(Boolean).join(" · ");
const spent = (cost, measure = view.measure) => cost?.[0][measure] ?? 0;
const doubted = (cost, measure = view.measure) => cost?.[1]?.[measure] ?? 0;
const charged = (cost, measure = view.measure) => spent(cost, measure) + doubted(cost, measure);

function amount(n, measure = view.measure) {
  if (measure !== DOLLARS) return count(n);
  const digits = Math.min(10, Math.max(2, 2 - Math.floor(Math.log10(n || 1))));
  return "$" + n.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: digits });
}

// A cost as a budget counts it, with a sign if that is only a bound.
function bounded(cost) {
  const n = charged(cost);
  if (view.measure === DOLLARS && charged(cost, UNPRICED)) return n ? `${amount(n)} + ?` : "?";
  return (doubted(cost) ? "≤ " : "") + amount(n);
}

// `step` is the smallest difference that must show.
function time(seconds, step = seconds / 20) {
  const [unit, size] = seconds < 1 ? ["ms", 0.001] : seconds < 300 ? ["s", 1] : ["min", 60];
  const digits = Math.min(6, Math.max(0, Math.ceil(-Math.log10((step || size) / size) - 1e-9)));
  return `${Number((seconds / size).toFixed(digits))} ${unit}`;
}

function ticks(from, to, most, least = 0) {
  const rough = Math.max((to - from) / Math.max(most, 1), least, 1e-12);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((n) => n * power).find((n) => n >= rough);
  const first = Math.ceil(from / step);
  const length = Math.floor(to / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, n) => [(first + n) * step, step]);
}

function timeTicks(from, to, most) {
  const unit = (to - from) / most > 30 ? 60 : 1;
  return ticks(from / unit, to / unit, most, 1e-6).map(([at, step]) => [
    at * unit,
    at ? time(at * unit, step * unit) : "0",
  ]);
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function draw(tag, attributes, text = "") {
  const element = document.createElementNS($("chart").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return $("chart").appendChild(element);
}

function pairs(list = []) {
  return list.flatMap((label, n) => (n % 2 ? [] : [[texts[label], texts[list[n + 1]]]]));
}

// Totals

function drawTiles() {
  const { cost, states } = run;
  const tile = (label, measure, value, note) => {
    const cap = run.cap?.[measure];
    const limit = cap == null ? "" : make("small", "", ` of ${amount(cap, measure)}`);
    const parts = [make("div", "quiet", label), make("b", "", value, limit), make("div", "quiet", note)];
    return make("div", "card", ...parts);
  };
  const doubt = (m) => doubted(cost, m) && `≤ ${amount(doubted(cost, m), m)} unconfirmed`;
  const usd = spent(cost, DOLLARS);
  const calls = spent(cost, CALLS);
  const unpriced = charged(cost, UNPRICED);
  const price = unpriced
    ? `${plural(unpriced, "token")} had no known price`
    : usd ? `${amount(usd / calls, DOLLARS)} a call` : "no charge";
  const dollars = !unpriced ? amount(usd, DOLLARS) : usd ? "≥ " + amount(usd, DOLLARS) : "Unknown";
  const others = ["failed", "not sent", "unfinished"].map((s) => states[s] && `${count(states[s])} ${s}`);
  const retries = rows.filter((row) => "retry" in row).length;
  const waits = rows.filter((row) => row.held).length;
  $("tiles").append(
    tile("Spend", DOLLARS, dollars, listed(price, doubt(DOLLARS))),
    tile("Tokens", TOKENS, count(spent(cost, TOKENS)), listed(
      `${count(spent(cost, INPUT))} in`, `${count(spent(cost, OUTPUT))} out`,
      run.cached && `${count(run.cached)} cached`, doubt(TOKENS))),
    tile("Calls sent", CALLS, count(calls),
      listed(...others, run.replayed && `${count(run.replayed)} replayed`) || "none failed"),
    tile("Time", null, time(run.seconds, run.seconds / 100),
      listed(plural(retries, "retry", "retries"), plural(waits, "budget wait"))),
  );
}

function drawGroups() {
  const total = charged(run.cost) || 1;
  const tables = Object.entries(run.groups).filter(([, groups]) => groups.some(([name]) => name));
  $("groups").replaceChildren(...tables.map(([kind, groups]) => {
    const ranked = groups.map(([name, cost]) => [name || `(no ${kind})`, charged(cost), bounded(cost)]);
    ranked.sort((a, b) => b[1] - a[1]);
    if (ranked.length > MAX_GROUPS + 1 && !groups.whole) {
      const rest = ranked.splice(MAX_GROUPS);
      const sum = rest.reduce((so, [, n]) => so + n, 0);
      ranked.push([`${count(rest.length)} others`, sum, amount(sum), true]);
    }
    const lines = ranked.map(([name, n, figure, isRest]) => {
      const label = make(isRest ? "button" : "span", "clip", name);
      label.title = name;
      if (isRest) label.onclick = () => { groups.whole = true; drawGroups(); };
      const bar = make("i", kind);
      bar.style.width = `${(100 * n) / total}%`;
      const share = make("span", "amount quiet", `${Math.round((100 * n) / total)}%`);
      return make("div", "share", label, bar, make("span", "amount", figure), share);
    });
    const table = make("div", "", make("h2", "", `Cost by ${kind}`), ...lines);
    table.id = `by-${kind}`;
    return table;
  }));
  if (!tables.length) $("groups").append(make("span", "quiet", "Nothing was spent."));
}

// Spend over time, for the chosen pattern or agent, or else for the whole run

function spendPoints(subject) {
  const inside = subject ? rows.slice(subject.index, subject.last + 1) : rows;
  const ends = inside.filter((row) => row.kind === "call" && row.cost).sort((a, b) => a.end - b.end);
  let sure = 0, all = 0;
  return ends.map((row) => ({ at: row.end, sure: (sure += spent(row.cost)), all: (all += charged(row.cost)) }));
}

function drawChart() {
  const subject = view.chosen?.children.length ? view.chosen : null;
  const [from, to] = subject ? [subject.start, subject.end] : [0, run.seconds];
  const cap = (subject ?? run).cap?.[view.measure];
  const points = spendPoints(subject);
  const total = points.at(-1)?.all ?? 0;
  // A cap far above the spend would flatten the curve.
  const capFits = cap != null && (cap <= total * 8 || !total);
  const top = Math.max(total, capFits ? cap : 0) * 1.12 || 1;
  const chart = $("chart");
  const { width, height } = chart.getBoundingClientRect();
  const levels = ticks(0, top, 4, view.measure === DOLLARS ? 0 : 1);
  const left = 14 + 7 * Math.max(...levels.map(([n]) => amount(n).length));
  const right = width - 2, floor = height - 20;
  const reach = right - left - 18; // Short of the edge, so that the last step shows.
  const x = (at) => left + ((at - from) / (to - from || 1)) * reach;
  const y = (n) => floor - (n / top) * (floor - 8);
  const level = (n, name) => draw("line", { class: name, x1: left, x2: right, y1: y(n), y2: y(n) });

  chart.replaceChildren();
  for (const [n] of levels) {
    level(n, "grid");
    draw("text", { x: left - 8, y: y(n) + 4, "text-anchor": "end" }, amount(n));
  }
  for (const [at, label] of timeTicks(from, to, width / 90)) {
    draw("text", { x: x(at), y: height - 3, "text-anchor": "middle" }, label);
  }
  const visible = points.filter((p, n) => Math.round(x(p.at)) !== Math.round(x(points[n + 1]?.at)));
  const steps = (key) => visible.map((p) => `H${x(p.at)}V${y(p[key])}`).join("") + `H${right}`;
  const back = visible.map((p, n) => `H${x(p.at)}V${y(visible[n - 1]?.sure ?? 0)}`).reverse().join("");
  const origin = `M${left},${floor}`;
  draw("path", { class: "area", d: `${origin}${steps("sure")}V${floor}Z` });
  draw("path", { class: "doubt", d: `${origin}${steps("all")}V${y(points.at(-1)?.sure ?? 0)}${back}Z` });
  draw("path", { class: "curve", d: origin + steps("sure") });
  if (capFits) {
    level(cap, "cap");
    draw("text", { class: "cap-label", x: right, y: y(cap) - 6, "text-anchor": "end" }, `cap ${amount(cap)}`);
  }

  const sum = (point) => listed(
    amount(point?.sure ?? 0), point?.all > point?.sure && `${amount(point.all - point.sure)} unconfirmed`);
  const used = cap == null ? `no overall cap on ${MEASURES[view.measure].toLowerCase()}`
    : `${cap ? count((100 * total) / cap) + "% of " : ""}the cap of ${amount(cap)}`;
  const summary = listed(sum(points.at(-1)), used);
  $("subject").textContent = subject ? `in ${texts[subject.name]}` : "";
  $("reading").textContent = summary;
  chart.setAttribute("aria-label", `${MEASURES[view.measure]} over time: ${summary}`);
  const cursor = draw("path", { class: "cursor" });
  chart.onpointermove = (event) => {
    const px = Math.min(left + reach, Math.max(left, event.clientX - chart.getBoundingClientRect().left));
    const at = from + ((px - left) / reach) * (to - from);
    cursor.setAttribute("d", `M${px},8V${floor}`);
    $("reading").textContent = `${sum(points.findLast((p) => p.at <= at))} by ${time(at)}`;
  };
  chart.onpointerleave = () => {
    cursor.removeAttribute("d");
    $("reading").textContent = summary;
  };
}

// The timeline. Only the rows in sight are in the page, so its length does not matter.

function linkRows() {
  const path = [];
  rows.forEach((row, index) => {
    Object.assign(row, { index, last: index, parent: path[row.depth - 1], children: [], open: true });
    (row.parent?.children ?? view.roots).push(row);
    path[row.depth] = row;
  });
  for (const row of rows.toReversed()) {
    if (row.parent) row.parent.last = Math.max(row.parent.last, row.last);
  }
}

const isBad = (row) => row.state === "failed" || row.state === "not sent";

function filterRows() {
  const query = $("search").value.trim().toLowerCase();
  const trouble = $("trouble").checked;
  const found = query && texts.map((text) => text.toLowerCase().includes(query));
  const matches = (row) =>
    (!trouble || row.problem) &&
    (!query || found[row.name] || found[row.remarks] || row.content?.some((n, i) => i % 2 && found[n]));
  for (const row of rows) row.wanted = matches(row);
  const total = rows.filter((row) => row.wanted).length;
  for (const row of rows.toReversed()) {
    if (row.wanted && row.parent) {
      row.parent.wanted = true;
      row.parent.open ||= Boolean(query || trouble);
    }
  }
  $("count").textContent = query || trouble ? plural(total, "match", "matches") : plural(total, "span");
  $("rows").scrollTop = 0;
  listRows();
}

function listRows() {
  const stack = [];
  const visit = (siblings) => {
    const wanted = siblings.filter((row) => row.wanted);
    if ($("dearest").checked) wanted.sort((a, b) => charged(b.cost) - charged(a.cost));
    for (const row of wanted.reverse()) stack.push(row);
  };
  view.shown = [];
  for (visit(view.roots); stack.length; ) {
    const row = stack.pop();
    view.shown.push(row);
    if (row.open) visit(row.children);
  }
  $("sheet").style.height = `${view.shown.length * ROW_HEIGHT + 8}px`;
  drawRows();
}

function drawRows() {
  const first = Math.max(0, Math.floor($("rows").scrollTop / ROW_HEIGHT) - 5);
  const slice = view.shown.slice(first, first + Math.max(innerHeight, 420) / ROW_HEIGHT + 10);
  $("sheet").replaceChildren(...slice.map((row, n) => rowElement(row, first + n)));
}

function rowElement(row, place) {
  const branch = row.children.length > 0;
  const twist = make("span", "twist");
  const label = make("span", `label ${branch ? "branch" : ""} ${isBad(row) ? "bad" : ""}`,
    twist, make("span", `dot ${row.kind}`), make("span", "name clip", texts[row.name]),
    make("span", "quiet clip remarks", texts[row.remarks]), make("span", "quiet clip said", preview(row)));
  label.style.paddingLeft = `${Math.min(row.depth, 12) * 14}px`;
  const cost = row.cost ? bounded(row.cost) : "";
  const element = make("div", "row", label, make("span", "amount", cost), make("div", "track", ...bars(row)));
  element.style.top = `${place * ROW_HEIGHT}px`;
  element.title = listed(texts[row.name], time(row.end - row.start), texts[row.remarks]);
  Object.assign(element, { id: `row-${row.index}`, role: "treeitem", ariaLevel: row.depth + 1 });
  element.ariaSelected = row === view.chosen;
  if (branch) element.ariaExpanded = row.open;
  element.onclick = (event) => {
    if (event.detail === 2 && event.target !== twist) zoom(row.start, row.end);
    else if (branch && event.target === twist) fold(row, !row.open);
    else choose(row);
  };
  return element;
}

// What a call or tool said. A folded row shows its first prompt, which tells batch items apart.
function preview(row) {
  if (!row.children.length) return texts[row.content?.at(-1)]?.slice(0, 120) ?? "";
  if (row.open) return "";
  let first = row;
  while (!first.content && first.children.length) first = first.children[0];
  return pairs(first.content).findLast(([role]) => role === "user")?.[1].slice(0, 120) ?? "";
}

function bars(row) {
  const sent = Math.min(row.end, row.start + (row.waited ?? 0));
  const look = { failed: `${row.kind} failed`, "not sent": "failed hollow", replayed: "call hollow", unfinished: `${row.kind} open` };
  return [
    row.waited && bar(row.held ? "held" : "queued", row.start, sent),
    row.retry && bar("queued", row.end, row.end + row.retry),
    bar(look[row.state] ?? row.kind, sent, row.end),
  ].filter(Boolean);
}

const percent = (at) => (100 * (at - view.from)) / (view.to - view.from || 1);

function bar(className, from, to) {
  if (to < view.from || from > view.to) return null;
  const element = make("i", className);
  const left = Math.max(0, percent(from));
  element.style.left = `min(${left}%, 100% - 4px)`;
  element.style.width = `${Math.min(100, percent(to)) - left}%`;
  return element;
}

function drawRuler() {
  const marks = timeTicks(view.from, view.to, $("ticks").clientWidth / 80);
  $("ticks").replaceChildren(...marks.filter(([at]) => percent(at) < 96).map(([at, label]) => {
    const mark = make("span", "", label);
    mark.style.left = `${percent(at)}%`;
    return mark;
  }));
}

function zoom(from, to) {
  Object.assign(view, { from, to: Math.max(to, from + 1e-5) });
  $("unzoom").hidden = from <= 0 && to >= run.seconds;
  drawRuler();
  drawRows();
}

function dragToZoom(down) {
  const ruler = $("ticks");
  const { left, width } = ruler.getBoundingClientRect();
  const at = (event) =>
    view.from + Math.min(1, Math.max(0, (event.clientX - left) / width)) * (view.to - view.from);
  const range = (event) => [at(down), at(event)].sort((a, b) => a - b);
  ruler.setPointerCapture(down.pointerId);
  ruler.onpointermove = (event) => {
    ruler.querySelector("i")?.remove();
    ruler.append(bar("", ...range(event)) ?? "");
  };
  ruler.onpointerup = (event) => {
    ruler.onpointermove = ruler.onpointerup = null;
    if (Math.abs(event.clientX - down.clientX) > 4) zoom(...range(event));
    else drawRuler();
  };
}

function fold(row, open) {
  row.open = open;
  listRows();
}

function foldAll() {
  const open = $("fold").textContent === "Expand";
  const lone = view.roots.length === 1; // Folding the only root would leave one line.
  for (const row of rows) row.open = open || (lone && !row.depth);
  $("fold").textContent = open ? "Collapse" : "Expand";
  listRows();
}

function choose(row) {
  view.chosen = row;
  $("details").hidden = !row;
  $("rows").setAttribute("aria-activedescendant", row ? `row-${row.index}` : "");
  if (row) drawDetails(row);
  drawRuler();
  drawRows();
  drawChart();
}

function drawDetails(row) {
  const button = (name, onclick) => Object.assign(make("button", "", name), { onclick });
  const caps = row.cap?.map((n, m) => n != null && `${amount(n, m)} ${m === DOLLARS ? "" : MEASURES[m].toLowerCase()}`);
  const facts = [
    ["took", `${time(row.end - row.start)}, from ${time(row.start)}`],
    ...(caps ? [["could spend", listed(...caps)]] : []),
    ...pairs(row.facts),
  ];
  $("details").replaceChildren(
    make("div", "head", make("span", "quiet", row.kind), make("span", "end"),
      button("Zoom", () => zoom(row.start, row.end)), button("Close", () => choose(null))),
    make("h2", "", texts[row.name]),
    texts[row.remarks] && make("p", isBad(row) ? "bad" : "", texts[row.remarks]),
    make("dl", "", ...facts.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)])),
    ...pairs(row.content).map(([name, text]) => make("div", "", make("h3", "", name), make("pre", "", text))),
  );
}

function onKey(event) {
  const { shown, chosen } = view;
  const place = shown.indexOf(chosen);
  const moves = { ArrowDown: place + 1, ArrowUp: place - 1, Home: 0, End: shown.length - 1 };
  if (shown[moves[event.key]]) {
    const pane = $("rows"), top = moves[event.key] * ROW_HEIGHT;
    pane.scrollTop = Math.min(top, Math.max(pane.scrollTop, top + 2 * ROW_HEIGHT - pane.clientHeight));
    choose(shown[moves[event.key]]);
  } else if (chosen && (event.key === "ArrowLeft" || event.key === "ArrowRight")) {
    fold(chosen, event.key === "ArrowRight");
  } else if (event.key === "Escape") choose(null);
  else return;
  event.preventDefault();
}

// Start

function setMeasure(measure) {
  view.measure = measure;
  for (const button of $("measures").children) button.ariaPressed = button.textContent === MEASURES[measure];
  $("unit").textContent = MEASURES[measure];
  drawGroups();
  drawChart();
  listRows();
}

// Offers the measures that mean something here, and gives the one whose cap is nearest.
function offerMeasures() {
  const capped = (m) => run.cap?.[m] != null || rows.some((row) => row.cap?.[m] != null);
  const priced = charged(run.cost, DOLLARS) > 0;
  const offered = [DOLLARS, TOKENS, INPUT, OUTPUT, CALLS].filter(
    (m) => m === TOKENS || m === CALLS || capped(m) || (m === DOLLARS && priced));
  for (const measure of offered) {
    const button = make("button", "", MEASURES[measure]);
    button.onclick = () => setMeasure(measure);
    $("measures").append(button);
  }
  const used = (m) => (run.cap[m] ? charged(run.cost, m) / run.cap[m] : 1);
  const tightest = offered.filter((m) => run.cap?.[m] != null).sort((a, b) => used(b) - used(a));
  return tightest[0] ?? (priced && !charged(run.cost, UNPRICED) ? DOLLARS : TOKENS);
}

document.title = $("title").textContent = run.title;
if (rows.length) $("began").textContent = new Date(run.began * 1000).toLocaleString();
$("notice").textContent = run.notice || (!rows.length ? "Nothing has been recorded."
  : rows.some((row) => row.state === "unfinished") ? "The run was unfinished when this page was saved. Calls under way are not counted." : "");
$("notice").hidden = !$("notice").textContent;
linkRows();
drawTiles();
filterRows();
if (rows.length > MAX_OPEN_ROWS) foldAll();
setMeasure(offerMeasures());
drawRuler();
$("search").oninput = $("trouble").onchange = filterRows;
$("dearest").onchange = listRows;
$("fold").onclick = foldAll;
$("unzoom").onclick = () => zoom(0, run.seconds);
$("ticks").onpointerdown = dragToZoom;
$("rows").onscroll = drawRows;
$("rows").onkeydown = onKey;
onresize = () => { drawChart(); drawRuler(); drawRows(); };
