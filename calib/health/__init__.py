"""Rig health and online recalibration, measured from sparse matches independently of the network."""
