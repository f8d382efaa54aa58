"use strict";
// Text from bundles and errors only ever becomes text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const AXES = ["verdict", "env", "device", "dtype", "flags"];
const SVG = new Set(["svg", "line", "rect", "circle", "text", "polyline", "polygon"]);
const rank = (cell) => (cell.verdict === "skipped" ? data.verdicts.length : data.verdicts.indexOf(cell.verdict));
const figure = (value) => (value === null ? "n/a" : Number.isInteger(value) ? String(value) : value.toExponential(1));
const check = (value) => (value === null ? "n/a" : value ? "passes" : "fails");

function make(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function button(cell, labels, onclick) {
  return Object.assign(make("button", { class: cell.verdict }, ...labels), { onclick });
}

function plot(outputs) {
  const rows = outputs.filter((output) => output.eager_error !== null);
  const values = rows.flatMap((o) => [o.eager_error, o.compiled_error, o.envelope]).filter((value) => value > 0);
  if (!values.length) return make("p", {}, rows.length ? "Both sides equal float64 exactly." : "");
  const low = Math.floor(Math.log10(Math.min(...values))) - 1, high = Math.ceil(Math.log10(Math.max(...values)) + 0.1);
  const x = (value) => (value > 0 ? 145 + (335 * (Math.log10(value) - low)) / (high - low) : 112);
  const bottom = 10 + 24 * rows.length, parts = [make("text", { x: 109, y: bottom + 14 }, "0")];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 7)) {
    const at = x(10 ** power);
    parts.push(make("line", { x1: at, x2: at, y1: 4, y2: bottom }));
    parts.push(make("text", { x: at, y: bottom + 14, "text-anchor": "middle" }, `1e${power}`));
  }
  rows.forEach((output, row) => {
    const y = 20 + 24 * row;
    parts.push(make("text", { x: 0, y: y + 4 }, output.path.slice(-17)));
    if (output.envelope) parts.push(make("rect", { class: "envelope", x: 106, y: y - 9, width: x(output.envelope) - 106, height: 18 }));
    parts.push(make("circle", { class: "eager", cx: x(output.eager_error), cy: y, r: 7 }));
    parts.push(make("circle", { class: "compiled", cx: x(output.compiled_error), cy: y, r: 4 }));
  });
  const caption = "RMS error against float64. The ring is eager, the dot is compiled, and the band is what rounding explains.";
  const picture = make("svg", { viewBox: `0 0 500 ${bottom + 20}`, role: "img", "aria-label": caption }, ...parts);
  return make("div", {}, picture, make("small", {}, caption));
}

// Rounding's band is far too thin to see beside the loss itself, so the difference gets a panel of its own.
function curves(losses) {
  const steps = losses.eager.map((_, step) => step).filter((s) => losses.eager[s] !== null && losses.compiled[s] !== null);
  const x = (step) => 60 + (430 * step) / Math.max(losses.eager.length - 1, 1);
  function panel(top, label, lines, band) {
    const values = [...Object.values(lines), ...band].flatMap((line) => steps.map(line));
    const low = Math.min(...values), high = Math.max(...values);
    const points = (line) => steps.map((s) => `${x(s)},${top + 90 - (90 * (line(s) - low)) / (high - low || 1)}`);
    return [
      make("text", { x: 60, y: top - 6 }, label),
      make("text", { x: 0, y: top + 8 }, high.toPrecision(3)),
      make("text", { x: 0, y: top + 90 }, low.toPrecision(3)),
      ...(band.length ? [make("polygon", { class: "envelope", points: [...points(band[0]), ...points(band[1]).reverse()].join(" ") })] : []),
      ...Object.entries(lines).map(([side, line]) => make("polyline", { class: side, points: points(line).join(" ") })),
    ];
  }
  if (!steps.length) return make("p", {}, losses.note);
  const width = (step) => losses.band[step] ?? 0;
  const picture = make(
    "svg", { id: "losses", viewBox: "0 0 500 250", role: "img", "aria-label": losses.note },
    ...panel(18, "loss: eager wide, compiled thin", { eager: (s) => losses.eager[s], compiled: (s) => losses.compiled[s] }, []),
    ...panel(138, "compiled minus eager, in the band that rounding alone gives",
      { compiled: (s) => losses.compiled[s] - losses.eager[s] }, [width, (s) => -width(s)]),
    make("text", { x: 60, y: 246 }, "step 0"),
    make("text", { x: 490, y: 246, "text-anchor": "end" }, `step ${losses.eager.length - 1}`),
  );
  return make("div", {}, picture, make("small", {}, losses.note));
}

function figures(outputs) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((text) => make(tag, {}, text)));
  const body = outputs.map((o) => row("td", [
    `${o.path} ${o.when}`.trim(),
    o.elements === null ? "n/a" : `${o.differing} of ${o.elements}`,
    figure(o.max_abs), check(o.assert_close), check(o.same),
  ]));
  return make("table", {}, row("th", ["result", "elements that differ", "max diff", "assert_close", "same"]), ...body);
}

function show(repro, cells, chosen) {
  const choices = cells.map((cell) => {
    const choice = button(cell, [`${cell.device}/${cell.dtype}/${cell.flags}: ${cell.verdict}`], () => show(repro, cells, cell));
    choice.setAttribute("aria-pressed", cell === chosen);
    return choice;
  });
  document.getElementById("detail").replaceChildren(
    make("p", {}, repro.conclusion),
    make("nav", {}, ...choices),
    make("h2", {}, chosen.id),
    make("p", {}, make("strong", {}, chosen.verdict), `. ${chosen.reason}`),
    ...(chosen.outputs.length ? [plot(chosen.outputs), figures(chosen.outputs)] : []),
    ...(chosen.losses ? [curves(chosen.losses)] : []),
    make("p", {}, [...chosen.facts, `Machine: ${chosen.machine}.`].join(" ")),
    ...(chosen.log ? [make("pre", {}, chosen.log)] : []),
  );
}

function draw() {
  const search = form.elements.search.value.toLowerCase();
  const passes = (cell) =>
    AXES.every((axis) => !form.elements[axis].value || cell[axis] === form.elements[axis].value) &&
    `${cell.id} ${cell.reason}`.toLowerCase().includes(search);
  const envs = data.envs.filter((env) => !form.elements.env.value || env === form.elements.env.value);
  const body = make("tbody", {});
  let shown = 0;
  for (const repro of data.repros) {
    const cells = repro.cells.filter(passes).sort((a, b) => rank(a) - rank(b));
    if (!cells.length) continue;
    shown += cells.length;
    const entries = envs.map((env) => {
      const here = cells.filter((cell) => cell.env === env), [worst] = here;
      return make("td", {}, worst ? button(worst, [worst.verdict, make("small", {}, worst.amount)], () => show(repro, here, worst)) : "");
    });
    body.append(make("tr", {}, make("th", { scope: "row" }, repro.name, make("small", {}, repro.remark)), ...entries));
  }
  const head = make("tr", {}, ...["repro", ...envs].map((name) => make("th", { scope: "col" }, name)));
  document.getElementById("grid").replaceChildren(make("thead", {}, head), body);
  document.getElementById("count").textContent = shown
    ? `${shown} cells match. Each entry shows the worst verdict over devices, dtypes and flags.`
    : "No cell matches these filters.";
}

for (const axis of AXES) {
  const values = new Set(data.repros.flatMap((repro) => repro.cells.map((cell) => cell[axis])));
  const options = [...values].map((value) => make("option", { value }, value));
  const select = make("select", { name: axis }, make("option", { value: "" }, "all"), ...options);
  form.append(make("label", {}, `${axis === "env" ? "release" : axis} `, select));
}
form.oninput = draw;
form.onsubmit = (event) => event.preventDefault();
draw();
