"""Tasks of lm-evaluation-harness. `selection`, `results` and `api` can be imported without that library."""
