"""The GPU backends. Each runner imports its third-party library only when it is constructed."""
