// Builds the page. Strings only ever become text, so a tag can hold no markup.

const SVG = new Set(['svg', 'path', 'circle', 'polyline']);

/** `spec` is a tag and its classes, as in "div.card.wide". */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split('.');
  const element = SVG.has(tag)
    ? document.createElementNS('http://www.w3.org/2000/svg', tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  const options = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(options)) {
    if (name === 'style') Object.assign(element.style, value);
    else if (name.startsWith('on')) element.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== null) element.setAttribute(name, value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...kept);
  return element;
}

export const count = (number) => number.toLocaleString('en-US');
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const stateOf = (incident) => (incident.state === 'ended' ? 'the job ended' : incident.state);

export function short(value) {
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e5)) return String(Number(value.toPrecision(4)));
  return value.toExponential(2).replace(/\.?0+e/, 'e').replace('e+', 'e');
}

// Each has a shape of its own, as well as a colour.
const SHAPES = {
  critical: 'M8 .5 15.5 8 8 15.5 .5 8zM7.2 4v5h1.6V4zM7.2 10.3v1.6h1.6v-1.6z',
  warning: 'M8 1l7.5 13.5H.5zM7.2 6v4h1.6V6zM7.2 11.2v1.6h1.6v-1.6z',
  info: 'M8 2.5a5.5 5.5 0 100 11 5.5 5.5 0 000-11zM8 4.3a3.7 3.7 0 110 7.4 3.7 3.7 0 010-7.4z',
  healthy: 'M6.2 13.2 1.5 8.5l1.4-1.4 3.3 3.3 7-7 1.4 1.4z',
  unchecked: 'M3 7h10v2H3z',
};

export function icon(kind) {
  const path = h('path', {d: SHAPES[kind] ?? SHAPES.info, 'fill-rule': 'evenodd'});
  return h(`svg.icon.${kind}`, {viewBox: '0 0 16 16', role: 'img', 'aria-label': kind}, path);
}

/** A list with one tab stop and one choice, which the arrow keys move. */
export class ListBox {
  constructor(name, label, onChoose) {
    this.name = name;
    this.keys = [];
    this.onChoose = onChoose;
    const onkeydown = (event) => this.onKey(event);
    this.element = h(`div.${name}`, {role: 'listbox', tabindex: 0, 'aria-label': label, onkeydown});
  }

  /** Takes pairs of a key and what to show for it. */
  show(entries) {
    this.keys = entries.map(([key]) => key);
    const option = ([key, content], index) =>
      h('div.option', {role: 'option', id: `${this.name}-${index}`, onclick: () => this.onChoose(key)}, content);
    fill(this.element, entries.map(option));
    this.mark(this.chosen, false);
  }

  mark(key, scroll = true) {
    this.chosen = key;
    this.element.querySelector('[aria-selected]')?.removeAttribute('aria-selected');
    const option = this.element.children[this.keys.indexOf(key)];
    this.element.setAttribute('aria-activedescendant', option?.id ?? '');
    option?.setAttribute('aria-selected', true);
    if (option && scroll) keepInView(this.element, option.offsetTop, option.offsetHeight);
  }

  onKey(event) {
    const moves = {ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity};
    if (!(event.key in moves) || !this.keys.length) return;
    event.preventDefault();
    const index = this.keys.indexOf(this.chosen) + moves[event.key];
    this.onChoose(this.keys[clamp(index, 0, this.keys.length - 1)]);
  }
}

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** Scrolls that box alone, and not the page around it. */
export function keepInView(box, top, height) {
  box.scrollTop = clamp(box.scrollTop, top + height - box.clientHeight, top);
}

/** A job's own words keep their case. */
export const messageOf = (incident) => (incident.reason === 'custom' ? incident.message : capital(incident.message));
