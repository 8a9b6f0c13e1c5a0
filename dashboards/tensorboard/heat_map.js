// Layers by steps. Only the rows in view are drawn, so their number does not matter.

import {clamp, count, fill, h, keepInView, short} from './dom.js';

const KINDS = {
  outputs: 'Layer outputs',
  flows: 'Gradients from layers',
  gradients: 'Gradients of weights',
  weights: 'Weights and buffers',
  state: 'Optimizer state',
  logged: 'Logged and tapped',
};
// By summaryd.v1.Watched.Subject.
const KIND_OF_SUBJECT = ['outputs', 'outputs', 'outputs', 'weights', 'outputs', 'flows', 'gradients', 'weights', 'state'];
const WORDS = {nan: 'NaN', '+inf': '+Inf', '-inf': '−Inf'};
const [ROW, LABELS, AXIS, LEAST_CELL, MOST_ROWS] = [18, 230, 22, 9, 22];
// Lightness changes one way along each, so that it reads without hue, and large values stand out.
const RAMPS = {
  light: [[244, 247, 250], [198, 226, 232], [120, 190, 205], [60, 125, 180], [50, 55, 135], [30, 12, 65]],
  dark: [[44, 48, 62], [50, 72, 115], [42, 120, 142], [60, 175, 130], [170, 215, 70], [253, 235, 90]],
};

export const kindOf = (tensor) => (tensor.subject == null ? 'logged' : KIND_OF_SUBJECT[tensor.subject]);

function shade(ramp, fraction) {
  const place = clamp(fraction, 0, 1) * (ramp.length - 1);
  const index = Math.min(Math.floor(place), ramp.length - 2);
  return `rgb(${ramp[index].map((from, i) => Math.round(from + (ramp[index + 1][i] - from) * (place - index)))})`;
}

function drawMark(pen, kind, x, y, width, colors) {
  pen.fillStyle = colors.bad;
  pen.fillRect(x, y, width, ROW - 1);
  const [cx, cy, r] = [x + width / 2, y + (ROW - 1) / 2, Math.min(4, width / 2 - 1)];
  pen.fillStyle = pen.strokeStyle = '#fff';
  pen.lineWidth = 1.5;
  pen.beginPath();
  if (kind === 'nan') {
    for (const side of [r, -r]) {
      pen.moveTo(cx - side, cy - r);
      pen.lineTo(cx + side, cy + r);
    }
    pen.stroke();
    return;
  }
  const up = kind === '+inf' ? r : -r;
  [[cx, cy - up], [cx + r, cy + up], [cx - r, cy + up]].forEach((corner) => pen.lineTo(...corner));
  pen.fill();
}

export class HeatMap {
  /** `onChange` is called when the user asks for other data. */
  constructor(onChange) {
    this.data = {steps: [], rows: []};
    this.rows = [];
    const select = (label, onchange) => h('select', {'aria-label': label, onchange});
    this.folder = select('Folder', onChange);
    this.kind = select('Tensors', () => onChange((this.wantedKind = this.kind.value)));
    this.range = fill(select('Steps', onChange), h('option', {value: 'near'}, 'Around the incident'), h('option', {value: 'all'}, 'Whole run'));
    this.scale = fill(select('Colour', () => this.show(this.data)), h('option', {value: 'size'}, 'Magnitude'), h('option', {value: 'growth'}, 'Growth'));
    this.filter = h('input', {type: 'search', placeholder: 'Filter rows', 'aria-label': 'Filter rows', oninput: () => this.show(this.data)});
    this.canvas = h('canvas');
    this.spacer = h('div');
    this.box = h('div.grid', {
      tabindex: 0,
      role: 'application',
      'aria-label': 'Heat map of magnitudes. The arrow keys move between its cells.',
      onscroll: () => this.draw(),
      onkeydown: (event) => this.onKey(event),
      onpointermove: (event) => this.onPointer(event),
    }, this.canvas, this.spacer);
    this.readout = h('span.readout', {'aria-live': 'polite'});
    this.legend = h('span.legend');
    this.empty = h('p.note');
    this.element = h('section.card',
      h('header', h('h3', 'Magnitudes'), h('span.controls.end', this.folder, this.kind, this.range, this.scale, this.filter)),
      this.empty, this.box, h('footer', this.readout, this.legend));
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  setFolders(folders) {
    const names = folders.map((folder) => folder.name);
    if (String(names) === String(this.folders?.map((folder) => folder.name))) return;
    const chosen = this.folder.value;
    this.folders = folders;
    fill(this.folder, names.map((name) => h('option', {value: name, selected: name === chosen ? '' : null}, name)));
    this.folder.hidden = names.length < 2;
  }

  /** Turns to the place of an incident's first cause, or with none to the whole run. */
  turnTo(incident) {
    const first = incident?.first;
    this.incident = incident;
    this.range.hidden = !incident;
    this.range.value = incident ? 'near' : 'all';
    this.wantedKind = first ? kindOf(first) : '';
    const home = this.folders.find((one) => one.rank === (first?.rank ?? 0) && one.subrun === (first?.subrun ?? ''));
    this.folder.value = (home ?? this.folders[0]).name;
    this.cursor = null;
    this.mustFindCause = true;
  }

  question() {
    const columns = Math.floor((this.element.clientWidth - LABELS - 50) / LEAST_CELL);
    const around = this.range.value === 'near' ? this.incident.step : null;
    return {what: 'heat_map', folder: this.folder.value, kind: this.wantedKind, columns, around};
  }

  show(data) {
    if (String(data.kinds) !== String(this.data.kinds)) fill(this.kind, data.kinds?.map((kind) => h('option', {value: kind}, KINDS[kind])));
    this.data = data;
    this.isSkipped = (data.steps ?? []).map(([first, last]) => data.skipped.some(([from, to]) => from <= last && to >= first));
    this.kind.value = data.kind;
    this.kind.hidden = !data.kind;
    const wanted = this.filter.value.toLowerCase();
    this.rows = (data.rows ?? []).filter((row) => row.name.toLowerCase().includes(wanted));
    this.box.hidden = this.legend.hidden = !this.rows.length;
    fill(this.empty, !this.rows.length && (wanted ? 'No row matches the filter.' : 'Nothing is logged here yet.'),
      String(data.kinds) === 'logged' && ['For a row for each layer, add ', h('code', 'summaryd.watch'), ' or ', h('code', 'summaryd.keras.Callback'), '.']);
    this.box.style.height = `${Math.min(this.rows.length, MOST_ROWS) * ROW + AXIS}px`;
    this.spacer.style.height = `${Math.max(this.rows.length - MOST_ROWS, 0) * ROW}px`;
    this.measure();
    if (this.mustFindCause) this.findCause();
    this.moveTo(this.cursor, false);
  }

  findCause() {
    this.mustFindCause = false;
    const row = this.rows.findIndex((one) => one.name === this.incident?.first?.name);
    const column = this.data.steps?.findIndex(([, last]) => last >= this.incident?.step);
    if (row >= 0 && column >= 0) this.cursor = {row, column};
    this.box.scrollTop = (row - MOST_ROWS / 2) * ROW;
  }

  /** Gives each cell a level, in powers of ten, and finds the range of the colours. */
  measure() {
    const isGrowth = this.scale.value === 'growth';
    const all = [];
    for (const row of this.rows) {
      const logs = row.values.map((value) => (typeof value === 'number' && value > 0 ? Math.log10(value) : null));
      const base = isGrowth ? logs.find((log) => log !== null) : 0;
      row.levels = logs.map((log) => (log === null ? -Infinity : log - base));
      for (const level of row.levels) if (level > -Infinity) all.push(level);
    }
    const sorted = Float64Array.from(all).sort();
    // A few extremes must not wash the rest out, nor mere noise fill the whole range.
    this.low = Math.floor(isGrowth ? 0 : sorted[Math.floor(sorted.length / 50)] ?? 0);
    this.high = Math.max(Math.ceil(sorted[Math.floor(sorted.length * 0.98)] ?? 0), this.low + 3);
    this.isCut = sorted.at(-1) > this.high;
  }

  colors() {
    const style = getComputedStyle(this.element);
    const named = ['text', 'muted', 'bad', 'accent', 'surface'].map((name) => [name, style.getPropertyValue(`--${name}`)]);
    return {...Object.fromEntries(named), ramp: RAMPS[document.documentElement.dataset.theme]};
  }

  get cell() {
    return Math.min((this.box.clientWidth - LABELS - 2) / this.data.steps.length, 48);
  }

  draw() {
    if (!this.rows.length || !this.box.clientWidth) return;
    const [width, height, colors] = [this.box.clientWidth, this.box.clientHeight, this.colors()];
    Object.assign(this.canvas, {width: width * devicePixelRatio, height: height * devicePixelRatio});
    Object.assign(this.canvas.style, {width: `${width}px`, height: `${height}px`});
    const pen = this.canvas.getContext('2d');
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = 'middle';
    const top = Math.floor(this.box.scrollTop / ROW);
    this.rows.slice(top, top + MOST_ROWS + 1).forEach((row, i) => this.drawRow(pen, row, top + i, colors));
    this.drawAxis(pen, width, colors);
    const label = (level) => (this.scale.value === 'growth' ? '×' : '') + short(10 ** level);
    const stops = colors.ramp.map((rgb) => `rgb(${rgb})`);
    fill(this.legend, label(this.low), h('i.ramp', {style: {background: `linear-gradient(90deg, ${stops})`}}), `${this.isCut ? '≥ ' : ''}${label(this.high)}`,
      [['×', 'NaN'], ['▲', '+Inf'], ['▼', '−Inf'], ...(this.isSkipped.includes(true) ? [['▁', 'Update skipped']] : [])].map(([shape, word]) => [h('b', shape), word]));
  }

  drawRow(pen, row, index, colors) {
    const y = AXIS + index * ROW - this.box.scrollTop;
    const edge = (column) => Math.round(LABELS + column * this.cell);
    const gap = this.cell > 14 ? 1 : 0;
    row.values.forEach((value, column) => {
      const [x, width] = [edge(column), edge(column + 1) - edge(column) - gap];
      if (typeof value === 'string') drawMark(pen, value, x, y, width, colors);
      if (typeof value !== 'number') return;
      pen.fillStyle = shade(colors.ramp, (row.levels[column] - this.low) / (this.high - this.low));
      pen.fillRect(x, y, width, ROW - 1);
    });
    const isChosen = this.cursor?.row === index;
    pen.font = `${isChosen ? 700 : 400} 12px Roboto, Noto, sans-serif`;
    pen.fillStyle = isChosen ? colors.text : colors.muted;
    pen.textAlign = 'right';
    let name = row.name.slice(-60);
    while (pen.measureText(name).width > LABELS - 24) name = name.slice(1);
    pen.fillText((name === row.name ? '' : '…') + name, LABELS - 8, y + ROW / 2);
    if (!isChosen) return;
    Object.assign(pen, {strokeStyle: colors.text, lineWidth: 2});
    pen.strokeRect(edge(this.cursor.column), y, this.cell - gap, ROW - 2);
  }

  drawAxis(pen, width, colors) {
    pen.fillStyle = colors.surface;
    pen.fillRect(0, 0, width, AXIS - 1);
    Object.assign(pen, {fillStyle: colors.muted, font: '11px Roboto, Noto, sans-serif', textAlign: 'right'});
    pen.fillText('Step', LABELS - 8, AXIS / 2);
    pen.textAlign = 'center';
    const every = Math.ceil((pen.measureText(count(this.data.steps.at(-1)[1])).width + 24) / this.cell);
    const anchor = Math.max(this.data.steps.findIndex(([, last]) => last >= this.incident?.step), 0);
    this.data.steps.forEach(([, last], column) => {
      const x = LABELS + (column + 0.5) * this.cell;
      const half = pen.measureText(count(last)).width / 2;
      if ((column - anchor) % every === 0 && x - half >= LABELS - 4 && x + half <= width) pen.fillText(count(last), x, AXIS / 2);
    });
    pen.fillStyle = colors.bad;
    this.isSkipped.forEach((isSkipped, column) => isSkipped && pen.fillRect(LABELS + column * this.cell, AXIS - 5, this.cell - 1, 3));
  }

  moveTo(cursor, scroll) {
    this.cursor = cursor && this.rows.length ? {
      row: clamp(cursor.row, 0, this.rows.length - 1),
      column: clamp(cursor.column, 0, this.data.steps.length - 1),
    } : null;
    let text = '';
    if (this.cursor) {
      const row = this.rows[this.cursor.row];
      const [value, [first, last]] = [row.values[this.cursor.column], this.data.steps[this.cursor.column]];
      const steps = first === last ? `step ${count(last)}` : `steps ${count(first)} to ${count(last)}`;
      text = `${row.name}, ${steps}: ${value === null ? 'not seen' : WORDS[value] ?? short(value)}`;
      if (this.isSkipped[this.cursor.column]) text += '; update skipped';
      if (scroll) keepInView(this.box, this.cursor.row * ROW, ROW + AXIS);
    }
    if (this.readout.textContent !== text) fill(this.readout, text);
    this.draw();
  }

  onKey(event) {
    const moves = {
      ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
      PageUp: [-MOST_ROWS, 0], PageDown: [MOST_ROWS, 0], Home: [0, -Infinity], End: [0, Infinity],
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    const [down, right] = this.cursor ? moves[event.key] : [0, 0];
    this.moveTo({row: (this.cursor?.row ?? 0) + down, column: (this.cursor?.column ?? 0) + right}, true);
  }

  onPointer(event) {
    const {left, top} = this.box.getBoundingClientRect();
    const [x, y] = [event.clientX - left - LABELS, event.clientY - top - AXIS];
    if (x >= 0 && y >= 0) this.moveTo({row: Math.floor((y + this.box.scrollTop) / ROW), column: Math.floor(x / this.cell)}, false);
  }
}
