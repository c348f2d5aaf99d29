"""The names under which files store the parts of a network. None of them may change.

A weight's name is the path of stored names that leads to it, such as `guide.entry.weight`. It is the key in
safetensors files, the name of the ONNX initializer and, without its suffix, the stage name in latency reports.
"""

FEATURES = "features"  # also selects the convolutions that int8 quantization applies to
PENALTY_NETWORK = "guide"
WEIGHT = "weight"
BIAS = "bias"
UPSAMPLING_LAYER = f"{PENALTY_NETWORK}.doubling"  # the stage name of a Resize node, which has no weights

# From the attribute of a torch module to its stored name. `nn.stored_module.StoredModule` applies this table.
STORED_NAMES = {
    "features": FEATURES,
    "penalty_network": PENALTY_NETWORK,
    "head": "head",
    "coarse_matcher": "preview",
    "penalties": "penalties",
    # Hourglass
    "entry": "entry",
    "auxiliary": "side",
    "down": "down",
    "blocks": "blocks",
    "up": "up",
    "merge": "merge",
    "exit": "exit",
    # The paper's feature network
    "layers": "layers",
    "conv": "conv",
    "norm": "norm",
    # Conv
    "weight": WEIGHT,
    "bias": BIAS,
    # Operators have no weights, so they need no entry. These only keep their keys in `named_modules()`.
    "downsample": "shrink",
    "upsample": "enlarge",
    "confidence_filter": "sift",
    "standardize": "standardise",
}
