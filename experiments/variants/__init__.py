"""Do the findings survive other ways to show position, other labels and other architectures?"""

from experiments.variants import sections

EXPERIMENTS = (sections.positions, sections.shuffled_labels, sections.carry_in_variants)
