"""Look at every head: in circuitsvis for a typed sequence, and as scores over many."""

import interp

model = interp.load("six-task")
text = "sort_shape: blue star solid, red circle dotted, green star empty, red square striped"
print(interp.view_attention(model, text, order="output").save("heads.html"))

scores = interp.score_heads(model, model.suite.sample(20, length=20, seed=0))
interp.plot_head_scores(scores).savefig("head_scores.png")
