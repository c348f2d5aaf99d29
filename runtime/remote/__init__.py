"""Running timings and checks on a device: this machine, or a remote one over ssh."""
