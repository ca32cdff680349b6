"""Defines the plain data that the other packages exchange: sites, events, programs, steps, findings."""
