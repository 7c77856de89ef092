"""Two tasks of your own, one as data and one as a function, and a small model that learns them."""

import interp
import training


@interp.register_task
def odd_colors_first(items):
    return 1 - items["color"] % 2


by_texture = interp.Task(name="by_texture", keys=["-texture"])
config = training.Config(
    suite=interp.Suite(tasks=[by_texture, odd_colors_first], n_labels=10),
    architecture=interp.Architecture(heads=[1, 2], d_model=48),
    recipe={"steps": 400, "lengths": [2, 5], "evaluations": 4},
)
model = training.train(config, out="runs/new-task", resume=True)
print(interp.summarize(interp.evaluate(model, model.suite.sample(100, 5)), "task", "item_accuracy"))
