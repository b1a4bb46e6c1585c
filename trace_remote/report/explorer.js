// Draws one fact's heat maps. Users' text only ever goes into textContent.
(() => {
  const element = (id) => document.getElementById(id);
  const { models, quantity, unit, scale, sign } = JSON.parse(element("traces").textContent);
  const NAMES = { hidden: "Hidden state", attn: "Attention", mlp: "MLP" };
  const MISSING = -32768;
  const add = (parent, tag, text = "") => Object.assign(parent.appendChild(document.createElement(tag)), { textContent: text });
  const shownScore = (score) => (scale * score).toFixed(2) + (unit === "points" ? "%" : ` ${unit}`);
  const visible = (token) => token.replace(/\n/g, "↵").replace(/^ +$/, "␣");

  function colour(share) {
    const end = share < 0 ? [179, 88, 6] : [84, 39, 136];
    return `rgb(${end.map((channel) => Math.round(247 + (channel - 247) * Math.abs(share)))})`;
  }

  function drawMap(model, fact, module, levels) {
    const { layers } = model, rows = fact.tokens.length;
    const limit = levels.reduce((most, level) => (level === MISSING ? most : Math.max(most, Math.abs(level))), 1);
    const column = add(element("maps"), "div");
    add(column, "div", `${NAMES[module]}: up to ${(scale * limit * fact.step).toFixed(1)} ${unit}`);
    const canvas = Object.assign(add(column, "canvas"), { width: layers, height: rows });
    canvas.style.height = `${1.5 * rows}rem`;
    add(column, "div", `Layers 0 to ${layers - 1}`);
    const pen = canvas.getContext("2d");
    levels.forEach((level, cell) => {
      pen.fillStyle = level === MISSING ? "#fff" : colour(level / limit);
      pen.fillRect(cell % layers, Math.floor(cell / layers), 1, 1);
    });
    canvas.onpointermove = (event) => {
      const box = canvas.getBoundingClientRect();
      const index = (offset, size, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / size) * count)));
      const layer = index(event.clientX - box.left, box.width, layers), row = index(event.clientY - box.top, box.height, rows);
      const level = levels[row * layers + layer], effect = level * fact.step;
      const patched = sign > 0 ? `restored to ${shownScore(fact.corrupted + effect)}` : `corrupted to ${shownScore(fact.clean - effect)}`;
      const value = level === MISSING ? "not measured" : `${patched}, an effect of ${(scale * effect).toFixed(2)} ${unit}`;
      element("cell").textContent = `${NAMES[module]} at “${visible(fact.tokens[row])}”, layer ${layer}: ${value}`;
    };
  }

  function showFact() {
    const model = models[element("model").selectedIndex], fact = model.facts[element("fact").selectedIndex];
    const levels = new Int16Array(Uint8Array.from(atob(fact.levels), (byte) => byte.charCodeAt(0)).buffer);
    const shown = model.facts.length < model.count ? ` ${model.facts.length} of this model's ${model.count} facts are shown.` : "";
    element("total").textContent = `${quantity} is ${shownScore(fact.clean)} clean and ${shownScore(fact.corrupted)} corrupted.${shown}`;
    element("cell").textContent = "Point at a cell to read it.";
    element("maps").replaceChildren();
    const labels = add(element("maps"), "div");
    add(labels, "div");
    fact.tokens.forEach((token, row) => {
      const label = add(add(labels, "div"), "bdi", visible(token));
      label.className = fact.subject[0] <= row && row < fact.subject[1] ? "subject" : "";
    });
    const size = fact.tokens.length * model.layers;
    model.modules.forEach((module, index) => drawMap(model, fact, module, levels.subarray(index * size, (index + 1) * size)));
  }

  function showModel() {
    const before = element("fact").value, { facts } = models[element("model").selectedIndex];
    element("fact").replaceChildren(...facts.map((fact) => new Option(fact.text, fact.text)));
    element("fact").selectedIndex = Math.max(0, facts.findIndex((fact) => fact.text === before));
    showFact();
  }

  element("model").append(...models.map((model) => new Option(model.name)));
  element("model").onchange = showModel;
  element("fact").onchange = showFact;
  showModel();
})();
