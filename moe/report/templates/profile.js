// User text enters the page only as text nodes. It is never passed to Plotly, which parses labels as markup.
const getElement = (id) => document.getElementById(id);
const record = JSON.parse(getElement("record").textContent);
const { layers, domains } = record;
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
// The colorblind-safe palette of Okabe and Ito, https://jfly.uni-koeln.de/color/
const PALETTE = ["#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7"];
const LOAD_UNIT = "× mean load";
const MIN_LOAD_SCALE = 2; // the mean load is at most halfway up the color scale, so small differences look small
const MIN_COACTIVATION_SCALE = 0.01; // with k=1, every fraction is 0
const PLOT_HEIGHT = 340;
const expertIds = [...Array(record.num_experts).keys()];

// A `layerIndex` is an index into `layers`, which contains only the MoE layers.

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createRow(cellTag, cells) {
  return createElement("tr", {}, ...cells.map((cell) => createElement(cellTag, {}, cell)));
}

function fillTable(id, header, rows) {
  getElement(id).replaceChildren(createRow("th", header), ...rows.map((cells) => createRow("td", cells)));
}

function createExpertButton(expertId, label = expertId) {
  return createElement("button", { onclick: () => selectExpert(getElement("layer").value, expertId) }, label);
}

function buildAxis(title, options = {}) {
  return { title: { text: title }, gridcolor: "#8883", zeroline: false, ...options };
}

function drawPlot(id, trace, layoutOverrides) {
  const layout = {
    height: PLOT_HEIGHT,
    margin: { l: 50, r: 10, t: 10, b: 45 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { color: getComputedStyle(document.body).color, family: "system-ui, sans-serif" },
    uirevision: id, // preserves the zoom across redraws
    ...layoutOverrides,
  };
  return Plotly.react(id, [trace], layout, { responsive: true, displayModeBar: false });
}

// Returns a color range from 0 to the largest value in `rows`, or to `minScale` if that is larger.
// Plotly ignores `zmin` unless `zmax` is also set.
function buildColorRange(rows, minScale) {
  return { zmin: 0, zmax: rows.flat().reduce((max, value) => Math.max(max, value), minScale) };
}

// Calls `callback` with the nearest integer x and y coordinates of each click in the plot area of `id`.
// Plotly's own `plotly_click` reports its hover state, which it updates at most every 50 ms, so a click that closely
// follows a pointer move would report the previous point or none.
function addPlotClickListener(id, callback) {
  const plot = getElement(id);
  const interpolate = ([start, end], fraction) => Math.round(start + fraction * (end - start));
  let coordinates;
  // The coordinates are read before the click, because a double click resets the axis ranges.
  plot.addEventListener("pointerdown", ({ target, clientX, clientY }) => {
    coordinates = undefined;
    if (!target.matches(".nsewdrag")) return;
    const { left, bottom, width, height } = target.getBoundingClientRect();
    coordinates = [
      interpolate(plot.layout.xaxis.range, (clientX - left) / width),
      interpolate(plot.layout.yaxis.range, (bottom - clientY) / height),
    ];
  });
  plot.addEventListener("click", () => coordinates && callback(...coordinates));
}

function computeMeanRate(layer) {
  const enabledExperts = layer.experts.filter((expert) => expert.status !== "masked");
  return enabledExperts.reduce((sum, expert) => sum + expert.rate, 0) / enabledExperts.length;
}

// Returns the metrics that the heatmap can show.
function buildMetrics() {
  const loadMetric = { name: "load", unit: LOAD_UNIT, minScale: MIN_LOAD_SCALE, getValue: (expert) => expert.load };
  if (domains.length === 1) return [loadMetric];
  const meanRates = layers.map(computeMeanRate);
  const domainMetrics = domains.map((domain, domainIndex) => ({
    name: `load in ${domain.name}`,
    unit: LOAD_UNIT,
    minScale: MIN_LOAD_SCALE,
    getValue: (expert, layerIndex) => expert.domain_counts[domainIndex] / domain.tokens / meanRates[layerIndex],
  }));
  const specialization = {
    name: "domain specialization",
    unit: "0 to 1",
    minScale: 1,
    getValue: (expert) => expert.specialisation,
  };
  return [loadMetric, specialization, ...domainMetrics];
}

const metrics = buildMetrics();

function drawHeatmap(layerIndex, expertId) {
  const { unit, minScale, getValue } = metrics[getElement("metric").value];
  const values = layers.map((layer, row) =>
    layer.experts.map((expert) => (expert.status === "masked" ? null : getValue(expert, row))),
  );
  const trace = {
    type: "heatmap",
    y: layers.map((layer) => String(layer.layer)),
    z: values,
    ...buildColorRange(values, minScale),
    colorscale: "Viridis",
    colorbar: { title: { text: unit, side: "right" }, thickness: 12, outlinewidth: 0 },
    hovertemplate: "layer %{y}, expert %{x}: %{z:.2f}<extra></extra>",
  };
  const buildOutline = (color, width) => ({
    type: "rect",
    x0: expertId - 0.5,
    x1: expertId + 0.5,
    y0: layerIndex - 0.5,
    y1: layerIndex + 0.5,
    line: { color, width },
  });
  return drawPlot("heatmap", trace, {
    height: Math.min(720, Math.max(220, 60 + 22 * layers.length)),
    xaxis: buildAxis("expert"),
    yaxis: buildAxis("layer", { type: "category", autorange: "reversed" }),
    shapes: [buildOutline("#000", 4), buildOutline("#fff", 2)],
  });
}

function drawExpertDetails(layerIndex, expertId) {
  const expert = layers[layerIndex].experts[expertId];
  getElement("expert-title").textContent = `Layer ${layers[layerIndex].layer}, expert ${expertId}: ${expert.status}`;
  getElement("expert-summary").textContent =
    `${expert.count.toLocaleString("en")} tokens (${formatPercent(expert.rate)}), ` +
    `${expert.load.toFixed(2)} times the mean load.`;

  const domainRates = domains.map((domain, index) => formatPercent(expert.domain_counts[index] / domain.tokens));
  fillTable("expert-domains", domains.map((domain) => domain.name), [domainRates]);

  // A profile of format 1 has no token names.
  const tokenRows = expert.tokens.map(({ id, name, count, of: occurrences, example: [before, token, after] }) => [
    createElement("bdi", { className: "token-name" }, name ?? `token ${id}`),
    `${count} of ${occurrences}`.replaceAll(" ", "\u00a0"),
    createElement("bdi", { className: "example" }, before, createElement("mark", {}, token), after),
  ]);
  fillTable("expert-tokens", tokenRows.length ? ["token", "routed here", "example"] : ["None."], tokenRows);

  const partnerNodes = expert.partners.flatMap(({ expert: partnerId, count, lift }) => [
    createExpertButton(partnerId, `${partnerId}: ${formatPercent(count / expert.count)}, lift ${lift.toFixed(1)}`),
    " ",
  ]);
  getElement("expert-partners").replaceChildren(...(partnerNodes.length ? partnerNodes : ["None."]));
}

// Returns a Map from expert to color, for the most frequent top-1 experts in the samples.
function assignExpertColors(layerIndex) {
  const top1Experts = record.samples.flatMap((sample) => sample.experts[layerIndex].flatMap((ids) => ids.slice(0, 1)));
  const groups = [...Map.groupBy(top1Experts, (expertId) => expertId)].sort((a, b) => b[1].length - a[1].length);
  return new Map(groups.slice(0, PALETTE.length).map(([expertId], rank) => [expertId, PALETTE[rank]]));
}

function applyColor(element, color) {
  if (color) element.style.setProperty("--hue", color);
  return element;
}

// `expertsByToken` lists the experts of each token that `text` is decoded from.
function createTokenSpan(text, expertsByToken, layerIndex, selectedExpertId, colors) {
  const top1Expert = expertsByToken.at(-1)[0]; // only a character's last token attends to all of its bytes
  const title = `experts ${expertsByToken.map((ids) => ids.join(", ")).join(" | ")}`;
  const className = expertsByToken.flat().includes(selectedExpertId) ? "selected" : "";
  const span = createElement("span", { title, className }, text);
  if (top1Expert !== undefined) {
    span.onclick = () => selectExpert(layerIndex, top1Expert);
    span.dataset.expert = top1Expert;
  }
  return applyColor(span, colors.get(top1Expert));
}

function drawSamples(layerIndex, expertId) {
  const colors = assignExpertColors(layerIndex);
  const legendNodes = [...colors].flatMap(([id, color]) => [applyColor(createExpertButton(id), color), " "]);
  getElement("legend").replaceChildren(...legendNodes);

  const nodes = [];
  let previousDomain;
  for (const sample of record.samples) {
    if (sample.domain !== previousDomain) nodes.push(createElement("h3", {}, domains[sample.domain].name));
    previousDomain = sample.domain;
    const spans = sample.pieces.map(({ text, begin, end }) =>
      createTokenSpan(text, sample.experts[layerIndex].slice(begin, end), layerIndex, expertId, colors),
    );
    nodes.push(createElement("p", { className: "text" }, ...spans));
  }
  getElement("samples").replaceChildren(...nodes);
}

function drawLoadChart(layerIndex, expertId) {
  const { experts } = layers[layerIndex];
  const sortedIds = expertIds.toSorted((a, b) => experts[b].count - experts[a].count);
  const trace = {
    type: "bar",
    x: sortedIds.map(String),
    y: sortedIds.map((id) => experts[id].load),
    marker: { color: sortedIds.map((id) => (id === expertId ? PALETTE[0] : PALETTE[4])) },
    hovertemplate: "expert %{x}: %{y:.2f}<extra></extra>",
  };
  const axes = { xaxis: buildAxis("expert", { type: "category" }), yaxis: buildAxis(LOAD_UNIT) };
  return drawPlot("load-chart", trace, axes);
}

function drawCoactivation(layerIndex) {
  const { coactivation } = layers[layerIndex];
  getElement("coactivation-section").hidden = !coactivation;
  if (!coactivation) return undefined;
  const fractions = coactivation.map((counts, row) =>
    counts.map((count, column) => (row === column ? null : count / (counts[row] || 1))),
  );
  const trace = {
    type: "heatmap",
    z: fractions,
    ...buildColorRange(fractions, MIN_COACTIVATION_SCALE),
    colorscale: "Viridis",
    colorbar: { thickness: 12, outlinewidth: 0, tickformat: ".0%" },
    hovertemplate: "%{z:.1%} of expert %{y}'s tokens also selected %{x}<extra></extra>",
  };
  const axes = { xaxis: buildAxis("also selected"), yaxis: buildAxis("tokens of expert", { autorange: "reversed" }) };
  return drawPlot("coactivation", trace, axes);
}

function drawPage() {
  const layerIndex = Number(getElement("layer").value);
  const expertId = Number(getElement("expert").value);
  drawExpertDetails(layerIndex, expertId);
  drawSamples(layerIndex, expertId);
  return Promise.all([
    drawHeatmap(layerIndex, expertId),
    drawLoadChart(layerIndex, expertId),
    drawCoactivation(layerIndex),
  ]);
}

function selectExpert(layerIndex, expertId) {
  getElement("layer").value = layerIndex;
  getElement("expert").value = expertId;
  return drawPage();
}

function fillDropdown(id, labels) {
  getElement(id).append(...labels.map((label, index) => new Option(label, index)));
  getElement(id).onchange = drawPage;
}

// Returns the expert with the highest load weighted by specialization. With one domain, that is the highest load.
function findInitialExpert() {
  const candidates = layers.flatMap((layer, layerIndex) =>
    layer.experts.map((expert, expertId) => {
      const score = (expert.specialisation + 0.01) * expert.load;
      return { score, layerIndex, expertId };
    }),
  );
  return candidates.reduce((best, candidate) => (candidate.score > best.score ? candidate : best));
}

fillDropdown("metric", metrics.map((metric) => metric.name));
fillDropdown("layer", layers.map((layer) => layer.layer));
fillDropdown("expert", expertIds);
getElement("show-ids").onchange = (event) => getElement("samples").classList.toggle("with-ids", event.target.checked);
darkModeQuery.onchange = drawPage;

const initialExpert = findInitialExpert();
await selectExpert(initialExpert.layerIndex, initialExpert.expertId);
addPlotClickListener("heatmap", (expertId, layerIndex) => {
  if (layers[layerIndex]?.experts[expertId]) selectExpert(layerIndex, expertId);
});
addPlotClickListener("load-chart", (barIndex) => {
  const expertId = getElement("load-chart").data[0].x[barIndex];
  if (expertId !== undefined) selectExpert(getElement("layer").value, expertId);
});
document.body.dataset.ready = "";
