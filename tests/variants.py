"""The one table of architectures that tests run over: each change alone, and mixtures."""

VARIANTS = {
    "pre": {"norm": "pre"},
    "no norm": {"norm": "none"},
    "attention only": {"d_mlp": 0},
    "projection": {"output_projection": True},
    "no positions": {"encoding": "none"},
    "rope": {"encoding": "rope"},
    "alibi": {"encoding": "alibi", "heads": (2, 3)},
    "fourier": {"label_basis": "fourier", "length_scaling": True},
    "gaps": {"label_gaps": True, "length_scaling": True},
    "pre rope": {
        "norm": "pre",
        "d_mlp": 0,
        "output_projection": True,
        "encoding": "rope",
        "length_scaling": True,
        "heads": (3, 1, 2),
    },
    "pre fourier": {"norm": "pre", "output_projection": True, "label_basis": "fourier"},
    "bare alibi": {"norm": "none", "d_mlp": 0, "encoding": "alibi", "length_scaling": True},
    "pre gaps": {"norm": "pre", "label_gaps": True, "length_scaling": True, "heads": (2, 3)},
}
# Between them, these have every change.
MIXTURES = ["pre rope", "pre fourier", "bare alibi", "pre gaps"]
