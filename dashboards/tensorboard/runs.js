// The list of runs, and one run's incidents on its steps.

import {ListBox, capital, clamp, count, fill, h, icon, messageOf, plural, stateOf} from './dom.js';

const ORDER = ['critical', 'warning', 'healthy', 'unchecked'];

const isOpen = (incident) => incident.state !== 'resolved' && incident.severity !== 'info';

export function healthOf(run) {
  const open = run.incidents.filter(isOpen);
  if (open.length) return open.some((one) => one.severity === 'critical') ? 'critical' : 'warning';
  return run.checked ? 'healthy' : 'unchecked';
}

export function worstFirst(runs) {
  const place = new Map(runs.map((run) => [run, ORDER.indexOf(healthOf(run))]));
  const byName = new Intl.Collator('en', {numeric: true}).compare;
  return [...runs].sort((a, b) => place.get(a) - place.get(b) || byName(a.name, b.name));
}

/** The latest of the gravest, or nothing for a run that has only harmless ones. */
export function mainIncident(run) {
  const health = healthOf(run);
  return run.incidents.findLast((one) => isOpen(one) && one.severity === health);
}

const lastStep = (run) => run.incidents.reduce((most, one) => Math.max(most, one.step), Math.max(run.last_step, 1));
const percent = (step, last) => `${clamp((100 * step) / last, 0, 100)}%`;

function verdict(run) {
  const main = mainIncident(run);
  if (main) return `${capital(main.severity)} at step ${count(main.step)}`;
  if (!run.checked) return 'Not checked';
  return run.incidents.some((one) => one.severity !== 'info') ? 'Healthy again' : 'Healthy';
}

/** One mark for each place that the eye can tell apart: the gravest there. */
function marksOf(run, places) {
  const grade = (one) => ['info', 'warning', 'critical'].indexOf(one.severity) + (isOpen(one) ? 3 : 0);
  const last = lastStep(run);
  const marks = new Map();
  for (const incident of run.incidents) {
    const place = Math.round((places * incident.step) / last);
    if (!marks.has(place) || grade(incident) >= grade(marks.get(place))) marks.set(place, incident);
  }
  return [...marks.values()];
}

export class RunList {
  constructor(onChoose) {
    this.runs = [];
    this.list = new ListBox('runs', 'Runs', onChoose);
    this.summary = h('p.summary', {role: 'status'});
    const oninput = () => this.show(this.runs);
    this.filter = h('input', {type: 'search', placeholder: 'Filter runs', 'aria-label': 'Filter runs', oninput});
    this.element = h('nav', this.filter, this.summary, this.list.element);
  }

  show(runs) {
    this.runs = runs;
    const troubled = runs.filter(mainIncident).length;
    const checked = runs.filter((run) => run.checked).length;
    const text = troubled
      ? `${count(troubled)} of ${plural(runs.length, 'run')} in trouble`
      : `${count(checked)} of ${plural(runs.length, 'run')} checked and healthy`;
    if (this.summary.textContent !== text) fill(this.summary, text);
    const wanted = this.filter.value.toLowerCase();
    const shown = runs.filter((run) => run.name.toLowerCase().includes(wanted));
    this.list.show(shown.map((run) => [run.name, this.entry(run)]));
  }

  entry(run) {
    const last = lastStep(run);
    const tick = (one) => h(`i.${one.severity}${isOpen(one) ? '' : '.over'}`, {style: {left: percent(one.step, last)}});
    return [
      icon(healthOf(run)),
      h('span.name', {title: run.name}, run.name),
      h('span.note', verdict(run)),
      h('span.note.steps', `to step ${count(run.last_step)}`),
      h('span.strip', {'aria-hidden': true}, marksOf(run, 60).map(tick)),
    ];
  }
}

export class Timeline {
  constructor(onChoose) {
    this.onChoose = onChoose;
    this.title = h('header');
    this.notes = h('div');
    this.axis = h('div.axis', {'aria-hidden': true});
    this.list = new ListBox('incidents', 'Incidents', onChoose);
    this.element = h('section.card', this.title, this.notes, this.axis, this.list.element);
  }

  show(run, logdir) {
    this.run = run;
    const health = healthOf(run);
    fill(this.title, icon(health), h('h2', run.name), h(`span.verdict.${health}`, verdict(run)),
      h('span.note.end', `${plural(run.incidents.length, 'incident')} up to step ${count(run.last_step)}`));
    fill(this.notes, run.problems.map((problem) => h('p.problem', problem)),
      !run.checked && h('p.note', 'Another writer made this run, so it has no incidents. To look for NaN in it, run ', h('code', `summaryd check ${logdir}`), '.'));
    const inOrder = [...run.incidents].sort((a, b) => a.step - b.step);
    this.list.element.hidden = !inOrder.length;
    this.list.show(inOrder.map((one) => [one.id, [
      icon(one.severity),
      h('span.step', count(one.step)),
      h('span.name', {title: one.message}, messageOf(one)),
      h('span.note', stateOf(one)),
    ]]));
  }

  mark(id, scroll) {
    this.list.mark(id, scroll);
    const last = lastStep(this.run);
    const unit = 10 ** Math.floor(Math.log10(last / 4));
    const gap = Math.max(1, [5, 2, 1].map((n) => n * unit).find((n) => last / n >= 4));
    const ticks = Array.from({length: Math.floor(last / gap) + 1}, (_, i) => i * gap);
    const marks = new Set([...marksOf(this.run, 70), ...this.run.incidents.filter((one) => one.id === id)]);
    fill(this.axis,
      ticks.map((step) => h('span.tick', {style: {left: percent(step, last)}}, count(step))),
      [...marks].map((one) => h(`span.mark${one.id === id ? '.chosen' : ''}${isOpen(one) ? '' : '.over'}`,
        {title: one.message, style: {left: percent(one.step, last)}, onclick: () => this.onChoose(one.id)}, icon(one.severity))));
  }
}
