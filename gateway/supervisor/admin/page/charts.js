// An application's charts.

const MIN_POINTS = 30;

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
  const box = {
    class: "chart", viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", "aria-hidden": true,
  };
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
      ["requests", "requests_per_second", "blue"],
      ["client errors", "client_errors_per_second", "amber"],
      ["server errors", "server_errors_per_second", "red"],
    ], history),
    lineChart("Latency, ms", [["p50", "p50_ms", "blue"], ["p99", "p99_ms", "violet"]], history),
    lineChart("Load", [["in replicas", "ongoing", "blue"], ["queued", "queued", "amber"]], history),
    splitChart("Where the time goes, mean ms", [
      ["queue", "queue_ms", "amber"], ["replica", "replica_ms", "blue"],
      ["gateway", "overhead_ms", "green"],
    ], history.at(-1)));
}
