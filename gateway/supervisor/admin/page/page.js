// The cards, and the loop that keeps them current.

const POLL_MS = 1000;
const MAX_POINTS = 120;
const LINK_COLOURS = { open: "green", idle: "quiet", stopping: "amber", unreachable: "red" };
const QUIET_STATES = [null, "running", "scaled_to_zero"];

let latest = null;
let histories = new Map();
const unfolded = new Set(); // the idle applications that the reader has opened

const outOf = (part, whole) => (whole == null ? number(part) : `${number(part)} / ${whole}`);
const loadGauge = (load, capacity) =>
  (load == null ? "–" : gauge(outOf(load, capacity), load / capacity));

function deploymentTable(app) {
  return table([
    ["Deployment", "name"], ["State", ""], ["Replicas", "figure wide"], ["Load", "figure"],
    ["Queued", "figure wide"], ["Per second", "figure wide"], ["Errors/s", "figure wide"],
    ["Own ms", "figure wide"], ["Time", "figure"],
  ], app.deployments.map((d) => [
    d.name, make("span", stateColour(d.state), words(d.state ?? "–")),
    outOf(d.running_replicas, d.target_replicas), loadGauge(d.load, d.capacity),
    number(d.queued + d.handle_queued), number(d.requests_per_second),
    make("span", d.errors_per_second ? "red" : "", number(d.errors_per_second)),
    number(d.own_ms), percent(d.time_share),
  ]));
}

function linkCell(replica) {
  if (replica.ejected) return make("span", "red", `ejected: ${replica.ejected}`);
  return make("span", LINK_COLOURS[replica.link] ?? "quiet", replica.link ?? "–");
}

function replicaTable(app) {
  const rows = app.deployments.flatMap((d) => {
    const replicas = app.via === "link" && d.linked ? d.replicas : d.sampled_replicas;
    if (!replicas.length) return d.running_replicas ? [] : [[d.name, "no replicas"]];
    return replicas.map((replica) => [
      make("span", "", d.name, " ", make("span", "quiet id", replica.id)), linkCell(replica),
      replica.cluster ? `${replica.host} in ${replica.cluster}` : replica.host,
      loadGauge(replica.ongoing ?? replica.vitals.load, replica.capacity),
      percent(replica.vitals?.cpu), percent(replica.vitals?.blocked),
    ]);
  });
  return table([
    ["Replica", "name"], ["Link", ""], ["Node", "wide"], ["Ongoing", "figure"],
    ["CPU", "figure"], ["Loop blocked", "figure wide"],
  ], rows);
}

// Serve's own words. An application's only repeat its deployments', if they have any.
function messages(app) {
  const speaking = app.deployments.filter((d) => d.message);
  return (speaking.length || !app.message ? speaking : [app]).map(({ name, state, message }) =>
    make("pre", "", make("b", stateColour(state), `${name}: `), message));
}

function shares(title, percentages) {
  const parts = Object.entries(percentages).map(([name, share]) =>
    gauge(`${number(share)}% to ${name}`, share / 100, "violet"));
  return parts.length ? make("p", "shares", make("span", "quiet", title), ...parts) : "";
}

function notCarried(app) {
  return app.deployments.flatMap((d) => d.calls.flatMap((calls) => {
    const reasons = Object.entries(calls.not_carried).map(([why, n]) => `${number(n)} ${words(why)}`);
    if (!reasons.length) return [];
    return make("p", "quiet", `${d.name} to ${calls.deployment}: ${plural(calls.carried, "call")} ` +
      `on the link; through Serve's router: ${reasons.join(", ")}.`);
  }));
}

function decorators(app) {
  return app.deployments.flatMap(({ name, batches, multiplexed: cache }) => [
    ...batches.map((batch) => `Batches of ${name}${batch.method && "."}${batch.method}: ` +
      `${number(batch.mean_size)} on average and ${number(batch.largest_size)} at most, ` +
      `of ${number(batch.max_batch_size)}.`),
    ...(cache ? [`${name} holds ${number(cache.models)} of ${plural(cache.capacity, "model")}, ` +
      `after ${plural(cache.loads, "load")} and ${plural(cache.evictions, "eviction")}.`] : []),
  ]).map((text) => make("p", "quiet", text));
}

function lastErrors({ last_errors: errors }) {
  const log = errors.find((error) => error.exception && error.log)?.log;
  return [table([
    ["Last errors", "name"], ["Status", "wide"], ["Time", ""], ["Replica", "wide"],
    ["Request", "wide request"],
  ], errors.map((error) => [
    make("span", "red", error.exception ?? words(error.reason ?? "no exception")), error.status,
    new Date(error.time).toLocaleTimeString(), error.replica ?? "–", error.request_id,
  ])), log ? make("p", "quiet", `The latest traceback is in Ray's ${log}.`) : ""];
}

function heading(app, tag) {
  const counts = [plural(app.requests, "request")];
  if (app.server_errors) counts.push(plural(app.server_errors, "server error"));
  if (app.client_errors) counts.push(plural(app.client_errors, "client error"));
  if (app.clients_left) counts.push(`${plural(app.clients_left, "client")} left`);
  return make(tag, "",
    make("h2", "", app.name), make("span", "quiet", app.route || "no route"),
    stateTag(app.failing ? "failing" : app.state),
    app.via === "fallback" ? make("span", "tag amber", "fallback") : "",
    make("span", "quiet", counts.join(" · ")));
}

function body(app) {
  const isComposed = app.deployments.length > 1 || app.deployments.some((d) => d.calls.length);
  return [
    app.via === "fallback"
      ? make("p", "amber", `Through Serve's proxy, because ${app.fallback_reason}.`) : "",
    ...messages(app), shares("Split", app.split), shares("Mirror", app.mirror),
    app.requests || isAtWork(app) ? charts(histories.get(app.name)) : "",
    isComposed ? graph(app) : "", ...notCarried(app),
    isComposed ? deploymentTable(app) : "", replicaTable(app),
    ...decorators(app), ...lastErrors(app),
  ];
}

function card(app, folds) {
  if (!folds) return make("section", "", heading(app, "header"), ...body(app));
  const open = unfolded.has(app.name);
  const summary = heading(app, "summary");
  summary.onclick = (event) => {
    event.preventDefault();
    if (!unfolded.delete(app.name)) unfolded.add(app.name);
    show(latest);
  };
  summary.dataset.name = app.name;
  return Object.assign(make("details", "", summary, ...(open ? body(app) : [])), { open });
}

function clustersCard({ clusters }) {
  if (!clusters) return "";
  const bridge = (cluster) => cluster.bridge ??
    (cluster.reachable ? make("span", "amber", "no bridge") : make("span", "red", "unreachable"));
  return make("section", "", make("h2", "", "Clusters"), table([
    ["Cluster", "name"], ["Bridge", ""], ["Ray", "wide"], ["Weight", "figure"],
    ["Replicas", "figure"], ["Requests", "figure"],
  ], clusters.map((cluster) => [
    cluster.name, bridge(cluster), cluster.ray ?? "–", number(cluster.weight),
    ...["replicas", "requests"].map((name) => number(sum(cluster.applications, (app) => app[name]))),
  ])));
}

function modelsCard({ models = [], top_callers: callers }) {
  if (!models.length) return "";
  const columns = [["Per second", "figure wide"], ["Tokens in/s", "figure"], ["Tokens out/s", "figure"]];
  const rates = (entry) => ["requests", "input_tokens", "output_tokens"]
    .map((name) => number(entry[`${name}_per_second`]));
  return make("section", "", make("h2", "", "Models"),
    table([
      ["Model", "name"], ["Application", "wide"], ...columns,
      ["First token, p50 ms", "figure"], ["p99 ms", "figure wide"],
    ], models.map((model) => [
      model.name, model.application, ...rates(model),
      number(model.first_token_p50_ms), number(model.first_token_p99_ms),
    ])),
    table([["Top callers", "name"], ...columns],
      callers.map((caller) => [caller.name || "(no key)", ...rates(caller)])));
}

function isAtWork(app) {
  return app.deployments.some((d) =>
    d.queued || d.requests_per_second || d.load || d.replicas.some((replica) => replica.ongoing));
}

// One that needs attention is never folded, nor one whose charts still show traffic.
function isIdle(app) {
  const isWell = [app, ...app.deployments].every(({ state }) => QUIET_STATES.includes(state)) &&
    !app.deployments.some((d) => d.replicas.some((r) => r.ejected || r.link === "unreachable"));
  return isWell && app.via !== "fallback" && !Object.keys(app.split).length && !isAtWork(app) &&
    !histories.get(app.name).some((point) => point.requests_per_second || point.errors_per_second);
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
  const loosened = status.config.loosened.join(", ");
  document.getElementById("notes").replaceChildren(
    ...status.diagnoses.map((d) => make("p", "note diagnosis",
      make("b", "red", d.kind === "failing" ? "Failing" : "Slow"), d.message)),
    ...status.warnings.map((text) => make("p", "note", make("b", "amber", "Warning"), text)),
    ...(loosened ? [make("p", "note", make("b", "amber", "Loosened by the last reload"), loosened)] : []));
  const focused = document.activeElement.dataset.name;
  const idle = status.applications.filter(isIdle);
  const busy = status.applications.filter((app) => !isIdle(app));
  document.getElementById("applications").replaceChildren(
    clustersCard(status), ...busy.map((app) => card(app, false)), modelsCard(status),
    idle.length ? make("h3", "quiet", plural(idle.length, "idle application")) : "",
    ...idle.map((app) => card(app, true)),
    status.applications.length ? "" : make("section", "quiet", "No applications yet."));
  [...document.querySelectorAll("summary")]
    .find((summary) => summary.dataset.name === focused)?.focus({ preventScroll: true });
}

async function poll() {
  const status = await fetch("status", { signal: AbortSignal.timeout(5000) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (!status) return showState("no answer", "red");
  latest = status;
  remember(status.applications);
  // Redrawing would take away what someone is selecting to copy.
  if (getSelection().isCollapsed) show(status);
}

addEventListener("resize", () => latest && show(latest));
poll();
