"""The recorder, the simulator and budgets."""
