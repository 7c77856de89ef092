// MkDocs's own script fetches its index in a worker, which no browser allows to a page in a folder.
const box = document.getElementById("mkdocs-search-query");
const results = document.getElementById("mkdocs-search-results");
const MOST_RESULTS = 40;

function load(name) {
  const script = Object.assign(document.createElement("script"), { src: `search/${name}` });
  return new Promise((resolve) => (document.head.appendChild(script).onload = resolve));
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function buildIndex(sections) {
  lunr.tokenizer.separator = /[^\p{L}\p{N}_]/u; // so "ablate" finds "interp.ablate(model"
  return lunr(function () {
    this.pipeline.remove(lunr.stopWordFilter); // "where" and "first" are names here
    this.field("title", { boost: 10 });
    this.field("text");
    sections.forEach((section, id) => this.add({ ...section, id }));
  });
}

function show(index, sections) {
  // Term by term, so that a colon or a star is never read as lunr's own syntax.
  const found = index.query((query) => query.term(lunr.tokenizer(box.value)));
  const articles = found.slice(0, MOST_RESULTS).map(({ ref }) => {
    const { location, title, text } = sections[ref];
    const link = element("a", { href: location }, title);
    return element("article", {}, element("h3", {}, link), element("p", {}, text.slice(0, 200)));
  });
  results.replaceChildren(...(articles.length ? articles : [results.dataset.noResultsText]));
}

if (results) {
  Promise.all([load("lunr.js"), load("search_index.js")]).then(() => {
    const sections = searchIndex.docs.filter(({ location }) => location.includes("#"));
    const index = buildIndex(sections);
    box.value = new URLSearchParams(location.search).get("q") ?? "";
    box.addEventListener("input", () => show(index, sections));
    show(index, sections);
  });
}
