"""The paper's twenty claims, each with a rule that was fixed before its result was seen."""

from interp import Claim

LABELS_GENERALISE = Claim(
    1,
    "Labels generalise to longer sequences better than sinusoidal or learnable positions.",
    ["item_lead >= 0.01", "label_lead >= 0.01"],
    "Teacher-forced accuracy of sort on lengths 26-50, less that of the better position baseline.",
    "Item accuracy 99.6% with labels, 57.0% sinusoidal and 73.2% learnable (Fig 2A, Table S2).",
)
LABELS_LEARN_FASTER = Claim(
    2,
    "Labels also learn faster.",
    ["labels > sinusoidal", "labels > learnable"],
    "The mean height of the item-accuracy learning curve, on the training lengths.",
    "The label curve rises first and stays highest (Fig 2A).",
)
LABELS_ARE_ORDERED = Claim(
    3,
    "Label embeddings are ordered in the six-task model, and not in the sort model.",
    ["six_task > chance", "(sort <= chance) | (sort < six_task / 4)"],
    "The rank correlation of two labels' difference with the distance between their embeddings. "
    "Chance is its 97.5th percentile with the labels shuffled.",
    "Fourier modes in the six-task model, and no order in the sort model (Figs 2B, 2C).",
)
SORTING_NEEDS_TWO_LAYERS = Claim(
    4,
    "One layer solves copy and reverse; sorting needs two, and one layer fails mid-sequence.",
    [
        "copy_and_reverse >= 0.98",
        "sort_1_1 >= 0.98",
        "sort_1 < 0.95",
        "sort_2 < 0.95",
        "middle < first - 0.05",
    ],
    "Teacher-forced item accuracy on lengths 26-50, by heads per layer; copy_and_reverse is the "
    "lower of the two. First and middle are sort [1] at answer step 0 and at steps 10-19.",
    "Copy 99.0%, reverse 99.8%; sort 76.5% for [1], 91.0% for [2], 99.6% for [1,1] (Table S2).",
)
HEADS_BELONG_IN_LAYER_1 = Claim(
    5,
    "[1,1] cannot learn six tasks, and extra heads help more in the second layer than the first.",
    ["one_one < 0.9", "second_lead > 0", "both_lead <= 0.02"],
    "Item accuracy under rollout on lengths 26-50. second_lead is [1,n] less [n,1], and both_lead "
    "is [n,n] less [1,n], each averaged over n. Where only some n have been run, second_lead is "
    "over those and both_lead is left out.",
    "[1,1] and [n,1] are worst, and [1,n] is comparable with [n,n] (Fig 3B).",
)
ERRORS_ARE_MILD = Claim(
    6,
    "Errors on long sequences are mild.",
    ["six_task >= 0.9", "sort >= 0.9"],
    "The share of teacher-forced answers of lengths 41-50 whose items are at least 95% right.",
    "Whole-answer accuracy falls with length, but stays high with 5% allowed (Figs 3A2, 3C2).",
)
GROUP_THEN_ITEM = Claim(
    7,
    "With two layers, layer 0 attends to the rest of the shape group and layer 1 to the next item.",
    [
        "(sort_rest >= 3) & (sort_next >= 0.5)",
        "(group_rest >= 3) & (group_next >= 0.5)",
        "(sort_1_rest < 3) | (sort_1_next < 0.5)",
        "(sort_2_rest < 3) | (sort_2_next < 0.5)",
    ],
    "rest: the best first-layer head's attention to the current group's items that come after the "
    "next item, as a multiple of uniform attention. next: the best last-layer head's attention to "
    "the next item.",
    "So in every seed of sort and group [1,1], and not with one layer (Figs 4B, S2).",
)
EOS_ATTENTION_RISES = Claim(
    8,
    "Attention to EOS rises through each group.",
    ["correlation <= -0.8", "rise >= 0.05"],
    "Layer 0's mean attention to the first EOS in sort, with 0 to 7 items of the group left: its "
    "rank correlation with that count, and its value at 0 less that at 7.",
    "It rises toward the end of every shape group (Fig 4C).",
)
HEADS_ARE_SHARED = Claim(
    9,
    "An ablation hurts related tasks alike, and item and label alike.",
    ["task_gap <= 0.25", "item_label_correlation >= 0.8"],
    "From each head's teacher-forced drops. task_gap is the summed |a - b| over the summed "
    "|a| + |b| of item drops, in the pairs copy and reverse, the two groups and the two sorts. The "
    "correlation is over heads and tasks.",
    "Each head's ablation impairs several tasks, related ones to a similar degree (Figs 5A, S3).",
)
ONE_HEAD_SHIFTS_GROUP = Claim(
    10,
    "One head finds the first item of the next group, and its importance shows under rollout.",
    ["attention >= 0.25", "rollout_drop >= 0.1", "rollout_drop >= 2 * teacher_drop"],
    "For the head that attends most to the next group's first item, in the four tasks that group: "
    "that attention, and the drop in item accuracy without the head.",
    "One head of layer 1 in the best [1,4] model (Figs 5A, 5C).",
)
RELATED_TASKS_ARE_SIMILAR = Claim(
    11,
    "Related tasks have similar embeddings.",
    ["related >= others + 0.1"],
    "The mean cosine of the three pairs of tasks that share their first sort key, and of the rest.",
    "Similarity follows what the tasks sort by (Fig 5B).",
)
TASK_THEN_ITEM = Claim(
    12,
    "Layer 0 attends to the task token, and layer 1's heads together attend to the next item.",
    ["task_token >= 0.25", "next_item >= 0.5"],
    "Layer 0's attention to task tokens, averaged over tasks. Attention to the next item, summed "
    "over layer 1's heads, in the task where that is lowest.",
    "So in the best [1,4] model (Fig 5C).",
)
SORT_KEYS_COME_FIRST = Claim(
    13,
    "What a task sorts by is predicted better and learned sooner.",
    ["label_lead > 0", "item_lead > 0", "label_sooner > 0", "item_sooner > 0"],
    "On lengths 26-50: how far label accuracy leads item accuracy in the four tasks that use the "
    "input order, how far item leads label in the two sorts, and how many steps sooner each "
    "reaches 95%.",
    "Labels lead in copy, reverse and group, and items in sort (Fig 6A).",
)
EMBEDDINGS_FAVOUR_SORT_KEYS = Claim(
    14,
    "Input embeddings give more variance to what matters for sorting.",
    ["shape > texture", "color > texture", "label > texture", "sort_top_features > 0.5"],
    "Shares of the six-task model's 6,250 embeddings, and the features' part of the sort model's "
    "top 12 dimensions.",
    "Shape, color and label outweigh texture; in sort, features fill the top 12 (Fig 6B).",
)
LAYER_0_REWEIGHTS = Claim(
    15,
    "Layer 0 reweights variance toward each task's sort key.",
    ["over_other_tasks > 0", "over_embedding > 0"],
    "The share of a task's first sort key after layer 0, with the paper's weighting, less its mean "
    "share in tasks that sort by something else first, and less its share before layer 0. Each is "
    "the lowest of the six tasks.",
    "The sort key takes the top dimensions in each task (Fig 6C).",
)
GROUPS_GROW_SIMILAR = Claim(
    16,
    "Items in a group grow more similar in layer 0, less so for the second sort key.",
    ["first_key > 0", "first_over_second > 0", "second_key_raw > 0"],
    "The rise across layer 0 in the cosine of input items that share a key. A task vector raises "
    "every cosine, so first_key is net of the rise for any two items. Each is the lowest over the "
    "tasks that have such a key.",
    "Similarity rises for the first key, and less for the second (Fig 6D).",
)
DECODER_TRANSFERS = Claim(
    17,
    "A shape decoder transfers fully to shape in sort_shape, and partly to color.",
    ["sort_shape_shape >= 0.95", "(group_color_color >= 0.3) & (group_color_color <= 0.9)"],
    "The accuracy, by task and target, of a decoder trained on shape under group_shape. Chance is "
    "20%. Both readings of the paper's third figure are shown.",
    "100% for shape in sort_shape, 57% for color in group_color, and 59% for color in a sort task.",
)
NEXT_ITEM_DOMINATES = Claim(
    18,
    "The next item dominates the last layer.",
    ["least_lead > 0"],
    "The share of layer 1's variance that the next item and the current one explain in two-item "
    "sequences, averaged over tasks, and the next item's lead in the task where it is least.",
    "The next item explains most of the variance (Fig S5).",
)
TWO_ITEMS_ARE_HARDER = Claim(
    19,
    "Two-item sequences are harder for group and sort.",
    ["group_and_sort <= copy_and_reverse - 0.03"],
    "Teacher-forced item accuracy on two-item sequences.",
    "About 90% for group and sort, against 99% for copy and 98% for reverse.",
)
EOS_IS_PREDICTED = Claim(
    20,
    "EOS is predicted perfectly under teacher forcing, and less well under rollout.",
    ["teacher >= 0.999", "rollout < teacher"],
    "EOS accuracy on the training lengths, by the paper's measure, in which an item cannot win. "
    "In the strict one it can.",
    "100% under teacher forcing, and lower under rollout (Figs S1C, S1D).",
)
