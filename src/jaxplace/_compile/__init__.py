"""Turns large calls into plain data, has the hardware's compiler size them, and reads its HLO."""
