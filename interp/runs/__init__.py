"""All that reads or writes a run."""
