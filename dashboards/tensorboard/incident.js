// One incident: what went first, what came before, and what followed.

import {capital, count, fill, h, icon, messageOf, plural, short, stateOf} from './dom.js';

const REPLAYS = {reproduced: 'Reproduced', not_reproduced: 'Not reproduced', unavailable: 'Unavailable'};
const ANSWERS = {made_here: 'Made here', came_in_here: 'Came in here', not_seen: 'Not seen; it first showed here'};

// A tag keeps its own case.
const titleOf = (tensor) => (tensor.subject == null ? tensor.what : capital(tensor.what));

function contents(tensor) {
  if ('value' in tensor) return short(tensor.value);
  const kinds = [[tensor.nan, 'NaN'], [tensor.pos_inf, '+Inf'], [tensor.neg_inf, '−Inf']].filter(([number]) => number);
  if (tensor.uncounted || tensor.size === 1) return kinds.map(([, kind]) => kind).join(', ');
  return `${kinds.map(([number, kind]) => `${count(number)} ${kind}`).join(', ')} of ${count(tensor.size)}`;
}

/** As in "0–3, 7". */
function ranges(numbers) {
  const spans = [];
  for (const number of numbers) {
    if (spans.at(-1)?.[1] === number - 1) spans.at(-1)[1] = number;
    else spans.push([number, number]);
  }
  return spans.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(', ');
}

function sparkline(samples) {
  const values = samples.map((sample) => sample.value);
  const isWide = Math.min(...values) > 0 && Math.max(...values) > 100 * Math.min(...values);
  const heights = isWide ? values.map(Math.log) : values;
  const [low, high] = [Math.min(...heights), Math.max(...heights)];
  const points = heights.map((height, i) => [
    4 + (112 * i) / Math.max(values.length - 1, 1),
    high > low ? 24 - (20 * (height - low)) / (high - low) : 14,
  ]);
  const [cx, cy] = points.at(-1);
  return h('svg.spark', {viewBox: '0 0 120 28', 'aria-hidden': true}, h('polyline', {points: points.join(' ')}), h('circle', {cx, cy, r: 2.5}));
}

function facts(incident) {
  const first = incident.first ?? {};
  const code = (text) => text && h('code', text);
  const shape = first.dtype && ` in ${first.dtype} [${first.shape.map((size) => (size < 0 ? '?' : size)).join(', ')}]`;
  const hasRanks = incident.ranks.length > 1 || first.rank > 0;
  const pairs = [
    ['Step', `${count(incident.step)}${first.phase && first.phase !== 'summary' ? `, ${first.phase} phase` : ''}`],
    ['Values', first.name && [contents(first), shape]],
    ['Sample', first.sample != null && `${count(first.sample)} of the batch`],
    ['Answer', incident.answer && [ANSWERS[incident.answer], first.evaluating && ', in an evaluation or inference call']],
    ['Op', code(first.op) || (!incident.replay && incident.replay_note && h('span.note', capital(incident.replay_note)))],
    ['Source', code(first.source ?? incident.exit?.source)],
    ['Stack', first.stack?.map((frame) => h('div', code(frame)))],
    ['Facts', first.facts],
    ['Replay', incident.replay && [REPLAYS[incident.replay], incident.replay_note && `: ${incident.replay_note}`]],
    ['Skipped', incident.skipped > 0 && plural(incident.skipped, 'update')],
    ['Host', !incident.names_no_rank && [incident.host || 'unknown', hasRanks && incident.first && `, rank ${first.rank}`]],
    ['Ranks', hasRanks && `${ranges(incident.ranks)} (${plural(incident.ranks.length, 'rank')} affected)`],
    ['Job', incident.job],
    ['Batch', code(incident.evidence)],
    ['Rule', incident.rule !== 'default' && incident.rule],
  ];
  return h('dl', pairs.filter(([, value]) => value).map(([name, value]) => [h('dt', name), h('dd', value)]));
}

function before(incident) {
  const values = incident.last_values;
  const grown = (one) => h('li', sparkline(one.last_values), h('span.name', {title: one.what}, capital(one.what)),
    h('span.number', `${short(one.last_values[0].value)} → ${short(one.last_values.at(-1).value)}`));
  const grew = incident.lead_up.filter((one) => one.last_values.length);
  return [
    values.length > 0 && [
      h('h4', capital(incident.last_values_label)),
      h('div.values', sparkline(values), h('table',
        h('tr', h('th', 'Step'), values.slice(-6).map((one) => h('td.note', count(one.step)))),
        h('tr', h('th', 'Value'), values.slice(-6).map((one) => h('td', short(one.value)))))),
    ],
    grew.length > 0 && [h('h4', 'What had grown the most'), h('ul.grown', grew.map(grown))],
  ];
}

function chain(incident) {
  if (!incident.first) return null;
  const hasRanks = incident.ranks.length > 1;
  const link = (tensor) => h('li',
    h('span.name', {title: tensor.what}, titleOf(tensor), tensor.subrun && ` of ${tensor.subrun}`),
    h('span.number', contents(tensor)),
    h('span.note', `step ${count(tensor.step)}${hasRanks ? `, rank ${tensor.rank}` : ''}`));
  const more = incident.followed_count - incident.followed.length;
  return h('div', h('h4', 'In execution order'),
    h('ol.chain', {tabindex: 0, 'aria-label': 'The chain in execution order'}, [incident.first, ...incident.followed].map(link),
      more > 0 && h('li', h('span.note', `and ${count(more)} more`)),
      incident.ending && h('li', h('span', capital(incident.ending)))));
}

export function showIncident(card, incident) {
  card.hidden = !incident;
  if (!incident) return;
  const {first} = incident;
  const title = first ? titleOf(first) : messageOf(incident);
  fill(card,
    h('header', icon(incident.severity), h('h3', first && h('span.note', 'What went first'), title),
      h('span.note.end', `${stateOf(incident)} · ${new Date(incident.opened_at).toLocaleString()} · `, h('code', incident.id))),
    h('div.columns', h('div', facts(incident), before(incident)), chain(incident)),
    incident.remedies.length > 0 && h('details', {open: card.querySelector('details[open]') && ''},
      h('summary', 'What usually helps'), h('ul', incident.remedies.map((remedy) => h('li', capital(remedy))))));
}
