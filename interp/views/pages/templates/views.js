// Lays out circuitsvis's components. Every name reaches the page as text, never as markup.
window.sortlensViews ??= (() => {
  const POSITIVE = "#0072B2", NEGATIVE = "#D55E00";
  let mounted = 0;

  // The token-hover view reads back a small tensor for each token, which WebGL is slow at.
  window._tfengine?.setBackend("cpu");

  function add(parent, tag, className = "", text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  function mount(parent, className, component, props) {
    const element = add(parent, "div", className);
    element.id = `circuitsvis-${mounted++}`;
    CircuitsVis.render(element.id, component, props);
    return element;
  }

  // For the components that write a token into innerHTML.
  function escaped(token) {
    return token.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  }

  // A button for each name. `draw(pane, index)` fills a pane when it is first chosen.
  function choices(parent, names, first, draw) {
    const bar = add(parent, "div", "choices"), panes = new Map();
    const buttons = names.map(name => add(bar, "button", "", name));
    function choose(index) {
      buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
      panes.forEach((pane, other) => { pane.hidden = other !== index; });
      if (!panes.has(index)) {
        panes.set(index, add(parent, "div", "pane"));
        draw(panes.get(index), index);
      }
    }
    buttons.forEach((button, index) => button.addEventListener("click", () => choose(index)));
    choose(first);
  }

  // As wide as the page, within what leaves each token from 10 to 24 pixels.
  function widthForEveryLabel(tokens) {
    const pen = document.createElement("canvas").getContext("2d");
    pen.font = "10px 'Helvetica Neue', Helvetica, Arial, sans-serif";
    const labels = 35 + Math.max(...tokens.map((token, at) => pen.measureText(`${token} (${at})`).width));
    // Chart.js cuts off labels that would take more than half of the chart.
    const width = pixels => `${labels + Math.max(pixels * tokens.length, labels + 10)}px`;
    return `clamp(${width(10)}, 100%, ${width(24)})`;
  }

  function maps(parent, className, props) {
    const element = mount(parent, className, CircuitsVis.AttentionHeads, props);
    element.style.setProperty("--map-width", widthForEveryLabel(props.tokens));
  }

  function hover(parent, tokens, attention, headLabels) {
    add(parent, "p", "quiet", "Hover over a token to see where it attends, and click to keep it. Each map has a colour.");
    mount(parent, "hover", CircuitsVis.AttentionPatterns, { tokens: tokens.map(escaped), attention, headLabels });
  }

  function attention(id, props, comparison) {
    const view = document.getElementById(id), heads = props.attentionHeadNames;
    if (!comparison) {
      maps(view, "heads", props);
      hover(view, props.tokens, props.attention, heads);
      return;
    }
    const { names, against, difference, largest } = comparison;
    const labels = heads.map((head, index) => `${head} (${largest[index].toFixed(2)})`);
    choices(view, labels, largest.indexOf(Math.max(...largest)), (pane, head) => {
      const both = [props.attention[head], against[head]];
      maps(pane, "heads compared", { ...props, attention: [...both, difference[head]], attentionHeadNames: names });
      hover(pane, props.tokens, both, names.slice(0, 2));
    });
  }

  // Each run of tokens that have values is one component. The rest are plain text.
  function paint(parent, { tokens, values }, largest) {
    const scale = { minValue: -largest, maxValue: largest, positiveColor: POSITIVE, negativeColor: NEGATIVE };
    for (let start = 0, end; start < tokens.length; start = end) {
      end = start + 1;
      if (values[start] === null) {
        add(parent, "span", "unpainted", tokens[start]);
        continue;
      }
      while (end < tokens.length && values[end] !== null) end++;
      const run = { tokens: tokens.slice(start, end).map(escaped), values: values.slice(start, end) };
      mount(parent, "run", CircuitsVis.ColoredTokens, { ...run, ...scale });
    }
  }

  function tokens(id, paintings, isProse) {
    choices(document.getElementById(id), paintings.map(({ name }) => name), 0, (pane, index) => {
      const { largest, texts } = paintings[index], scale = add(pane, "p", "quiet scale");
      const colors = document.createElement("span");
      colors.style.background = `linear-gradient(to right, ${NEGATIVE}, white, ${POSITIVE})`;
      scale.append(...(largest ? [`−${largest}`, colors, `${largest}`] : ["No value differs from zero."]));
      for (const text of texts) {
        add(pane, "p", "quiet title", text.title);
        paint(add(pane, "div", isProse ? "painted" : "painted items"), text, largest || 1);
      }
    });
  }

  return { attention, tokens };
})();
