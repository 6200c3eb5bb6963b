"""The paper's figures and tables, the baselines and the speed benchmark: `python -m paper_figures --help`."""
