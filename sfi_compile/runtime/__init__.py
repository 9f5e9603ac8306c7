"""Runs the method on a step's batch: state by slot, the ops and the counters. It knows no masks or models."""
