"use strict";
// Names come from users' code, so text enters the page only as text nodes, through `make`.

const POLL_MS = 1000;
const MAX_POINTS = 120;
const MIN_POINTS = 30;
const MAX_ROWS = 24;
const LINK_COLOURS = { open: "green", idle: "quiet", stopping: "amber", unreachable: "red" };

let histories = new Map();

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function number(value) {
  if (value == null) return "–";
  const digits = value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return value.toLocaleString("en", { maximumFractionDigits: digits });
}

const percent = (share) => (share == null ? "–" : `${Math.round(share * 100)}%`);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// `series` is a list of [label, field, colour].
function figure(title, series, point, picture) {
  const entries = series.map(([label, field, colour]) =>
    make("span", colour, make("b", "", number(point[field])), ` ${label}`));
  return make("figure", "", make("figcaption", "", title), make("p", "legend", ...entries), picture);
}

function lineChart(title, series, history) {
  const top = Math.max(...series.flatMap(([, field]) => history.map((p) => p[field]))) || 1;
  const width = Math.max(history.length, MIN_POINTS) - 1;
  const lines = series.map(([, field, colour]) => {
    const steps = history.map((point, index) => {
      if (point[field] == null) return "";
      const pen = history[index - 1]?.[field] == null ? "M" : "L";
      return `${pen}${width - history.length + 1 + index} ${98 - (88 * point[field]) / top}`;
    });
    return draw("path", { class: colour, d: steps.join("") });
  });
  const box = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", "aria-hidden": true };
  return figure(title, series, history.at(-1), draw("svg", box, ...lines));
}

function splitChart(title, series, point) {
  const whole = sum(series, ([, field]) => point[field]) || 1;
  let x = 0;
  const parts = series.map(([, field, colour]) => {
    const width = point[field] / whole;
    x += width;
    return draw("rect", { class: colour, x: x - width, width, height: 1 });
  });
  const box = { class: "split", viewBox: "0 0 1 1", preserveAspectRatio: "none" };
  return figure(title, series, point, draw("svg", box, ...parts));
}

function charts(history) {
  return make("div", "charts",
    lineChart("Per second", [
      ["requests", "requests_per_second", "blue"], ["errors", "errors_per_second", "red"],
    ], history),
    lineChart("Latency, ms", [["p50", "p50_ms", "blue"], ["p99", "p99_ms", "violet"]], history),
    lineChart("Load", [["in replicas", "ongoing", "blue"], ["queued", "queued", "amber"]], history),
    splitChart("Where the time goes, mean ms", [
      ["queue", "queue_ms", "amber"], ["replica", "replica_ms", "blue"],
      ["gateway", "overhead_ms", "green"],
    ], history.at(-1)));
}

function replicaTable(deployments) {
  const rows = deployments.flatMap(({ name, replicas }) => {
    if (!replicas.length) return [[name, "no replicas"]];
    return replicas.map((replica) => [
      name, replica.id, replica.host, make("span", LINK_COLOURS[replica.link], replica.link),
      `${replica.ongoing} / ${replica.capacity}`,
      percent(replica.vitals?.cpu), percent(replica.vitals?.blocked),
    ]);
  });
  if (rows.length > MAX_ROWS) {
    rows.splice(MAX_ROWS, Infinity, [`and ${rows.length - MAX_ROWS} more`]);
  }
  const titles = ["Deployment", "Replica", "Node", "Link", "Requests", "CPU", "Loop blocked"];
  const row = (tag, cells) => make("tr", "", ...titles.map((_, i) => make(tag, "", cells[i] ?? "")));
  return make("table", "", row("th", titles), ...rows.map((cells) => row("td", cells)));
}

function card(app) {
  const linked = app.via === "link";
  return make("section", "",
    make("header", "",
      make("h2", "", app.name),
      make("span", "quiet", app.route),
      make("span", `tag ${linked ? "green" : "amber"}`, app.via),
      make("span", "quiet", `${plural(app.requests, "request")}, ${plural(app.errors, "error")}`)),
    linked ? "" : make("p", "amber", `Through Serve's proxy, because ${app.fallback_reason}.`),
    app.requests || app.deployments.some(isAtWork) ? charts(histories.get(app.name)) : "",
    linked ? replicaTable(app.deployments) : "");
}

function isAtWork(deployment) {
  return deployment.queued || deployment.replicas.some((replica) => replica.ongoing);
}

function remember(applications) {
  histories = new Map(applications.map((app) => {
    const point = {
      ...app.recent,
      queued: sum(app.deployments, (deployment) => deployment.queued),
      ongoing: sum(app.deployments.flatMap((d) => d.replicas), (replica) => replica.ongoing),
    };
    return [app.name, [...(histories.get(app.name) ?? []), point].slice(-MAX_POINTS)];
  }));
}

function facts(status) {
  const { workers, table_age_seconds: age } = status;
  return [
    `${status.id}, version ${status.version}`,
    status.bridge ? `bridge ${status.bridge}` : "no bridge",
    age == null ? "no table yet" : `table ${number(Math.round(age * 10) / 10)} s old`,
    `${plural(workers.length, "worker")}, ${workers.map((w) => percent(w.busy)).join(" ")} busy`,
    plural(sum(workers, (worker) => worker.connections), "connection"),
    ...(status.worker_restarts ? [plural(status.worker_restarts, "worker restart")] : []),
  ].join(" · ");
}

function showState(text, colour) {
  const tag = document.getElementById("state");
  tag.className = `tag ${colour}`;
  if (tag.textContent !== text) tag.textContent = text;
}

function show(status) {
  if (status.draining) showState("draining", "amber");
  else if (status.ready) showState("ready", "green");
  else showState("not ready", "red");
  document.getElementById("facts").textContent = facts(status);
  document.getElementById("notes").replaceChildren(
    ...status.diagnoses.map((d) => make("p", "note diagnosis", make("b", "red", "Slow"), d.message)),
    ...status.warnings.map((text) => make("p", "note", make("b", "amber", "Warning"), text)));
  const cards = status.applications.map(card);
  document.getElementById("applications").replaceChildren(
    ...(cards.length ? cards : [make("section", "quiet", "No applications yet.")]));
}

async function poll() {
  const status = await fetch("status", { signal: AbortSignal.timeout(5000) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (!status) return showState("no answer", "red");
  remember(status.applications);
  // Redrawing would take away what someone is selecting to copy.
  if (getSelection().isCollapsed) show(status);
}

poll();
