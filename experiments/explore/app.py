"""The page that `sortlens explore` serves. A cell runs again when a name that it takes changes."""

import marimo

app = marimo.App(width="full", app_title="sortlens")

with app.setup:
    import itertools
    import os

    import marimo as mo

    import interp
    from experiments.explore.content import (
        LONGEST_FOR_CIRCUITSVIS,
        SAMPLE_LISTS,
        AblatedModel,
        Answer,
        LoadedModel,
        as_text,
    )
    from experiments.explore.entry import EXAMPLE, Entry, first_entry
    from interp.model.sites import components
    from interp.views.pages.lists import words_in_order


@app.cell
def start():
    _first = os.environ.get("SORTLENS_MODEL", "six-task")
    _names = dict.fromkeys([_first, *interp.list_models().index])
    model_name = mo.ui.dropdown(list(_names), _first, label="Model", allow_select_none=False)
    last_shown, seeds = {"text": EXAMPLE}, itertools.count()
    mo.Html("""<style>
      .mistake { color: #b3261e; } .sentence { font-weight: 600; margin: .5rem 0; }
      .quiet { color: #595959; font-size: .875rem; }
      #accuracy :is(th, td), .explanation :is(th, td) { padding: 0 .6rem; text-align: right; }
      .explanation { font-size: .85rem; } .explanation p { margin-top: .6rem; font-weight: 600; }
    </style>""")
    return last_shown, model_name, seeds


@app.cell
def load(last_shown, model_name):
    with mo.status.spinner("Loading the model"):
        loaded = LoadedModel(model_name.value, interp.load(model_name.value))
    suite = loaded.model.suite
    _entry, _note = first_entry(suite, last_shown["text"])
    entry, _set_entry = mo.state(_entry)
    note, set_note = mo.state(_note)

    def show(new_entry, new_note=""):
        last_shown["text"] = new_entry.row.texts[0]
        _set_entry(new_entry)
        set_note(new_note)

    _head = "L1H2, the head that orders textures," if loaded.name == "six-task" else "a head"
    mo.md(f"# sortlens\nTry switching off {_head} and watch the model's answer change.")
    return entry, loaded, note, set_note, show, suite


@app.cell
def choose_task(entry, show, suite):
    task = mo.ui.dropdown(
        suite.task_names,
        entry().task,
        label="Task",
        allow_select_none=False,
        on_change=lambda name: show(entry().with_task(name)),
    )
    return (task,)


@app.cell
def choose_length(suite):
    length = mo.ui.slider(
        1,
        suite.max_length,
        value=min(10, suite.max_length),
        label="Length to draw",
        show_value=True,
        debounce=True,
    )
    search = mo.ui.run_button(label="Find the smallest failure")
    return length, search


@app.cell
def controls(entry, length, model_name, search, seeds, show, suite, task):
    draw = mo.ui.button(
        label="Draw a random list",
        on_click=lambda _: show(
            Entry.of(suite.sample(1, length.value, seed=next(seeds), task=entry().task))
        ),
    )
    mo.hstack([model_name, task, length, draw, search], justify="start", gap=1.5, wrap=True)
    return


@app.cell
def type_a_list(entry, show, suite):
    # It is read on Enter. A box that is read between two keys can lose the second.
    box = mo.ui.text(
        entry().text,
        label="Type a list and press Enter. Under the box are the words, in their sort order.",
        full_width=True,
        on_change=lambda text: show(entry().with_text(text)),
    )
    mo.vstack([box, mo.Html(words_in_order(suite))])
    return


@app.cell
def switch(loaded, set_note):
    switches = mo.ui.dictionary(
        {part: mo.ui.switch(True, label=part) for part in components(loaded.model)},
        on_change=lambda _: set_note(""),  # what a search found was about other switches
    )
    method = mo.ui.radio(
        ["zero", "mean"],
        "zero",
        label="A part that is off gives",
        inline=True,
        on_change=lambda _: set_note(""),
    )
    _words = (
        "L is a layer and H one of its attention heads, both counted from 0. A head moves "
        "information between tokens, and an MLP works on each token alone. To switch a part off is "
        'to ablate it: under "mean" it gives its average output, whatever the list.'
    )
    _row = mo.hstack([*switches.values(), method], justify="start", gap=1, wrap=True)
    mo.vstack([_row, mo.Html(as_text(_words, "quiet"))])
    return method, switches


@app.cell
def ablate(loaded, method, switches):
    ablated = AblatedModel(
        loaded, [part for part, is_on in switches.value.items() if not is_on], method.value
    )
    return (ablated,)


@app.cell
def find_a_failure(ablated, entry, search, set_note, show):
    mo.stop(not search.value)
    with mo.status.spinner("Searching. This takes a few seconds."):
        _found, _note = ablated.smallest_failure(entry().task)
    if _found:
        show(Entry.of(_found), _note)
    else:
        set_note(_note)
    return


@app.cell
def say(entry, note):
    mo.Html(as_text(entry().mistake, "mistake") if entry().mistake else as_text(note(), "quiet"))
    return


@app.cell
def write(ablated, entry, suite):
    answer = Answer(ablated, entry().row)
    place, _set_place = mo.state(next(iter(answer.mistakes), answer.first_item))
    picks = mo.ui.array(
        [
            mo.ui.button(label=f"token {_place}", on_click=lambda _, at=_place: _set_place(at))
            for _place in range(len(answer.written))
        ]
    )
    _words = (
        "EOS, or <eos>, is the token that ends a list. A dashed box is a slip. "
        "What rightly follows from it gets no box of its own."
    )
    if suite.labels != "none":
        _words = f"The number under an item is its label, which stands in for a position. {_words}"
    _lines = answer.lines([_pick.text for _pick in picks])
    mo.Html(f'<div id="answer">{_lines}</div>{as_text(_words, "quiet")}')
    return answer, place


@app.cell
def step(answer, place):
    _words = (
        "Click any token of the model's answer. Lines show what each head attended to as that "
        "token was written: in the prompt above, or in the answer so far, below. A thicker line "
        "is more attention. Point at a head to see its shares."
    )
    _parts = [as_text(_words, "quiet"), as_text(answer.sentence(place()), "sentence")]
    _parts.append(f'<div style="overflow-x: auto">{answer.drawing(place())}</div>')
    mo.vstack([mo.md("## One step"), mo.Html(f'<div id="step">{"".join(_parts)}</div>')])
    return


@app.cell
def fold():
    shows_tables = mo.ui.checkbox(label="Show the tables: what each part added, and what mends it")
    mo.output.append(shows_tables)
    return (shows_tables,)


@app.cell
def tables(answer, place, shows_tables):
    mo.stop(not shows_tables.value)
    _is_astray = any(_mistake < place() for _mistake in answer.mistakes)
    _words = "The answer went wrong before this token. The tables are about its first mistake."
    _tables = f'<div class="explanation">{mo.as_html(answer.explanation(place()))}</div>'
    mo.Html(as_text(_words if _is_astray else "", "quiet") + _tables)
    return


@app.cell
def accuracy(loaded, ablated):
    _words = (
        f"Whole answers that are right, on {SAMPLE_LISTS} random lists of {loaded.sample_length}:"
    )
    mo.vstack([mo.md("## Many lists"), mo.Html(as_text(_words, "quiet") + ablated.accuracy())])
    return


@app.cell
def python(answer, place):
    _code = mo.ui.code_editor(answer.code(place()), disabled=True, show_copy_button=True)
    mo.vstack([mo.md("## The same in Python"), _code])
    return


@app.cell
def heads(answer):
    _words = f"These maps are drawn for lists of up to {LONGEST_FOR_CIRCUITSVIS} items."
    _is_short = answer.row.lengths[0] <= LONGEST_FOR_CIRCUITSVIS
    _maps = mo.as_html(answer.heads()) if _is_short else mo.Html(as_text(_words, "quiet"))
    mo.vstack([mo.md("## Every head, on the model's own answer"), _maps])
    return


if __name__ == "__main__":
    app.run()
