"""Hardware-aware architecture search: it finds the most accurate network within a device's latency budget."""
