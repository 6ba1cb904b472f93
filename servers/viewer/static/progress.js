// The header: the run's state, how far it is, and how fast it goes.

import { byId, fill, h, printable, set, svg } from "./dom.js";
import { counted, dotted, duration, percent, short, whole } from "./format.js";

const RATES = ["rows", "nodes", "tokens"]; // in the order of a sample of the pace, after its time
const SPARK_POINTS = 24;

export function showProgress(status) {
  const { name, state, done, total, statuses, job, pulse } = status;
  const share = total ? Math.floor((100 * done) / total) / 100 : null;
  const isUnderWay = share !== null && share < 1;
  document.title = printable(dotted(isUnderWay && percent(share), name, "Loomwork"));
  show("name", name);
  show("state", state).className = `badge ${state}`;
  show("job", job ? dotted(baseName(job.strategy), writers(job)) : "");
  show("time", describeTime(status));
  show("totals", describeTotals(status));
  fill(
    byId("done"),
    h("b", whole(done)),
    total === null ? " rows" : ` of ${counted(total, "row")}`,
    ["rejected", "failed"].map(
      (each) => statuses[each] && h(`span.${each}`, ` · ${whole(statuses[each])} ${each}`),
    ),
  );
  const parts = [statuses.ok, statuses.rejected, statuses.failed, done - (status.totals.rows ?? 0)];
  parts.forEach((count, i) => {
    const width = `${(100 * (count ?? 0)) / Math.max(total, done, 1)}%`;
    set(byId("bar").children[i], { style: { width } });
  });
  fill(byId("rates"), pulse && RATES.map((each, i) => rateTile(each, i + 1, pulse, state)));
}

function show(id, text) {
  const element = byId(id);
  return element.title === printable(text) ? element : set(fill(element, text), { title: text });
}

const baseName = (path) => path.split("/").findLast(Boolean);
const writers = ({ model, large }) => [model, large].filter(Boolean).map(baseName).join(" + ");

function describeTime({ state, pulse }) {
  if (state === "running") {
    return pulse?.seconds_left ? `about ${duration(pulse.seconds_left)} left` : "";
  }
  return pulse?.pace.length ? `ran for ${duration(pulse.pace.at(-1)[0])}` : "";
}

function describeTotals({ totals, cost }) {
  if (!totals.rows) return "No row has finished yet";
  return dotted(
    `${short(totals.nodes ?? 0)} nodes`,
    `${short(totals.generated_tokens ?? 0)} tokens written`,
    totals.tokens && `${percent((totals.routed ?? 0) / totals.tokens)} routed`,
    `${short(totals.prompt_tokens ?? 0)} tokens read`,
    cost !== null && `cost ${short(cost)} so far`,
  );
}

function rateTile(name, column, { rates, pace }, state) {
  const last = pace.at(-1);
  const isLive = state === "running";
  const rate = isLive ? rates[name] : last?.[0] ? last[column] / last[0] : 0;
  const [factor, unit] = rate && rate < 1 ? [60, "min"] : [1, "s"];
  return h(
    ".rate",
    { title: isLive ? "Lately" : "On average since the last start" },
    h("", h("b", short(rate * factor)), h("span.quiet", ` ${name}/${unit}`)),
    sparkline(pace, column),
  );
}

function sparkline(pace, column) {
  // Replies come in bursts, so a point stands for several samples as soon as there are enough.
  const stride = Math.max(Math.ceil(pace.length / SPARK_POINTS), pace.length > 12 ? 4 : 1);
  const samples = pace.filter((_, i) => (pace.length - 1 - i) % stride === 0);
  const points = samples.slice(1).map((sample, i) => {
    const seconds = sample[0] - samples[i][0];
    return [sample[0], seconds ? (sample[column] - samples[i][column]) / seconds : 0];
  });
  const chart = svg("svg", { viewBox: "0 0 100 24", preserveAspectRatio: "none" });
  if (points.length < 2) return chart;
  const [start, end] = [points[0][0], points.at(-1)[0]];
  const top = Math.max(...points.map(([, rate]) => rate)) || 1;
  const x = (time) => (100 * (time - start)) / (end - start || 1);
  const line = points.map(([time, rate]) => `${x(time)},${23 - (22 * rate) / top}`).join(" ");
  return fill(
    chart,
    svg("polygon", { points: `0,24 ${line} 100,24` }),
    svg("polyline", { points: line }),
  );
}
