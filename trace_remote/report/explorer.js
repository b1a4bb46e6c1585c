// Draws one fact's heat maps. Users' text only ever goes into textContent.
(() => {
  const element = (id) => document.getElementById(id);
  const { models, quantity, unit, scale, sign } = JSON.parse(element("traces").textContent);
  const MISSING = -32768;
  const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -Infinity], End: [0, Infinity] };
  const add = (parent, tag, className = "", textContent = "") =>
    Object.assign(parent.appendChild(document.createElement(tag)), { className, textContent });
  const clamp = (index, count) => Math.max(0, Math.min(count - 1, index));
  const percent = (part, whole) => `${(100 * part) / whole}%`;
  const visible = (token) => token.replace(/\n/g, "↵").replace(/^ +$/, "␣");

  function number(value) {
    const size = Math.abs(scale * value);
    return (value < 0 ? "−" : "") + (size && size < 0.1 ? size.toPrecision(2) : size.toFixed(2));
  }
  const signed = (value) => (value > 0 ? "+" : "") + number(value);
  const shownScore = (score) => number(score) + (unit === "points" ? "%" : ` ${unit}`);

  function colour(share) {
    const end = share < 0 ? [179, 88, 6] : [84, 39, 136];
    return `rgb(${end.map((channel) => Math.round(247 + (channel - 247) * Math.abs(share)))})`;
  }

  function placeOf(fact, module, row, layer) {
    const [first, last] = [module.first[layer], module.last[layer]];
    return `at “${visible(fact.tokens[row]).trim()}”, ${first === last ? `layer ${first}` : `layers ${first} to ${last}`}`;
  }

  function reading(fact, level) {
    if (level === MISSING) return "not measured";
    const effect = level * fact.step;
    const patched = sign > 0 ? `restored to ${shownScore(fact.corrupted + effect)}` : `corrupted to ${shownScore(fact.clean - effect)}`;
    return `${patched}, an effect of ${signed(effect)} ${unit}`;
  }

  function drawCells(map, layers, levels, limit, module) {
    const cells = Object.assign(add(map, "div", "cells"), { tabIndex: 0, role: "application" });
    cells.ariaLabel = `${module.name}: effects by token and layer. Read them with the arrow keys`;
    const pen = Object.assign(add(cells, "canvas"), { width: layers, height: levels.length / layers }).getContext("2d");
    levels.forEach((level, cell) => {
      pen.fillStyle = level === MISSING ? "transparent" : colour(level / limit);
      pen.fillRect(cell % layers, Math.floor(cell / layers), 1, 1);
    });
    const width = percent(module.first.filter((first) => first === 0).length, layers);
    Object.assign(add(cells, "div", "frame").style, { width, height: "100%" });
    return cells;
  }

  function drawKey(map, layers, module, largest) {
    const ticks = add(map, "div", "ticks"), every = [1, 2, 5, 10, 20, 50].find((step) => layers / step <= 10) ?? 100;
    for (let layer = 0; layer < layers; layer += every) add(ticks, "span", "", layer).style.left = percent(layer + 0.5, layers);
    add(map, "div", "axis", "Layer");
    add(map, "div", "ramp").style.background = `linear-gradient(to right, ${[-1, 0, 1].map(colour)})`;
    const ends = add(map, "div", "ends");
    for (const text of [signed(-largest), `0 ${unit}`, signed(largest)]) add(ends, "span", "", text);
  }

  // A pointer, a finger and the keyboard all move one cursor.
  function listen(cells, rows, layers, start, describe) {
    const cursor = Object.assign(add(cells, "div", "cursor"), { hidden: true });
    let [row, layer] = start;
    function moveTo(toRow, toLayer) {
      [row, layer] = [clamp(toRow, rows), clamp(toLayer, layers)];
      for (const other of document.querySelectorAll(".cursor")) other.hidden = other !== cursor;
      Object.assign(cursor.style, { left: percent(layer, layers), top: percent(row, rows), width: percent(1, layers), height: percent(1, rows) });
      element("cell").textContent = describe(row, layer);
    }
    cells.onpointermove = cells.onpointerdown = (event) => {
      const box = cells.getBoundingClientRect();
      moveTo(Math.floor(((event.clientY - box.top) / box.height) * rows), Math.floor(((event.clientX - box.left) / box.width) * layers));
    };
    cells.onfocus = () => moveTo(row, layer);
    cells.onkeydown = (event) => {
      if (!(event.key in MOVES) || event.altKey || event.metaKey) return; // with those, an arrow is Back or Forward
      event.preventDefault();
      moveTo(row + MOVES[event.key][0], layer + MOVES[event.key][1]);
      cursor.scrollIntoView({ block: "nearest" });
    };
  }

  function drawMap({ layers }, fact, module, levels) {
    const size = (cell) => (levels[cell] === MISSING ? -1 : Math.abs(levels[cell]));
    const top = levels.reduce((best, _, cell) => (size(cell) > size(best) ? cell : best), 0);
    const start = [Math.floor(top / layers), top % layers], map = add(element("maps"), "div", "map");
    const strongest = size(top) > 0 ? `strongest ${signed(levels[top] * fact.step)} ${unit}, ${placeOf(fact, module, ...start)}` : size(top) ? "not measured" : "no effect";
    const heading = add(map, "p", "heading");
    add(heading, "b", "", `${module.name}: ${strongest}`);
    add(heading, "span", "", `Each cell covers ${module.window}.`);
    const labels = add(map, "div", "tokens");
    fact.tokens.forEach((token, row) => {
      add(add(labels, "div"), "bdi", fact.subject[0] <= row && row < fact.subject[1] ? "subject" : "", visible(token));
    });
    const cells = drawCells(map, layers, levels, Math.max(1, size(top)), module);
    drawKey(map, layers, module, Math.max(0, size(top)) * fact.step);
    const describe = (row, layer) => `${module.name} ${placeOf(fact, module, row, layer)}: ${reading(fact, levels[row * layers + layer])}`;
    listen(cells, fact.tokens.length, layers, start, describe);
  }

  // The menus and the maps are only ever set together, here.
  function show(modelIndex, factIndex) {
    const model = models[modelIndex], fact = model.facts[factIndex];
    if (element("fact").dataset.model !== String(modelIndex)) {
      element("fact").replaceChildren(...model.facts.map(({ text }) => new Option(text)));
      element("fact").dataset.model = modelIndex;
    }
    [element("model").selectedIndex, element("fact").selectedIndex] = [modelIndex, factIndex];
    const levels = new Int16Array(Uint8Array.from(atob(fact.levels), (byte) => byte.charCodeAt(0)).buffer);
    const shown = model.facts.length < model.count ? ` ${model.facts.length} of this model's ${model.count} facts are shown.` : "";
    const scores = `${quantity} is ${shownScore(fact.clean)} clean and ${shownScore(fact.corrupted)} corrupted`;
    element("total").textContent = `In ${model.name}, for “${fact.text}”, ${scores}.${shown}`;
    element("cell").textContent = "Point at a cell or tap it, or go to a map with Tab and use the arrow keys.";
    element("maps").replaceChildren();
    const size = fact.tokens.length * model.layers;
    model.modules.forEach((module, index) => drawMap(model, fact, module, levels.subarray(index * size, (index + 1) * size)));
  }

  const factNamed = (model, text) => Math.max(0, model.facts.findIndex((fact) => fact.text === text));

  function choose(modelIndex, factIndex) {
    show(modelIndex, factIndex);
    history.replaceState({ model: models[modelIndex].name, fact: models[modelIndex].facts[factIndex].text }, "");
  }

  // By name, since the page may have been written again since.
  function restore() {
    const modelIndex = Math.max(0, models.findIndex(({ name }) => name === history.state?.model));
    show(modelIndex, factNamed(models[modelIndex], history.state?.fact));
  }

  element("model").append(...models.map(({ name }) => new Option(name)));
  element("model").onchange = ({ target }) => {
    const before = models[element("fact").dataset.model].facts[element("fact").selectedIndex];
    choose(target.selectedIndex, factNamed(models[target.selectedIndex], before.text));
  };
  element("fact").onchange = ({ target }) => choose(element("model").selectedIndex, target.selectedIndex);
  addEventListener("pageshow", restore);
  restore();
})();
