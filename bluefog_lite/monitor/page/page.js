// Draws status.json once a second. All text from the job becomes text nodes, and never markup.
"use strict";

const MOST_LABELED_HOSTS = 16;
const MOST_LINK_ROWS = 100;
const MOST_LINES = 1500;

const byId = (id) => document.getElementById(id);
const isAway = (rank) => ["silent", "absent"].includes(rank.state);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Numbers

const number = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`);
const clock = (time) => new Date(1000 * time).toLocaleTimeString();

function scaled(value, unit) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(value || 1) / 3)));
  return `${number(value / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}
const bitRate = (bytes) => scaled(8 * bytes, "bit/s");

// Tables. A column is a heading, a function that gives a row's value, and one that formats it.

const sortedBy = {};

function drawTable(id, columns, rows, classOf = () => "", limit = Infinity) {
  const order = sortedBy[id];
  const chosen = columns.find(([heading]) => heading === order?.heading);
  if (chosen) {
    const key = (row) => chosen[1](row) ?? -Infinity;
    rows.sort((a, b) => order.sign * ((key(a) > key(b)) - (key(a) < key(b))));
  }
  const headings = columns.map(([heading]) => {
    const isChosen = heading === order?.heading;
    const direction = order?.sign > 0 ? "ascending" : "descending";
    const cell = html("th", isChosen ? { "aria-sort": direction } : {}, heading);
    cell.onpointerdown = () => {
      sortedBy[id] = { heading, sign: isChosen ? -order.sign : -1 };
      drawTable(id, columns, rows, classOf, limit);
    };
    return cell;
  });
  const cellsOf = (row) =>
    columns.map(([, valueOf, format = String]) => {
      const text = valueOf(row) == null ? "–" : format(valueOf(row));
      return html("td", { title: text }, text);
    });
  const lines = rows.slice(0, limit).map((row) => html("tr", { class: classOf(row) }, ...cellsOf(row)));
  byId(id).replaceChildren(html("tr", {}, ...headings), ...lines);
}

function drawRanks({ ranks, verdict }) {
  const names = [...new Set(ranks.flatMap((rank) => Object.keys(rank.scalars)))];
  const scalar = (name) => (rank) => (Object.hasOwn(rank.scalars, name) ? rank.scalars[name] ?? NaN : null);
  const columns = [
    ["Rank", (rank) => rank.rank],
    ["Host", (rank) => rank.host],
    ["State", (rank) => rank.state],
    ["Step", (rank) => rank.step],
    ["Samples/s", (rank) => rank.samples_per_second, number],
    ["Compute", (rank) => rank.compute_seconds, duration],
    ["Wait", (rank) => rank.wait_seconds, duration],
    ["Gain", (rank) => rank.gain, number],
    ["Distance", (rank) => rank.neighbor_distance, number],
    ["Checkpoint", (rank) => rank.checkpoint],
    ...names.map((name) => [name, scalar(name), number]),
  ];
  const classOf = (rank) => (verdict.ranks.includes(rank.rank) ? "culprit" : isAway(rank) ? "away" : "");
  const urgency = (rank) => ["", "away", "culprit"].indexOf(classOf(rank));
  drawTable("ranks", columns, [...ranks].sort((a, b) => urgency(b) - urgency(a)), classOf);
}

function linksOf({ ranks, verdict }) {
  const byRank = new Map(ranks.filter((rank) => !isAway(rank)).map((rank) => [rank.rank, rank]));
  const blamed = new Set(verdict.ranks.map((rank) => byRank.get(rank)?.machine));
  const blamedEnds = { link: 2, host: 1 }[verdict.kind];
  return [...byRank.values()].flatMap((from) =>
    from.links
      .filter((link) => byRank.has(link.peer))
      .map((link) => {
        const to = byRank.get(link.peer);
        const ends = blamed.has(from.machine) + blamed.has(to.machine);
        return { ...link, from, to, isCulprit: from.machine !== to.machine && ends === blamedEnds };
      }),
  );
}

function drawLinks(links) {
  const columns = [
    ["Rank", (link) => link.from.rank],
    ["Peer", (link) => link.peer],
    ["Route", (link) => link.route],
    ["Sent", (link) => link.bytes_sent, (bytes) => scaled(bytes, "B")],
    ["Rate", (link) => link.bytes_per_second, bitRate],
    ["Round trip", (link) => link.round_trip_seconds, duration],
    ["Waits for the peer", (link) => link.wait_share, percent],
    ["Receives from it", (link) => link.busy_share, percent],
  ];
  const rows = [...links].sort((a, b) => b.isCulprit - a.isCulprit);
  drawTable("links", columns, rows, (link) => (link.isCulprit ? "culprit" : ""), MOST_LINK_ROWS);
}

function drawEvents({ events }) {
  const columns = [
    ["Time", (event) => event.time, clock],
    ["Event", (event) => event.text],
  ];
  drawTable("events", columns, [...events].reverse());
}

// The map, which has the hosts on a circle.

function drawMap({ ranks, verdict }, links) {
  const hosts = Map.groupBy(ranks, (rank) => rank.machine);
  const isCrowded = hosts.size > MOST_LABELED_HOSTS;
  const angles = new Map([...hosts.keys()].map((key, i) => [key, (2 * Math.PI * i) / hosts.size]));
  const place = (machine, radius = 130) => [
    radius * Math.sin(angles.get(machine)),
    -radius * Math.cos(angles.get(machine)),
  ];

  const between = links.filter((link) => link.from.machine !== link.to.machine);
  const pairs = [...Map.groupBy(between, (link) => [link.from.machine, link.to.machine].sort().join())]
    .map(([, group]) => ({ ...group[0], rate: group.reduce((sum, each) => sum + each.bytes_per_second, 0) }))
    .sort((a, b) => a.isCulprit - b.isCulprit || a.rate - b.rate)
    .slice(-MOST_LINES);
  const fastest = Math.max(1, ...pairs.map((pair) => pair.rate));
  const lines = pairs.map(({ from, to, rate, route, isCulprit }) => {
    const [[x1, y1], [x2, y2]] = [place(from.machine), place(to.machine)];
    const style = `${isCulprit ? "culprit" : ""} ${route.startsWith("relayed") ? "relayed" : ""}`;
    const width = (isCrowded && !isCulprit ? 0.25 : 1) * (1 + (4 * rate) / fastest);
    const title = svg("title", {}, `${from.host} and ${to.host}: ${bitRate(rate)}, ${route}`);
    return svg("line", { x1, y1, x2, y2, class: style, "stroke-width": width }, title);
  });

  const dots = [...hosts].map(([machine, own]) => {
    const isCulprit = own.some((rank) => verdict.ranks.includes(rank.rank));
    const style = isCulprit ? "culprit" : own.every(isAway) ? "away" : "";
    const [[cx, cy], [x, y]] = [place(machine), place(machine, 150)];
    const r = isCrowded && !style ? Math.min(5, 330 / hosts.size) : isCrowded ? 6 : 11;
    const title = svg("title", {}, `${own[0].host}: ranks ${own.map((rank) => rank.rank).join(", ")}`);
    const anchor = Math.abs(x) < 30 ? "middle" : x > 0 ? "start" : "end";
    const name = own[0].host.length > 13 ? `${own[0].host.slice(0, 12)}…` : own[0].host;
    const label = svg("text", { x, y: y + 5, "text-anchor": anchor }, isCrowded && !isCulprit ? "" : name);
    return svg("g", { class: style }, title, svg("circle", { cx, cy, r }), label);
  });
  byId("map").classList.toggle("crowded", isCrowded);
  byId("map").replaceChildren(...lines, ...dots);
}

// Charts. A point is a time, and the least, the median and the greatest value.

const CHARTS = {
  compute_seconds: ["Compute in a step", duration],
  wait_share: ["Waiting", percent],
  samples_per_second: ["A rank's samples a second", number],
  neighbor_distance: ["Distance to neighbors", number],
};

function chartOf({ name, is_from_the_script, points }) {
  const [title, format] = is_from_the_script ? [name, number] : CHARTS[name];
  const [start, end] = [points[0][0], points.at(-1)[0]];
  const bottom = is_from_the_script ? Math.min(...points.map((point) => point[1])) : 0;
  const top = Math.max(...points.map((point) => point[3]));
  const x = (time) => 56 + (200 * (time - start)) / (end - start || 1);
  const y = (value) => 96 - (88 * (value - bottom)) / (top - bottom || 1);
  const path = (column) => points.map((point) => `${x(point[0])},${y(point[column])}`);
  const text = (x, y, anchor, content) => svg("text", { x, y, "text-anchor": anchor }, content);
  const picture = svg(
    "svg",
    { viewBox: "0 0 260 116", role: "img", "aria-label": title },
    ...[8, 96].map((level) => svg("line", { x1: 56, x2: 256, y1: level, y2: level })),
    svg("polygon", { points: [...path(1), ...path(3).reverse()].join(" ") }),
    svg("polyline", { points: path(2).join(" ") }),
    text(52, 12, "end", format(top)),
    text(52, 98, "end", format(bottom)),
    text(56, 112, "start", clock(start)),
    text(256, 112, "end", clock(end)),
  );
  return html("figure", {}, html("figcaption", {}, `${title}: ${format(points.at(-1)[2])}`), picture);
}

// The page

function drawVerdict({ kind, text }) {
  byId("verdict").className = kind;
  if (byId("verdict").textContent !== text) byId("verdict").textContent = text;
}

function draw(status) {
  const present = status.ranks.filter((rank) => !isAway(rank));
  const hosts = new Set(present.map((rank) => rank.machine)).size;
  byId("summary").textContent = `bluefog-lite · Ranks: ${present.length} · Hosts: ${hosts}`;
  const links = linksOf(status);
  drawVerdict(status.verdict);
  drawMap(status, links);
  drawRanks(status);
  byId("charts").replaceChildren(...status.charts.map(chartOf));
  drawEvents(status);
  drawLinks(links);
}

async function refresh() {
  setTimeout(refresh, 1000);
  const status = await fetch("status.json").then((response) => response.json()).catch(() => null);
  if (status) draw(status);
  else drawVerdict({ kind: "unknown", text: "The dashboard has ended. These are its last figures." });
}

refresh();
