"""Records what a program does as events, for a report or against a budget."""
