// The Numerics tab: keeps the parts of the page in step with the logdir and with each other.

import {fill, h} from './dom.js';
import {HeatMap} from './heat_map.js';
import {showIncident} from './incident.js';
import {RunList, Timeline, mainIncident, worstFirst} from './runs.js';

const POLL_MS = 2000;

async function ask(question) {
  const url = new URL('ask', import.meta.url);
  url.searchParams.set('q', JSON.stringify(question));
  const response = await fetch(url).catch(() => null);
  if (!response?.ok) throw new Error('TensorBoard does not answer. This is what it last showed.');
  const answer = await response.json();
  if (answer?.error) throw new Error(answer.error);
  return answer;
}

/** The selection is in the URL of TensorBoard's own page, as in #numerics&run=a&incident=6b1f0a5e30dd. */
function pickedInUrl() {
  const given = new URLSearchParams(window.parent.location.hash.slice(1));
  return {run: given.get('run'), id: given.get('incident')};
}

function putInUrl({run, id}) {
  const url = new URL(window.parent.location);
  const others = url.hash.slice(1).split('&').filter((part) => !/^(run|incident)=/.test(part));
  url.hash = [...others, `run=${encodeURIComponent(run)}`, ...(id ? [`incident=${encodeURIComponent(id)}`] : [])].join('&');
  window.parent.history.replaceState(window.parent.history.state, '', url);
}

function emptyState(logdir) {
  return h('div.empty', h('h3', 'No run has been found yet.'),
    h('p', 'This tab tells whether a run is healthy and, if not, which tensor went NaN first. It is watching ', h('code', logdir), '.'),
    h('p', 'Write a run there, and watch its model:'),
    h('pre', `writer = summaryd.SummaryWriter(${JSON.stringify(`${logdir}/exp1`)})\nwatch = summaryd.watch(model, optimizer)\n...\nwatch.step(loss)  # after each training step`),
    h('p', 'With Keras, pass ', h('code', 'summaryd.keras.Callback(writer)'), ' to ', h('code', 'fit'), '.'),
    h('p', 'Or follow a job that is already running, with no change to it:'),
    h('pre', `summaryd attach [user@]host:folder --logdir ${logdir}`));
}

class Tab {
  constructor() {
    this.runs = new RunList((name) => this.choose(name));
    this.timeline = new Timeline((id) => this.choose(this.run.name, id));
    this.detail = h('section.card.incident', {hidden: ''});
    this.heatMap = new HeatMap(() => this.guarded(() => this.loadHeatMap()));
    this.banner = h('p.banner', {role: 'alert', hidden: ''});
    this.page = h('div.page', {hidden: ''}, this.runs.element, h('main', this.timeline.element, this.detail, this.heatMap.element));
    this.empty = h('div');
    this.shown = {};
    // Until the user picks something, the page follows the worst that there is.
    this.picked = pickedInUrl();
    window.parent.addEventListener('hashchange', () => {
      const picked = pickedInUrl();
      if (!picked.run && !picked.id) return;
      this.picked = picked;
      if (this.overview) this.guarded(() => this.update());
    });
  }

  /** Whether `part` has yet to show `value`. */
  isNews(part, value) {
    const text = JSON.stringify(value);
    const isNew = this.shown[part] !== text;
    this.shown[part] = text;
    return isNew;
  }

  async guarded(work) {
    try {
      await work();
      this.banner.hidden = true;
    } catch (error) {
      fill(this.banner, error.message).hidden = false;
      this.shown = {};
    }
  }

  async poll() {
    const isInView = document.visibilityState === 'visible' && window.innerWidth > 0;
    if (isInView) {
      await this.guarded(async () => {
        this.overview = await ask({what: 'overview'});
        await this.update();
      });
    }
    setTimeout(() => this.poll(), isInView ? POLL_MS : 200);
  }

  choose(run, id) {
    this.picked = {run, id};
    putInUrl(this.picked);
    this.guarded(() => this.update());
  }

  async update() {
    const {logdir} = this.overview;
    const runs = worstFirst(this.overview.runs);
    this.page.hidden = !runs.length;
    if (this.isNews('empty', runs.length === 0)) fill(this.empty, !runs.length && emptyState(logdir));
    if (!runs.length) return;
    if (this.isNews('runs', runs)) this.runs.show(runs);

    const hasPicked = (one) => one.incidents.some(({id}) => id === this.picked.id);
    const run = (this.run = runs.find((one) => one.name === this.picked.run) ?? runs.find(hasPicked) ?? runs[0]);
    const gist = run.incidents.find((one) => one.id === this.picked.id) ?? mainIncident(run);
    const isTurn = this.isNews('choice', [run.name, gist?.id]);
    this.runs.list.mark(run.name, isTurn);
    if (this.isNews('run', run)) this.timeline.show(run, logdir);
    this.timeline.mark(gist?.id, isTurn);
    this.heatMap.setFolders(run.folders);

    this.mustTurn ||= isTurn;
    if (this.isNews('incident', [run.name, gist])) {
      const asked = this.shown.incident;
      const incident = gist ? await ask({what: 'incident', run: run.name, id: gist.id}) : null;
      if (asked !== this.shown.incident) return;
      showIncident(this.detail, incident);
      if (this.mustTurn || this.isNews('cause', incident?.first)) this.heatMap.turnTo(incident);
      this.isNews('cause', incident?.first);
      this.mustTurn = false;
    }
    if (!this.mustTurn) await this.loadHeatMap();
  }

  async loadHeatMap() {
    const question = this.heatMap.question();
    if (!this.isNews('heat', [question, this.run.modified, this.run.last_step, this.shown.choice])) return;
    const asked = this.shown.heat;
    this.heatMap.element.setAttribute('aria-busy', true);
    const data = await ask(question);
    if (asked !== this.shown.heat) return;
    this.heatMap.element.removeAttribute('aria-busy');
    this.heatMap.show(data);
  }
}

/** TensorBoard tells a plugin nothing of its theme, but marks its own body. */
function followTheme(onChange) {
  const body = window.parent.document.body;
  const apply = () => {
    document.documentElement.dataset.theme = body.classList.contains('dark-mode') ? 'dark' : 'light';
    onChange();
  };
  new MutationObserver(apply).observe(body, {attributeFilter: ['class']});
  apply();
  // Its fonts too, so that nothing has to be fetched from elsewhere.
  const sheets = [...window.parent.document.styleSheets];
  const faces = sheets.flatMap((sheet) => [...sheet.cssRules]).filter((rule) => rule.cssText.startsWith('@font-face'));
  const base = window.parent.document.baseURI;
  const absolute = (rule) => rule.cssText.replace(/url\("(.*?)"\)/g, (_, url) => `url("${new URL(url, base)}")`);
  document.head.append(h('style', faces.map(absolute).join('\n')));
}

export async function render() {
  const tab = new Tab();
  document.documentElement.lang = 'en';
  await new Promise((onload) => document.head.append(h('link', {rel: 'stylesheet', href: new URL('style.css', import.meta.url), onload})));
  followTheme(() => tab.heatMap.draw());
  document.body.append(tab.banner, tab.empty, tab.page);
  document.fonts.addEventListener('loadingdone', () => tab.heatMap.draw());
  tab.poll();
}
