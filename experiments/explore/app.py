"""The page that `sortlens explore` serves. A cell runs again when a name that it takes changes."""

import marimo

app = marimo.App(width="full", app_title="sortlens")

with app.setup:
    import itertools
    import os

    import marimo as mo

    import interp
    from experiments.explore.content import (
        EXAMPLE,
        SAMPLE_LISTS,
        AblatedModel,
        LoadedModel,
        as_text,
        first_list,
        items_of,
        task_of,
        typed_list,
    )
    from interp.model.sites import components


@app.cell
def start():
    _first = os.environ.get("SORTLENS_MODEL", "six-task")
    _names = dict.fromkeys([_first, *interp.list_models().index])
    model_name = mo.ui.dropdown(list(_names), _first, label="Model", allow_select_none=False)
    last_shown, seeds = {"text": EXAMPLE}, itertools.count()
    mo.Html("""<style>
      .mistake { color: #b3261e; } .quiet { color: #595959; font-size: .875rem; }
      #accuracy :is(th, td), .explanation :is(th, td) { padding: 0 .6rem; text-align: right; }
      .explanation { font-size: .85rem; } .explanation p { margin-top: .6rem; font-weight: 600; }
    </style>""")
    return last_shown, model_name, seeds


@app.cell
def load(last_shown, model_name):
    with mo.status.spinner("Loading the model"):
        loaded = LoadedModel(model_name.value, interp.load(model_name.value))
    suite = loaded.model.suite
    _row, _note = first_list(suite, last_shown["text"])
    batch, _set_batch = mo.state(_row)
    message, set_message = mo.state(as_text(_note, "quiet"))

    def show(row, note=""):
        last_shown["text"] = row.texts[0]
        _set_batch(row)
        set_message(as_text(note, "quiet"))

    _head = "L1H2, the head that orders textures," if loaded.name == "six-task" else "a head"
    mo.md(f"# sortlens\nTry switching off {_head} and watch the model's answer change.")
    return batch, loaded, message, set_message, show, suite


@app.cell
def choose_task(batch, show, suite):
    task = mo.ui.dropdown(
        suite.task_names,
        task_of(batch()),
        label="Task",
        allow_select_none=False,
        on_change=lambda name: show(suite.parse(items_of(suite, batch()), task=name)),
    )
    return (task,)


@app.cell
def choose_length(suite):
    length = mo.ui.slider(
        1,
        suite.max_length,
        value=min(10, suite.max_length),
        label="Length",
        show_value=True,
        debounce=True,
    )
    search = mo.ui.run_button(label="Find the smallest failure")
    return length, search


@app.cell
def controls(batch, length, model_name, search, seeds, show, suite, task):
    draw = mo.ui.button(
        label="Draw a random list",
        on_click=lambda _: show(
            suite.sample(1, length.value, seed=next(seeds), task=task_of(batch()))
        ),
    )
    mo.hstack([model_name, task, length, draw, search], justify="start", gap=1.5, wrap=True)
    return


@app.cell
def type_a_list(batch, set_message, show, suite):
    def _read(text):
        try:
            show(typed_list(suite, text, task_of(batch())))
        except interp.InputError as error:
            set_message(as_text(str(error), "mistake"))

    # It is read on Enter. A box that is read between two keys can lose the second.
    box = mo.ui.text(
        items_of(suite, batch()),
        label="Type a list and press Enter",
        full_width=True,
        on_change=_read,
    )
    mo.output.append(box)
    return


@app.cell
def say(message):
    mo.Html(message())
    return


@app.cell
def switch(loaded):
    switches = mo.ui.dictionary(
        {part: mo.ui.switch(True, label=part) for part in components(loaded.model)}
    )
    method = mo.ui.radio(
        ["zero", "mean"], "zero", label="A part that is off gives its", inline=True
    )
    mo.hstack([*switches.values(), method], justify="start", gap=1, wrap=True)
    return method, switches


@app.cell
def ablate(loaded, method, switches):
    ablated = AblatedModel(
        loaded, [part for part, is_on in switches.value.items() if not is_on], method.value
    )
    return (ablated,)


@app.cell
def find_a_failure(ablated, search, set_message, show):
    mo.stop(not search.value)
    with mo.status.spinner("Searching. This takes a few seconds."):
        _found, _note = ablated.smallest_failure()
    show(_found, _note) if _found else set_message(as_text(_note, "quiet"))
    return


@app.cell
def answer(batch, ablated):
    mo.Html(f'<div id="answer">{ablated.answer(batch())}</div>')
    return


@app.cell
def accuracy(loaded, ablated):
    _about = (
        f"Whole answers that are right, on {SAMPLE_LISTS} random lists of {loaded.sample_length}:"
    )
    mo.Html(as_text(_about, "quiet") + ablated.accuracy())
    return


@app.cell
def choose_step(batch, ablated):
    _explanation = ablated.explanation(batch())
    step = mo.ui.slider(
        steps=range(len(_explanation.steps)),
        value=_explanation.step,
        label="Step",
        show_value=True,
        debounce=True,
    )
    mo.vstack([mo.md("## One step\nWhere each head looks, given the right answer so far."), step])
    return (step,)


@app.cell
def explain(batch, ablated, step):
    _heads, _explanation = ablated.step(batch(), step.value)
    _words = f'<div class="explanation">{mo.as_html(_explanation)}</div>'
    mo.hstack([mo.Html(f'<div id="step">{_heads}</div>'), mo.Html(_words)], widths=[5, 4])
    return


@app.cell
def python(batch, ablated, step):
    _code = mo.ui.code_editor(
        ablated.code(batch(), step.value), disabled=True, show_copy_button=True
    )
    mo.vstack([mo.md("## The same in Python"), _code])
    return


@app.cell
def heads(batch, ablated):
    mo.vstack(
        [mo.md("## Every head, on the model's own answer"), mo.iframe(ablated.attention(batch()))]
    )
    return


if __name__ == "__main__":
    app.run()
