"""Does layer 0 need the task token? Ask with a hook of your own, then with the library's."""

import interp

model = interp.load("six-task")
batch = model.suite.sample(20, length=20, seed=0)


def hide_the_task(value, hook):
    value[batch.mask("task")] = 0  # your hooks always see the shape of batch.tokens
    return value


with model.hooks([("blocks.0.attn.hook_v", hide_the_task)]):
    by_hook = interp.evaluate(model, batch)
with interp.knock_out(model, "L0H0", "task_token"):
    by_library = interp.evaluate(model, batch)

for scores in (by_hook, by_library):
    print(interp.summarize(scores, "task", "label_accuracy"))
